"""Saves an engine as a checkpoint, and loads it from one. Each rank writes and reads only its own share."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from training.checkpoint_format import (
    FORMAT_VERSION,
    Checkpoint,
    checksum,
    file_name,
    with_checksum,
)
from training.engines.engine import Engine
from training.engines.shards import Shard
from training.engines.stored_tensors import AVERAGE, FURTHER_STATE, MODEL, stored_name
from training.launch.world import World
from training.task import Weights
from trainyard import atomic_files
from trainyard.errors import ExplainedError, UserError
from trainyard.run_folder import MANIFEST

SHARD_BYTES = 512 * 2**20
"""A file is closed once it holds this much."""


def shards_to_save(engine: Engine) -> dict[str, list[Shard]]:
    """This rank's share of each part, as views of the engine's tensors. Frozen parameters come from --model again."""
    parts = {MODEL: engine.weight_shards()}
    for part, owner in engine.by_optimizer().items():
        parts[part] = owner.optimizer_shards()
    if engine.average:
        parts[AVERAGE] = engine.average.shards()
    if engine.world.is_main:  # each rank has its own running statistics, and rank 0's are the ones that count
        parts[MODEL] += [Shard.whole(name, buffer) for name, buffer in engine.buffers().items()]
        parts[FURTHER_STATE] = [Shard.whole(name, tensor) for name, tensor in engine.further_state.items()]
    return parts


@dataclass
class _Receipt:
    """What one rank has written."""

    files: dict[str, dict[str, int]] = field(default_factory=dict)
    slices: list[tuple[str, str, tuple[int, ...], int]] = field(default_factory=list)
    """The part, key, whole shape and element count of each slice."""
    seconds: float = 0.0
    problem: str | None = None


class CheckpointWriter:
    """One save. Each rank calls `write` on its own, from any thread. Then all call `publish` together."""

    def __init__(self, path: Path, state: dict[str, Any], world: World) -> None:
        self.path = path
        self._state = state
        self._world = world
        self._draft = atomic_files.draft_of(path)
        self._receipt = _Receipt()

    @property
    def files_written(self) -> int:
        return len(self._receipt.files)

    def write(self, parts: Mapping[str, list[Shard]], beat: Callable[[], None] = lambda: None) -> None:
        """A failure is kept for `publish`, which raises it on all ranks."""
        started = time.monotonic()
        try:
            for part, shards in parts.items():
                for shards_of_file in _into_files(shards):
                    self._write_shards(part, shards_of_file)
                    beat()
        except OSError as error:
            self._receipt.problem = error.strerror or str(error)
        except (SafetensorError, ExplainedError) as error:
            self._receipt.problem = str(error)
        self._receipt.seconds = time.monotonic() - started

    def _write_shards(self, part: str, shards: list[Shard]) -> None:
        tensors = {}
        for shard in shards:
            values = shard.values.cpu()
            if part == MODEL and values.is_floating_point() and len(values) and values.max().isnan():
                raise ExplainedError(f"{shard.key} holds NaN")
            if shard.is_whole:
                values = values.view(shard.shape)
            else:
                self._receipt.slices.append((part, shard.key, shard.shape, len(values)))
            tensors[stored_name(shard)] = values
        path = self._draft / file_name(part, self.files_written * self._world.size + self._world.rank)
        _write_file(path, tensors)
        self._receipt.files[path.name] = {"bytes": path.stat().st_size, "crc32": checksum(path)}

    def publish(self) -> tuple[int, float]:
        """Gives the checkpoint its name. Returns its bytes, and the seconds that the slowest rank wrote for."""
        receipts = self._world.gather(self._receipt)
        self._world.on_main(lambda: self._publish(receipts))
        size = sum(entry["bytes"] for receipt in receipts for entry in receipt.files.values())
        return size, max(receipt.seconds for receipt in receipts)

    def _publish(self, receipts: list[_Receipt]) -> None:
        try:
            for receipt in receipts:
                if receipt.problem:
                    raise ExplainedError(receipt.problem)
            manifest = {
                "format_version": FORMAT_VERSION,
                **self._state,
                "files": {name: entry for receipt in receipts for name, entry in receipt.files.items()},
                "sliced_shapes": _sliced_shapes(receipts),
            }
            atomic_files.write_json(self._draft / MANIFEST, with_checksum(manifest))
            atomic_files.publish_folder(self._draft, self.path)
        except (OSError, ExplainedError) as error:
            shutil.rmtree(self._draft, ignore_errors=True)
            problem = error.strerror if isinstance(error, OSError) else error
            message = f"could not save {self.path}: {problem}. The earlier checkpoints are untouched"
            raise ExplainedError(message) from None


def _into_files(shards: list[Shard]) -> Iterator[list[Shard]]:
    held: list[Shard] = []
    held_bytes = 0
    for shard in shards:
        held.append(shard)
        held_bytes += shard.values.nbytes
        if held_bytes >= SHARD_BYTES:
            yield held
            held = []
            held_bytes = 0
    if held:
        yield held


def _write_file(path: Path, tensors: Weights) -> None:
    path.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and would lock a team out
    atomic_files.flush_to_disk(path)


def _sliced_shapes(receipts: list[_Receipt]) -> dict[str, dict[str, tuple[int, ...]]]:
    """Collects the shapes of the sliced tensors, and checks that the ranks' slices add up to whole tensors."""
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    elements: Counter[tuple[str, str]] = Counter()
    for receipt in receipts:
        for part, key, shape, count in receipt.slices:
            shapes.setdefault(part, {})[key] = shape
            elements[part, key] += count
    for (part, key), count in elements.items():
        if count != math.prod(shapes[part][key]):
            raise ExplainedError(f"the ranks hold {count} elements of {key}, whose shape is {shapes[part][key]}")
    return shapes


def save_checkpoint(path: Path, engine: Engine, state: dict[str, Any], beat: Callable[[], None]) -> None:
    """Saves in the foreground. `path` appears only once every rank's files are on disk."""
    engine.check_partitions()
    writer = CheckpointWriter(path, state, engine.world)
    writer.write(shards_to_save(engine), beat)
    writer.publish()


def load_checkpoint(checkpoint: Checkpoint, engine: Engine, updates: int, beat: Callable[[], None]) -> None:
    buffers = engine.buffers()
    _check_shapes(checkpoint, MODEL, {**engine.shapes, **{name: buffer.shape for name, buffer in buffers.items()}})
    _check_shapes(checkpoint, FURTHER_STATE, {name: tensor.shape for name, tensor in engine.further_state.items()})

    for name, buffer in buffers.items():
        buffer.copy_(checkpoint.model[name])
    for name, stored in checkpoint.tensors(FURTHER_STATE):
        engine.further_state[name].copy_(stored)
    for part, owner in engine.by_optimizer().items():
        owner.load(checkpoint.model, checkpoint.part(part), beat)
    engine.set_update_counts(updates, checkpoint.state["progress"].get("network_updates", {}))

    if engine.average:
        stored_average = checkpoint.part(AVERAGE)
        if stored_average:
            engine.average.load(stored_average)
        else:  # this run branches off one that kept no average
            engine.average.restart()


def _check_shapes(checkpoint: Checkpoint, part: str, expected: Mapping[str, torch.Size]) -> None:
    stored = checkpoint.part(part).shapes
    for name, shape in stored.items():
        if expected.get(name) != shape:
            raise UserError(f"{checkpoint.path} is of another model: this one has no {name} of {list(shape)}")
    for name in expected:
        if name not in stored:
            raise UserError(f"{checkpoint.path} is of another model: it lacks {name}")
