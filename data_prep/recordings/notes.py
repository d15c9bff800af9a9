"""The corpus's README, in which our lines and the user's stand side by side."""

from collections.abc import Iterable
from pathlib import Path

from data_prep.recordings.ledger import PROGRESS, Source
from data_prep.recordings.table import TABLE
from trainyard import atomic_files
from trainyard.text_files import numbered_lines

NOTES = "README.txt"
LEFT_OUT_HEADING = "These parts of the recordings became no clip:"
_ADVICE = (
    f"{TABLE} lists the clips. Give this folder to --train_data.",
    "A clip with a `doubt` stays out of training until you empty that cell. Listen to it, and correct its text first.",
    "An apostrophe before = + - or @ keeps a spreadsheet from seeing a formula. It is not trained on.",
)


def notes_on(sources: Iterable[Source]) -> list[str]:
    left_out = [line for source in sources for line in source.left_out]
    return [*_ADVICE, LEFT_OUT_HEADING, *left_out] if left_out else list(_ADVICE)


def write_notes(path: Path, notes: list[str], earlier_notes: list[str]) -> None:
    """`notes` take the place of `earlier_notes`, and every other line stays."""
    lines = [line for _, line in numbered_lines(path)] if path.exists() else []
    ours = {*notes, *earlier_notes}
    place = next((index for index, line in enumerate(lines) if line in ours), len(lines))
    updated = [*lines[:place], *notes, *(line for line in lines[place:] if line not in ours)]
    if updated != lines:
        with atomic_files.new_file(path, path.parent / PROGRESS) as draft:
            draft.write_text("\n".join(updated) + "\n", encoding="utf-8", errors="surrogateescape")
