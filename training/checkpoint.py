"""The one checkpoint format of every layout: whole tensors by parameter name. See docs/run-folder.md."""

import itertools
import json
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open

from training.engine import WEIGHT, Engine
from training.task import Weights
from training.world import World
from trainyard import durable
from trainyard.errors import ExplainedError, UserError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
SHARD_BYTES = 512 * 2**20


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Checkpoint:
    path: Path
    state: dict[str, Any]
    files: dict[str, dict[str, int]]

    def tensors(self, part: str) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of "model" or "optimizer", one at a time."""
        for file_name in sorted(self.files):
            if file_name.startswith(part):
                with safe_open(self.path / file_name, "pt") as file:
                    for key in sorted(file.keys()):
                        yield key, file.get_tensor(key)


class _ShardWriter:
    """Deals tensors to the ranks. They write together whenever one of them holds a full shard."""

    def __init__(self, folder: Path, world: World) -> None:
        self.files: dict[str, dict[str, int]] = {}
        self.problem: str | None = None
        self._folder = folder
        self._world = world
        self._held: Weights = {}
        self._bytes_held = [0] * world.size
        self._rounds = 0

    def write(self, part: str, tensors: Iterator[tuple[str, torch.Tensor]], beat: Callable[[], None]) -> None:
        for key, tensor in tensors:
            beat()
            owner = self._bytes_held.index(min(self._bytes_held))
            self._bytes_held[owner] += tensor.nbytes
            if owner == self._world.rank:
                self._held[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                if part == "model" and tensor.is_floating_point() and tensor.isnan().any():
                    self.problem = f"{key} holds NaN"
            if self._bytes_held[owner] >= SHARD_BYTES:
                self._flush(part)
        self._flush(part)

    def _flush(self, part: str) -> None:
        if self._held and self.problem is None:
            name = f"{part}-{self._rounds * self._world.size + self._world.rank:05d}.safetensors"
            content = safetensors.torch.save(self._held)
            try:
                _write_file(self._folder / name, content)
                self.files[name] = {"bytes": len(content), "crc32": zlib.crc32(content)}
            except OSError as error:  # raised later, on all ranks: the others are still gathering with this one
                self.problem = error.strerror
        self._held = {}
        self._bytes_held = [0] * self._world.size
        self._rounds += 1


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    durable.flush_to_disk(path)


def save_checkpoint(path: Path, engine: Engine, state: dict[str, Any], beat: Callable[[], None]) -> None:
    """`path` appears only once every rank's files are on disk."""
    world, draft = engine.world, durable.draft_of(path)
    writer = _ShardWriter(draft, world)
    writer.write("model", _model_tensors(engine), beat)
    writer.write("optimizer", engine.optimizer_tensors(), beat)
    written = world.gather((writer.files, writer.problem))

    def publish() -> None:
        problem = next((problem for _, problem in written if problem), None)
        if problem is None:
            files = {name: entry for files, _ in written for name, entry in files.items()}
            try:
                durable.write_json(draft / MANIFEST, {"format_version": FORMAT_VERSION, **state, "files": files})
                durable.publish_folder(draft, path)
                return
            except OSError as error:
                problem = error.strerror
        shutil.rmtree(draft, ignore_errors=True)
        raise ExplainedError(f"could not save {path}: {problem}. The earlier checkpoints are untouched")

    world.on_main(publish)


def _model_tensors(engine: Engine) -> Iterator[tuple[str, torch.Tensor]]:
    """Frozen parameters are left out: they come from --model again."""
    for name in engine.trainable:
        yield name, engine.read(name, WEIGHT)
    for name, buffer in engine.buffers().items():
        main_copy = buffer.clone()
        engine.world.copy_from_main(main_copy)
        yield name, main_copy


def open_checkpoint(path: Path, world: World) -> Checkpoint:
    """Reads the manifest and verifies every file, with the reading spread over the ranks."""
    state = world.on_main(lambda: _read_manifest(path))
    files = state.pop("files")
    own = sorted(files)[world.rank :: world.size]
    problems = [f"{name} {problem}" for name in own if (problem := _verify(path / name, files[name]))]
    if problems := list(itertools.chain(*world.gather(problems))):
        raise DamagedCheckpoint(f"{path} is damaged: {', '.join(problems)}")
    return Checkpoint(path, state, files)


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format {manifest['format_version']}, from a newer Trainyard: upgrade")
        if not ({"course", "progress"} <= set(manifest) and manifest["files"]):
            raise KeyError
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is missing or unreadable") from None
    return manifest


def _verify(path: Path, expected: dict[str, int]) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != expected["bytes"]:
        return f"has {path.stat().st_size} bytes instead of {expected['bytes']}"
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None if checksum == expected["crc32"] else "does not match its checksum"


def load_checkpoint(checkpoint: Checkpoint, engine: Engine, updates: int, beat: Callable[[], None]) -> None:
    buffers = engine.buffers()
    unfilled = {**engine.shapes, **{name: buffer.shape for name, buffer in buffers.items()}}
    for name, tensor in checkpoint.tensors("model"):
        beat()
        if unfilled.pop(name, None) != tensor.shape:
            raise UserError(f"{checkpoint.path} is of another model: this one has no {name} of {list(tensor.shape)}")
        if name in buffers:
            buffers[name].copy_(tensor)
        else:
            engine.write(name, WEIGHT, tensor)
    if unfilled:
        raise UserError(f"{checkpoint.path} is of another model: it lacks {next(iter(unfilled))}")
    for key, tensor in checkpoint.tensors("optimizer"):
        beat()
        kind, _, name = key.partition("/")
        engine.write(name, kind, tensor)
    engine.finish_writing(updates)
