"""A checkpoint on disk, and how to verify and read it. docs/run-folder.md describes the format."""

import itertools
import json
import re
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from training.engines.stored_tensors import AVERAGE, MODEL, OPTIMIZER, StoredTensors
from training.launch.world import World
from trainyard.errors import UserError
from trainyard.run_folder import MANIFEST

FORMAT_VERSION = 3
_MANIFEST_CHECKSUM = "crc32"


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]
    files: dict[str, dict[str, int]]
    sliced_shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """These are the shapes of the tensors that are stored in slices, by part and key. Format 1 has none."""

    def part(self, name: str) -> StoredTensors:
        """A part that the checkpoint lacks is empty."""
        files = [self.path / file for file in sorted(self.files) if file.rpartition("-")[0] == name]
        return StoredTensors(files, self.sliced_shapes.get(name, {}))

    @cached_property
    def model(self) -> StoredTensors:
        return self.part(MODEL)

    @property
    def weights_to_export(self) -> Mapping[str, torch.Tensor]:
        """The trainable weights and the buffers. Where the run keeps an average, that stands in for the weights."""
        parts: Any = (self.part(AVERAGE), self.model)
        return ChainMap(*parts)

    def tensors(self, part: str) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole tensors of a part, one at a time."""
        return iter(self.part(part).items())


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads only the manifest. `open_checkpoint` also verifies the files."""
    try:
        state = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {state['format_version']}, from a newer Trainyard: upgrade")
        if not ({"course", "progress"} <= set(state) and state["files"]):
            raise KeyError
        is_intact = state.pop(_MANIFEST_CHECKSUM, None) in (None, _manifest_checksum(state))  # older ones have none
        step = state["progress"].get("step")
        files = state.pop("files")
        sliced_shapes = state.pop("sliced_shapes") if state["format_version"] >= 2 else {}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is missing or unreadable") from None
    if not is_intact:
        raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} was changed, and does not match its checksum")
    named = re.fullmatch(r"checkpoint-(\d+)", path.name)
    if named and step not in (None, int(named[1])):
        raise DamagedCheckpoint(
            f"{path} is damaged: {MANIFEST} says step {step}. If the folder was renamed, call it checkpoint-{step}"
        )
    return Checkpoint(path, state, files, sliced_shapes)


def with_checksum(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {**manifest, _MANIFEST_CHECKSUM: _manifest_checksum(json.loads(json.dumps(manifest)))}


def _manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """It leaves out the course: a resume compares that with the options, and an upload takes its paths out."""
    covered = {name: value for name, value in manifest.items() if name != "course"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())


def open_checkpoint(path: Path, world: World) -> Checkpoint:
    """Reads the manifest and verifies every file, with the reading spread over the ranks."""
    checkpoint = world.on_main(lambda: read_checkpoint(path))
    problems = []
    for name, expected in checkpoint.files.items():
        # On the layout that saved it, a rank verifies the files that it wrote, which are those that it loads next.
        if _file_number(name) % world.size != world.rank:
            continue
        problem = _verify(path / name, expected)
        if problem:
            problems.append(f"{name} {problem}")
    problems = sorted(itertools.chain(*world.gather(problems)))
    if problems:
        raise DamagedCheckpoint(f"{path} is damaged: {', '.join(problems)}")
    return checkpoint


def verify_files(checkpoint: Checkpoint) -> None:
    """Verifies the weights, in one process. The optimizer's files need not be there."""
    for name, expected in checkpoint.files.items():
        problem = None if name.startswith(OPTIMIZER) else _verify(checkpoint.path / name, expected)
        if problem:
            raise DamagedCheckpoint(f"{checkpoint.path} is damaged: {name} {problem}")


def file_name(part: str, number: int) -> str:
    return f"{part}-{number:05d}.safetensors"


def _file_number(name: str) -> int:
    return int(re.sub(r"\D", "", name.rpartition("-")[2]) or 0)


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def _verify(path: Path, expected: dict[str, int]) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != expected["bytes"]:
        return f"has {path.stat().st_size} bytes instead of {expected['bytes']}"
    try:
        if checksum(path) != expected["crc32"]:
            return "does not match its checksum"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None
