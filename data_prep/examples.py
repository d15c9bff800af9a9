"""Prepares data whose items, such as clips or pages, each become one example on their own."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from data_prep.blocks import Block
from data_prep.data_warnings import collecting_warnings
from data_prep.holdout import Side, divide
from data_prep.parallel import Workers
from data_prep.parts import Entry
from data_prep.prepared import SPLITS
from data_prep.preparing import Report, Sources
from data_prep.rows import ALSO_EVALUATED, LeftOut
from data_prep.shards import Shard, map_shards
from data_prep.splits import Splits, storable
from trainyard import data_rules
from trainyard.errors import DataError

Item = TypeVar("Item")
_MOST_BLOCK_BYTES = 2**22  # items may hold their audio or image


@dataclass
class Example:
    place: str
    row: dict[str, Any]
    """With an "id"."""
    length: int
    content: bytes
    """What is learned from it. Names and paths stay out, so that the data may move."""
    notes: list[str] = field(default_factory=list)
    """What was mended in it, or is odd."""
    digest: bytes = field(default=b"", kw_only=True)
    """The SHA-256 of the content, which a shard keeps in its place."""
    origin: str = field(default="", kw_only=True)
    """Identifies what gives several examples, such as a PDF. They are all trained on, or all held out."""
    split: str | None = field(default=None, kw_only=True)
    """What `Entry` chose for it, where the data set has parts."""


def make_examples(
    workers: Workers,
    schema: pa.Schema,
    make: Callable[[Item], Example | LeftOut],
    items: Iterable[Item],
    *,
    step: str = "Making examples",
    depends_on: Any = None,
    items_per_shard: int = 32,
    in_threads: bool = False,
) -> Iterator[Example | LeftOut]:
    """What `make` gives for each item, in order. It runs in worker processes, and only on what is not in the cache.

    An item must name each file that `make` opens by a `Path`, and `depends_on` must name those that all items share.
    An item's `split`, if it has one, becomes its example's.
    `items_per_shard` should come to a few seconds of work. `map_shards` explains the other arguments.
    """
    make_shard = partial(_make_shard, schema, make)
    blocks = _in_blocks(items, items_per_shard)
    for block, shard in map_shards(workers, make_shard, blocks, step, depends_on, in_threads):
        rows = iter(shard.rows.to_pylist())
        for item, facts in zip(block.content, shard.facts, strict=True):
            own_place: Any = getattr(item, "place", None)
            workers.warnings.extend(_with_place_replaced(facts["warnings"], None, own_place))
            place = facts["place"] or own_place
            if "left_out" in facts:
                yield LeftOut(**{**facts["left_out"], "place": place})
            else:
                digest = bytes.fromhex(facts["digest"])
                origin = facts.get("origin", "")
                split = getattr(item, "split", None)
                row = next(rows)
                yield Example(
                    place, row, facts["length"], b"", facts["notes"], digest=digest, origin=origin, split=split
                )


def _in_blocks(items: Iterable[Any], usual_count: int) -> Iterator[Block]:
    """The items' own digests decide where a block ends, so a new item does not shift all the blocks after it."""
    shortest = max(1, usual_count // 2)
    parts: list[Block] = []
    size = 0
    for item in items:
        part = replace(Block.of(_without_place(item)), content=item)
        parts.append(part)
        size += part.size
        is_boundary = len(parts) >= shortest and int.from_bytes(part.digest[:4]) % shortest == 0
        if is_boundary or len(parts) >= 4 * usual_count or size >= _MOST_BLOCK_BYTES:
            yield Block.joined(parts)
            parts = []
            size = 0
    if parts:
        yield Block.joined(parts)


def _without_place(item: Any) -> Any:
    """When a line is deleted from a list of clips, the clips below it must not be decoded again."""
    if not is_dataclass(item):
        return item
    values = {each.name: getattr(item, each.name) for each in fields(item) if each.name != "place"}
    return type(item).__name__, values


def _make_shard(schema: pa.Schema, make: Callable[[Any], Example | LeftOut], items: list[Any]) -> Shard:
    """An item's own place is stored as None, since the item may stand on another line when the shard is used again."""
    rows = []
    all_facts = []
    for item in items:
        with collecting_warnings() as warnings:
            result = make(item)
        own_place = getattr(item, "place", None)
        facts: dict[str, Any] = {
            "place": None if result.place == own_place else result.place,
            "warnings": _with_place_replaced(warnings.as_list(), own_place, None),
        }
        if isinstance(result, LeftOut):
            facts["left_out"] = asdict(result)
        else:
            rows.append({**result.row, "id": storable(result.row["id"])})
            facts.update(
                length=int(result.length), notes=result.notes, digest=_digest(result).hex(), origin=result.origin
            )
        all_facts.append(facts)
    return Shard(pa.Table.from_pylist(rows, schema), all_facts)


def _with_place_replaced(warnings: list[dict[str, Any]], old: str | None, new: str | None) -> list[dict[str, Any]]:
    return [
        {**warning, "places": [new if place == old else place for place in warning["places"]]} for warning in warnings
    ]


def _digest(example: Example) -> bytes:
    return example.digest or hashlib.sha256(example.content).digest()


def write_splits(
    folder: Path, schema: pa.Schema, sources: Sources, read: Callable[[Path], Iterable[Example | LeftOut]]
) -> Report:
    """Writes what `read` gives for each path, for data that has no parts of its own."""
    return write_entries(folder, schema, sources, lambda entry: read(entry.path))


def write_entries(
    folder: Path, schema: pa.Schema, sources: Sources, read: Callable[[Entry], Iterable[Example | LeftOut]]
) -> Report:
    """Writes what `read` gives for each entry. Held-out rows stay in the training file, and a mask picks them."""
    entries = [sources.entry(path, split) for split, paths in sources.by_split.items() for path in paths]
    for entry in entries:
        if not entry.path.exists():
            raise DataError(f"{entry.path} does not exist")
    splits = Splits(folder, schema, sources.skip_bad_rows)
    sides = {split: Side(sources.seed) for split in SPLITS}
    train_rows = []
    for entry in entries:
        for example in read(entry):
            if isinstance(example, LeftOut):
                splits.leave_out(entry.given_as, example)
                continue
            split = example.split or entry.given_as
            name = storable(example.row["id"])
            digest = _digest(example)
            splits.add(split, {**example.row, "id": name}, example.length, digest)
            for note in example.notes:
                splits.note(split, example.place, name, note)
            sides[split].add(digest, "" if data_rules.is_earlier_run() else example.origin)
            if split == "train":
                train_rows.append((example.place, name))

    trained, evaluated = (sides[split].as_draw() for split in SPLITS)
    divide([trained], [evaluated], sources)
    for position in np.flatnonzero(trained.is_also_evaluated).tolist():
        place, name = train_rows[position]
        splits.withdraw(position, LeftOut.aside(place, ALSO_EVALUATED, name))
    given = {entry.given_as for entry in entries}
    return splits.close(given, None if len(evaluated.keys) else trained.is_held_out)
