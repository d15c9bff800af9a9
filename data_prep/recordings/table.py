"""Writes the table of clips, and never writes over a person's corrections."""

import csv
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from data_prep.recordings.cutting import PROGRESS, Cut
from trainyard import durable

TABLE = "metadata.csv"
NOTES = "README.txt"
_BYTE_ORDER_MARK = "\ufeff"  # Without it, Excel misreads UTF-8.


class ClipTable:
    def __init__(self, output: Path) -> None:
        self.path = output / TABLE
        self._output = output
        self._record_file = output / PROGRESS / "table.json"
        self._record = durable.read_object(self._record_file)

    @property
    def is_edited(self) -> bool:
        return self.path.exists() and _digest(self.path.read_bytes()) not in self._record.get("digests", [])

    def is_made_from(self, keys: Sequence[str]) -> bool:
        return self.path.exists() and self._record.get("keys") == list(keys)

    def write(self, cuts: Sequence[Cut], keys: Sequence[str]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["audio", "text", "doubt", "cut_from"])
        writer.writerows([cut.audio, cut.text, "; ".join(cut.doubts), cut.cut_from] for cut in cuts if cut.audio)
        content = _BYTE_ORDER_MARK + text.getvalue()
        clips = [cut.audio for cut in cuts if cut.audio]

        # The clips of a table that was set aside stay, since that table still names them.
        outdated = set(self._record.get("clips", [])).difference(clips) if self.path.exists() else set()
        # Both digests are noted first, so that either table counts as ours after a kill.
        digests = [*self._record.get("digests", [])[-1:], _digest(content.encode())]
        durable.write_json(self._record_file, {**self._record, "digests": digests})
        durable.write_text(self.path, content)
        self._write_notes([cut for cut in cuts if not cut.audio])
        for name in outdated:
            (self._output / name).unlink(missing_ok=True)
        durable.write_json(self._record_file, {"digests": digests[-1:], "keys": list(keys), "clips": clips})

    def _write_notes(self, left_out: Sequence[Cut]) -> None:
        lines = [
            f"{TABLE} lists the clips. Listen to those with a doubt, and correct their text or delete their rows.",
            "Then empty the doubt, and give this folder to --train_data.",
        ]
        if left_out:
            lines += ["", "These parts of the recordings became no clip:"]
            lines += [f"{cut.cut_from}: {'; '.join(cut.doubts)}" for cut in left_out]
        durable.write_text(self._output / NOTES, "\n".join(lines) + "\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
