"""Changes a corpus's table, clips, notes and ledger as one, whenever the process is killed.

The plan is written first. The table's rename then decides: before it, the next run takes the change back, and after
it, that run completes it. So the user may edit the table between the two runs.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from data_prep.recordings.ledger import LEDGER, PROGRESS, Ledger
from data_prep.recordings.notes import NOTES, write_notes
from data_prep.recordings.sources import digest_of
from data_prep.recordings.table import TABLE
from trainyard import atomic_files

_PLAN = f"{PROGRESS}/plan.json"
_NEXT_LEDGER = f"{PROGRESS}/next-corpus.json"
_NEXT_TABLE = f"{PROGRESS}/next-table"


@dataclass
class Change:
    """The paths start from the corpus."""

    added: dict[str, str] = field(default_factory=dict)
    """Each new clip, with the draft that becomes it."""
    replaced: dict[str, str] = field(default_factory=dict)
    removed: dict[str, str] = field(default_factory=dict)
    """Each with the digest that it must still have."""
    earlier_notes: list[str] = field(default_factory=list)

    def carry_out(self, folder: Path, ledger: Ledger, table: bytes | None) -> None:
        """Without a `table`, the present one stays."""
        ledger.write(folder / _NEXT_LEDGER)
        if table is None:
            (folder / _NEXT_TABLE).unlink(missing_ok=True)
        else:
            with atomic_files.new_file(folder / _NEXT_TABLE) as draft:
                draft.write_bytes(table)
        atomic_files.write_json(folder / _PLAN, asdict(self))
        if table is not None:
            _move_in(folder, self.added)  # first, so that no row ever names a missing file
            (folder / _NEXT_TABLE).replace(folder / TABLE)
            atomic_files.flush_to_disk(folder)
        self._complete(folder)

    def _complete(self, folder: Path) -> None:
        _move_in(folder, {**self.added, **self.replaced})
        for clip, digest in self.removed.items():
            if (folder / clip).is_file() and digest_of(folder / clip) == digest:
                (folder / clip).unlink()
        if (folder / _NEXT_LEDGER).exists():
            write_notes(folder / NOTES, Ledger.read(folder / _NEXT_LEDGER).notes, self.earlier_notes)
            (folder / _NEXT_LEDGER).replace(folder / LEDGER)
        (folder / _PLAN).unlink()

    def _take_back(self, folder: Path) -> None:
        for clip, draft in self.added.items():
            if (folder / clip).is_file() and not (folder / draft).exists():
                (folder / clip).rename(folder / draft)
        (folder / _PLAN).unlink()


def settle(folder: Path) -> None:
    """Ends the change that a kill has interrupted, if there is one."""
    plan = atomic_files.read_object(folder / _PLAN)
    if plan and (folder / _NEXT_TABLE).exists():
        Change(**plan)._take_back(folder)
    elif plan:
        Change(**plan)._complete(folder)
    atomic_files.remove_drafts(folder / PROGRESS)


def _move_in(folder: Path, drafts: dict[str, str]) -> None:
    for clip, draft in drafts.items():
        if (folder / draft).exists():
            (folder / clip).parent.mkdir(parents=True, exist_ok=True)
            (folder / draft).replace(folder / clip)
