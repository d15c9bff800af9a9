"""Does a step of the preparation block by block, and keeps each block's result in the cache as a shard.

The blocks go through in waves. `Dataset.from_generator` puts a wave on disk, and each rank then maps its share of it.

A shard is an Arrow file, named by a digest of all that it was made from. So a preparation that was killed, or whose
data has changed, makes only the shards that are missing. Blocks are cut by the data alone and come back in order, so
the result does not depend on the number of workers or ranks.
"""

import hashlib
import itertools
import json
import logging
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError

from data_prep.blocks import Block
from data_prep.cache import scratch_folder, writing_to_cache
from data_prep.forking import CAN_FORK, map_in_forks, without_progress_bars
from data_prep.parallel import Workers, start_workers
from trainyard import atomic_files
from trainyard.idle_ranks import idle_ranks

logger = logging.getLogger(__name__)
_FACTS_KEY = b"trainyard"
_WAVE_FEATURES = Features({"block": Value("large_binary")})
_LEAST_SHARED_BLOCKS = 3  # fewer are not worth starting workers for
_WAVE_BLOCKS_PER_WORKER = 32
_MOST_WAVE_BLOCKS = 2048
_LOG_SECONDS = 15


@dataclass
class Shard:
    """What a step made of one block."""

    rows: pa.Table = field(default_factory=lambda: pa.table({}))
    facts: Any = None
    """JSON for all that is not a row, such as warnings and the rows that were left out."""

    def write(self, path: Path) -> None:
        table = self.rows.replace_schema_metadata({_FACTS_KEY: json.dumps(self.facts)})
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with writing_to_cache(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                atomic_files.new_file(path) as draft,
                draft.open("wb") as file,
                pa.ipc.new_file(file, table.schema, options=options) as writer,
            ):
                writer.write_table(table)

    @classmethod
    def read(cls, path: Path) -> "Shard":
        table = pa.ipc.open_file(path.read_bytes(), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        return cls(table.replace_schema_metadata(), json.loads(table.schema.metadata[_FACTS_KEY]))


@dataclass
class _Step:
    """All that a worker or another rank needs in order to make shards."""

    make: Callable[[Any], Shard]
    digest: bytes
    folder: Path
    in_threads: bool

    def path(self, block: Block) -> Path:
        return self.folder / f"{hashlib.sha256(self.digest + block.digest).hexdigest()[:32]}.arrow"

    def make_shard(self, block: Block) -> None:
        block.check_files()
        self.make(block.content).write(self.path(block))

    def map(self, blocks: Dataset, count: int) -> list[str]:
        """Makes their shards with `count` workers of this rank, and returns what went wrong."""
        with start_workers(count) as workers:
            if self.in_threads or count == 1 or not CAN_FORK:
                problems = list(workers.map(self._try_to_make, blocks.with_format("arrow")))
            else:
                problems = map_in_forks(self._try_to_make, blocks, count)
        return list(filter(None, problems))

    def map_share(self, blocks: Dataset, count: int, rank: int, ranks: int) -> list[str]:
        return self.map(blocks.shard(ranks, rank, contiguous=True, keep_in_memory=True), count)

    def _try_to_make(self, share: pa.Table) -> str:
        """The main process does a failed block again, so an error reaches the user with its own type and traceback."""
        try:
            for pickled in share["block"]:
                self.make_shard(pickle.loads(pickled.as_buffer()))
        except Exception as error:
            return f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        return ""


def map_shards(
    workers: Workers,
    make: Callable[[Any], Shard],
    blocks: Iterable[Block],
    step: str,
    depends_on: Any = None,
    in_threads: bool = False,
) -> Iterator[tuple[Block, Shard]]:
    """Each block with what `make` gives for its content, in order, and from the cache where possible.

    `step` names the work in the log and in the cache. `depends_on` holds whatever the result depends on besides the
    block and the identity that `prepare_once` got. `in_threads` is for work on a GPU, which cannot be forked.
    """
    assert workers.shard_folder is not None, "only the workers of `prepare_once` have a place for shards"
    work = _Step(make, Block.of((step, depends_on)).digest, workers.shard_folder, in_threads)
    progress = _Progress(step)
    for block in _with_shards_made_ahead(work, iter(blocks), workers.count, progress):
        path = work.path(block)
        try:
            shard = Shard.read(path)
        except (OSError, ValueError):  # missing or damaged
            work.make_shard(block)
            progress.made += 1
            shard = Shard.read(path)
        progress.advance()
        yield block, shard
    progress.finish()


def _with_shards_made_ahead(step: _Step, blocks: Iterator[Block], count: int, progress: "_Progress") -> Iterator[Block]:
    """The same blocks. Where there is enough to do, the workers have been through a wave before it comes out."""
    ranks = idle_ranks.get()
    all_workers = max(ranks.size, count * ranks.size // ranks.per_node) if ranks else count
    wave_size = min(_WAVE_BLOCKS_PER_WORKER * all_workers, _MOST_WAVE_BLOCKS)
    while opening := list(itertools.islice(blocks, _LEAST_SHARED_BLOCKS)):
        is_cached = all(step.path(block).exists() for block in opening)
        if is_cached or all_workers == 1 or len(opening) < _LEAST_SHARED_BLOCKS:
            yield from opening
            continue
        with scratch_folder(step.folder) as scratch:
            wave, paths = _put_on_disk(step, itertools.islice(itertools.chain(opening, blocks), wave_size), scratch)
            problems = _make_wave(step, wave, paths, count, scratch, progress)
            for pickled in wave.data["block"]:
                yield pickle.loads(pickled.as_buffer())
        for problem in problems[:1]:  # The main process has got through them, so the data is not at fault.
            progress.warn_once(f"Not all workers can help to prepare the data, so others take over. {problem}")


def _put_on_disk(step: _Step, blocks: Iterable[Block], scratch: Path) -> tuple[Dataset, list[Path]]:
    """The blocks, and where the shard of each belongs."""
    paths = []

    def rows() -> Iterator[dict[str, bytes]]:
        for block in blocks:
            paths.append(step.path(block))
            yield {"block": pickle.dumps(block)}

    try:
        with without_progress_bars():
            wave = Dataset.from_generator(rows, _WAVE_FEATURES, str(scratch), fingerprint="wave", writer_batch_size=1)
    except DatasetGenerationError as error:
        raise (error.__cause__ or error) from None  # the reader's own
    return wave, paths


def _make_wave(
    step: _Step, wave: Dataset, paths: list[Path], count: int, scratch: Path, progress: "_Progress"
) -> list[str]:
    def missing() -> Dataset:
        if step.folder.exists():
            os.close(os.open(step.folder, os.O_RDONLY))  # NFS shows other nodes' new files once their folder is opened
        return wave.select([index for index, path in enumerate(paths) if not path.exists()], keep_in_memory=True)

    problems = []
    to_do = missing()
    missing_before = len(to_do)
    ranks = idle_ranks.get()
    if ranks and len(to_do) >= _LEAST_SHARED_BLOCKS:
        sharing = min(ranks.size, len(to_do))
        own_share = len(to_do.shard(sharing, 0, contiguous=True, keep_in_memory=True))
        problems += ranks.share(partial(step.map_share, to_do, max(1, count // ranks.per_node)), sharing, scratch)
        to_do = missing()
        progress.made_elsewhere += max(0, missing_before - len(to_do) - own_share)
    if len(to_do) >= _LEAST_SHARED_BLOCKS:
        problems += step.map(to_do, count)
    progress.made += missing_before - len(missing())
    return problems


class _Progress:
    def __init__(self, step: str) -> None:
        self._step = step
        self._logged_at = time.monotonic()
        self._has_warned = False
        self._done = 0
        self.made = 0
        self.made_elsewhere = 0

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %d shards so far", self._step, max(self._done, self.made))

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            logger.warning("%s", message)
        self._has_warned = True

    def finish(self) -> None:
        if self._done > 1:
            elsewhere = f", {self.made_elsewhere} made by other ranks" if self.made_elsewhere else ""
            logger.info("%s: %d shards, %d from the cache%s", self._step, self._done, self._done - self.made, elsewhere)
