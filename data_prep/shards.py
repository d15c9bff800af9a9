"""Does a step of the preparation block by block, in worker processes, and keeps each block's result as a shard.

A shard is an Arrow file that `datasets.Dataset.from_file` opens. Its name is a digest of everything that it was made
from: the settings, the block's content, and the size and times of the files that the block names. So a preparation
that was killed, or whose data has changed, makes only the shards that are missing. Blocks are cut by the data
alone and come back in order, so the result does not depend on the number of workers.
"""

import hashlib
import io
import itertools
import json
import logging
import pickle
import stat
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from data_prep.cache import writing_to_cache
from data_prep.parallel import ProcessPool, Workers
from trainyard.errors import DataError
from trainyard.processes import waiting_ranks

logger = logging.getLogger(__name__)
_FACTS_KEY = b"trainyard"
_CHECKSUM_BYTES = 4
_BLOCKS_AHEAD_PER_WORKER = 2
_LOG_SECONDS = 15


@dataclass
class Block:
    """The input of one shard."""

    content: Any
    digest: bytes
    """Changes when the content does, or one of the `files`."""
    files: dict[Path, list[int] | None]
    """The size and times of each file that the content names."""
    size: int
    """In bytes."""

    @classmethod
    def of(cls, content: Any) -> "Block":
        """Every `Path` inside the content counts as a file that the step may read."""
        pickled = io.BytesIO()
        pickler = _ValuePickler(pickled)
        pickler.dump(content)
        return cls(content, hashlib.sha256(pickled.getbuffer()).digest(), pickler.files, pickled.tell())

    @classmethod
    def joined(cls, parts: Sequence["Block"]) -> "Block":
        """One block whose content is the list of theirs."""
        return cls(
            content=[part.content for part in parts],
            digest=hashlib.sha256(b"".join(part.digest for part in parts)).digest(),
            files={path: signature for part in parts for path, signature in part.files.items()},
            size=sum(part.size for part in parts),
        )


class _ValuePickler(pickle.Pickler):
    """Gives equal bytes for equal values in any process. They are only hashed, and never loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # otherwise it matters whether two equal strings are the same object
        self.files: dict[Path, list[int] | None] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # their order differs from one process to the next
            return sorted(map(repr, value))
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):
            self.files[value] = _file_signature(value)
            return tuple, ([str(value), self.files[value]],)
        if isinstance(value, torch.Tensor):  # its own pickle holds a memory address
            return tuple, ([value.numpy()],)
        return NotImplemented


def _file_signature(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return []  # a new file in a folder changes nothing about the others
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass
class Shard:
    """What a step made of one block."""

    rows: pa.Table = field(default_factory=lambda: pa.table({}))
    facts: Any = None
    """JSON for all that is not a row, such as warnings and the rows that were left out."""

    def to_bytes(self) -> bytes:
        """A checksum follows the end of the Arrow stream, where other readers do not look."""
        table = self.rows.replace_schema_metadata({_FACTS_KEY: json.dumps(self.facts)})
        sink = io.BytesIO()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        stream = sink.getvalue()
        return stream + _checksum(stream)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Shard":
        table = pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        return cls(table.replace_schema_metadata(), json.loads(table.schema.metadata[_FACTS_KEY]))

    @classmethod
    def read(cls, path: Path) -> "Shard | None":
        """None if the file is missing, or damaged as after a node's crash."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        stream = content[:-_CHECKSUM_BYTES]
        if not stream or _checksum(stream) != content[-_CHECKSUM_BYTES:]:
            return None
        return cls.from_bytes(stream)


def _checksum(stream: bytes) -> bytes:
    return zlib.crc32(stream).to_bytes(_CHECKSUM_BYTES)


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
    folder = workers.shard_folder
    assert folder is not None, "only the workers of `prepare_once` have a place for shards"
    step_digest = Block.of((step, depends_on)).digest
    task = partial(_make_shard, make)
    progress = _Progress(step)
    stream = iter(blocks)
    opening = list(itertools.islice(stream, 2))
    # Processes are not worth starting for a single block, or for a single worker.
    works_alone = len(opening) == 1 or (workers.count == 1 and waiting_ranks.get() is None)
    pending: deque[tuple[Block, Path, Shard | Future[bytes]]] = deque()

    def finish_oldest() -> tuple[Block, Shard]:
        block, path, result = pending.popleft()
        shard = result if isinstance(result, Shard) else _store(result.result(), path)
        progress.advance()
        return block, shard

    with closing(ProcessPool(task, workers.count, in_threads)) as pool:
        for block in itertools.chain(opening, stream):
            path = folder / f"{hashlib.sha256(step_digest + block.digest).hexdigest()[:32]}.arrow"
            stored = Shard.read(path)
            if stored is not None:
                progress.reused += 1
                pending.append((block, path, stored))
            elif works_alone:
                pending.append((block, path, _store(task(block), path)))
            else:
                pending.append((block, path, pool.submit(block)))
            while len(pending) > _BLOCKS_AHEAD_PER_WORKER * pool.size:
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    progress.finish(pool)


def _make_shard(make: Callable[[Any], Shard], block: Block) -> bytes:
    """Runs in a worker. On a node that does not see the data, each row would otherwise pass for a malformed one."""
    for path, signature in block.files.items():
        if _file_signature(path) != signature:
            raise DataError(f"{path} is not as it was when its row was read. If it has just changed, run again")
    return make(block.content).to_bytes()


def _store(content: bytes, path: Path) -> Shard:
    """Only rank 0 writes shards, so it never waits for a shared file system to show it another node's file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing_to_cache(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return Shard.from_bytes(content)


class _Progress:
    def __init__(self, step: str) -> None:
        self._step = step
        self._logged_at = time.monotonic()
        self._done = 0
        self.reused = 0

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s: %d shards so far", self._step, self._done)

    def finish(self, pool: ProcessPool) -> None:
        if self._done > 1:
            elsewhere = f", {pool.done_elsewhere} made by other ranks" if pool.done_elsewhere else ""
            logger.info("%s: %d shards, %d from the cache%s", self._step, self._done, self.reused, elsewhere)
