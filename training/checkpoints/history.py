"""Reads what a run folder says about earlier launches, and changes nothing in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from training.checkpoints.local_paths import HIDDEN
from training.checkpoints.resume import Progress, RunSpec
from trainyard import run_folder
from trainyard.run_folder import MANIFEST


@dataclass(frozen=True)
class History:
    """All the facts on disk from which `decide_start` decides. The defaults describe an empty folder."""

    path: Path
    finished: RunSpec | None = None
    """The course of the run, if it got to its end and wrote `final/`."""
    final_is_best: bool | None = None
    export_settings: Mapping[str, Any] = field(default_factory=dict)
    has_final: bool = False
    patience_spent: int = 0
    """The `--early_stopping_patience` that ended the finished run, or 0 if it took all its steps."""
    checkpoint_steps: tuple[int, ...] = ()
    newest: Checkpoint | None = None
    """The newest checkpoint that is not known to be damaged."""
    damage: tuple[str, ...] = ()
    """What is wrong with each checkpoint that is newer than that."""
    named: Checkpoint | None = None
    """The checkpoint of `--resume_from_checkpoint`. If it cannot be used, `named_problem` says why."""
    named_problem: str = ""
    missing_paths: frozenset[str] = frozenset()
    """The paths in the stored courses that exist no more."""

    def was_moved(self, before: str | None, now: str | None) -> bool:
        """Whether a stored path is gone, and a path with the same last part is given in its place."""
        if not before or not now:
            return False
        return before in self.missing_paths and Path(before).name == Path(now).name

    def has_started_from(self, spec: RunSpec, named: str) -> bool:
        """Whether the run has already gone back to the named checkpoint, or branched off it. Either may have moved."""
        if spec.started_from is None:
            return False
        if Path(named).parent == self.path:
            return Path(spec.started_from).name == Path(named).name
        return spec.started_from == named or self.was_moved(spec.started_from, named)


def spec_in(checkpoint: Checkpoint) -> RunSpec:
    return RunSpec(**checkpoint.state["course"])


def read_history(
    path: Path, record: Mapping[str, Any], finished: RunSpec | None, named: str | None, damaged: Mapping[Path, str]
) -> History:
    """Reads only the manifests of checkpoints. `damaged` has those whose other files were found to be bad."""
    steps = run_folder.checkpoint_steps(path)
    newest = None
    damage = []
    for step in reversed(steps):
        try:
            newest = _read_unless_damaged(run_folder.checkpoint_path(path, step), damaged)
            break
        except DamagedCheckpoint as error:
            damage.append(str(error))

    named_checkpoint = None
    named_problem = ""
    if named and not (Path(named) / MANIFEST).is_file():
        named_problem = f"--resume_from_checkpoint: {named} is not a checkpoint folder"
    elif named:
        try:
            named_checkpoint = _read_unless_damaged(Path(named), damaged)
        except DamagedCheckpoint as error:
            named_problem = str(error)

    specs = [spec_in(checkpoint) for checkpoint in (newest, named_checkpoint) if checkpoint]
    if finished:
        specs.append(finished)
    return History(
        path,
        finished,
        record.get("final_is_best"),
        record.get("export_settings", {}),
        has_final=(path / run_folder.FINAL).exists(),
        patience_spent=record.get("patience_spent", 0),
        checkpoint_steps=tuple(steps),
        newest=newest,
        damage=tuple(damage),
        named=named_checkpoint,
        named_problem=named_problem,
        missing_paths=missing_paths_in(specs),
    )


def missing_paths_in(specs: list[RunSpec]) -> frozenset[str]:
    stored = [name for spec in specs for name in (spec.options.get("model"), spec.started_from) if name]
    paths = [name for name in stored if name.startswith(("/", HIDDEN))]
    return frozenset(name for name in paths if not Path(name).exists())


def _read_unless_damaged(path: Path, damaged: Mapping[Path, str]) -> Checkpoint:
    if path in damaged:
        raise DamagedCheckpoint(damaged[path])
    checkpoint = read_checkpoint(path)
    try:
        spec_in(checkpoint)
        Progress.from_stored(checkpoint.state["progress"])
    except (TypeError, ValueError):
        raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} lacks entries, or has unknown ones") from None
    return checkpoint
