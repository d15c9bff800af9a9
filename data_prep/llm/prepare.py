"""Users' text in, token rows out, in two passes over the shards: check every row, then tokenize those that are used."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.cache import Watch
from data_prep.data_warnings import collecting_warnings, log_warnings
from data_prep.llm import self_cognition, shard_steps
from data_prep.llm.alignment_encoding import AnswerEncoder, PromptEncoder
from data_prep.llm.encoding import Encoder, Encoding
from data_prep.llm.image_processor import ImageProcessor
from data_prep.llm.mixture import Draw, draw_rows, is_among, with_repeats
from data_prep.llm.reader import Reader
from data_prep.llm.records import TextRows
from data_prep.llm.shard_steps import SCHEMA, SCHEMA_WITH_IMAGES, TOKEN_COLUMNS, Batch
from data_prep.llm.sources import Source, resolve
from data_prep.parallel import Workers
from data_prep.prepared import SPLITS
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import LeftOut
from data_prep.shards import Block, Shard, map_shards
from data_prep.splits import Splits
from modeling.llm.template import ChatTemplate
from trainyard.errors import DataError
from trainyard.text_files import unpacked_suffix

FORMAT_VERSION = 1
SKIMMED_BYTES = 2**25
SAMPLE = Path(__file__).parents[1] / "samples" / "timetable.jsonl"
PROMPT_SAMPLE = SAMPLE.with_name("punctuality.jsonl")
_ENCODERS = {"text": Encoder, "prompts": PromptEncoder}


@dataclass
class DataSettings(Sources):
    renames: dict[str, str] = field(default_factory=dict)
    text_rows: TextRows = "line"
    encoding: Encoding = field(default_factory=Encoding)
    needs_one_of: Sequence[str] = ()
    """Columns for the reward functions."""
    model_name: list[str] = field(default_factory=list)
    model_author: list[str] = field(default_factory=list)
    self_cognition_rows: int | None = None


def prepare(
    settings: DataSettings,
    tokenizer: Any,
    template: ChatTemplate,
    cache_dir: str | None,
    workers: int | None,
    *,
    whole_hub_splits: bool = False,
    images: ImageProcessor | None = None,
    image_dir: str | None = None,
    max_samples: int | None = None,
) -> Path:
    """With `whole_hub_splits`, `#N` draws from all rows of a hub data set, as it did in the first release.

    `images` is for a model that takes them. Without it, a row with an image is malformed.
    """
    sources, file_warnings = _resolve_all(settings, cache_dir, whole_hub_splits)
    all_sources = [*sources["train"], *sources["eval"]]
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        vocabulary = tokenizer.backend_tokenizer.to_str()
    else:
        vocabulary = repr(sorted(tokenizer.get_vocab().items()))
    added_settings = {"template_version": template.version, "file_warnings": file_warnings}
    identity = {
        "format": FORMAT_VERSION,
        **asdict(settings),
        "files": [source.files for source in all_sources],
        "tokenizer": [hashlib.sha256(vocabulary.encode()).hexdigest(), repr(tokenizer.special_tokens_map)],
        "template": template.source,
        **added_settings,
    }
    if max_samples:
        identity["max_samples"] = max_samples
        sources["train"] = [replace(source, most_rows=max_samples) for source in sources["train"]]
    if images:
        identity["images"] = [images.identity, image_dir or str(Path.cwd())]

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        pool.warnings.extend(file_warnings)
        for source in all_sources:
            for file in source.files:
                watch(Path(file))
        encoder = _ENCODERS.get(settings.encoding.purpose, AnswerEncoder)(
            tokenizer, template, settings.encoding, images
        )
        image_folders = list(filter(None, [image_dir])) if images else None
        return _Preparation(settings, encoder, pool, folder, watch, image_folders).write(sources)

    return prepare_once("llm", identity, write, cache_dir, workers, added_settings=added_settings)


def _resolve_all(
    settings: DataSettings, cache_dir: str | None, whole_hub_splits: bool
) -> tuple[dict[str, list[Source]], list[dict[str, Any]]]:
    """Each split's sources, and the warnings about the files that lie beside theirs."""
    with collecting_warnings() as warnings:
        try:
            sources = {
                split: [resolve(name, split, cache_dir, whole_hub_split=whole_hub_splits) for name in names]
                for split, names in settings.by_split.items()
            }
        except DataError:
            log_warnings(warnings.as_list())
            raise
    return sources, warnings.as_list()


@dataclass
class _Part:
    """One source, as the check found it."""

    name: str
    split: str
    batches: Callable[[], Iterator[Batch]]
    digests: list[bytes]
    """Of each batch."""
    row_counts: list[int]
    """Of each batch."""
    draw: Draw


@dataclass
class _Tally:
    """What the report says of a split, beyond its rows."""

    trained_tokens: int = 0
    good_answers: int = 0
    empty_thoughts: int = 0
    cut: list[dict[str, str]] = field(default_factory=list)


class _Preparation:
    def __init__(
        self,
        settings: DataSettings,
        encoder: Encoder,
        workers: Workers,
        folder: Path,
        watch: Watch,
        image_folders: list[str] | None,
    ) -> None:
        self._watch = watch
        self._settings = settings
        self._encoder = encoder
        self._workers = workers
        self._new_reader = partial(
            Reader,
            settings.renames,
            settings.text_rows,
            settings.seed,
            settings.encoding.purpose,
            settings.needs_one_of,
            image_folders=image_folders,
        )
        self._reader = self._new_reader()
        self._schema = SCHEMA if image_folders is None else SCHEMA_WITH_IMAGES
        self._splits = Splits(folder, self._schema, settings.skip_bad_rows)
        self._tallies = {split: _Tally() for split in SPLITS}
        self._has_conversations = False
        self._has_images = False

    def write(self, sources: dict[str, list[Source]]) -> Report:
        settings = self._settings
        if not settings.skip_bad_rows:
            self._skim_large_files(sources)
        parts = [
            self._check(source.name, split, partial(self._reader.batches, source), source.count)
            for split in SPLITS
            for source in sources[split]
        ]
        self._check_renamed_columns()
        if settings.model_name:
            parts.append(self._self_cognition([part.draw for part in parts if part.split == "train"]))
        usable_rows: dict[str, int] = {}
        for part in parts:
            usable_rows[part.split] = usable_rows.get(part.split, 0) + int(part.draw.is_usable.sum())
        self._splits.check_so_far(usable_rows)

        eval_ratio = 0 if "eval" in usable_rows else settings.eval_ratio
        draw_rows([part.draw for part in parts], eval_ratio, settings.seed)
        for part in parts:
            self._encode(part)
        return self._with_details(self._splits.close(given=list(usable_rows)), parts)

    def _skim_large_files(self, sources: dict[str, list[Source]]) -> None:
        """A line that is not JSON, such as the end of a cut download, should not wait for the full check."""
        for split in SPLITS:
            paths = (Path(file) for source in sources[split] for file in source.files)
            blocks = (Block.of(path) for path in paths if _is_large_jsonl(path))
            for _, shard in map_shards(self._workers, shard_steps.skim, blocks, "Skimming large files"):
                for row in shard.facts["left_out"]:
                    self._splits.leave_out(split, LeftOut(**row))
        self._splits.check_so_far({})

    def _check(self, name: str, split: str, batches: Callable[[], Iterator[Batch]], count: int | None) -> _Part:
        check = partial(shard_steps.check, self._new_reader, self._settings.seed)
        digests = []
        keys = []
        is_usable = []
        for block, shard in map_shards(self._workers, check, map(Block.of, batches()), "Checking rows"):
            digests.append(block.digest)
            keys.append(shard.rows["key"].to_numpy())
            is_usable.append(shard.rows["is_usable"].to_numpy())
            for row in shard.facts["left_out"]:
                self._splits.leave_out(split, LeftOut(**row))
            self._workers.warnings.extend(shard.facts["warnings"])
            self._reader.columns_seen.update(shard.facts["columns_seen"])
            self._reader.other_columns.update(shard.facts["other_columns"])
            self._has_conversations = self._has_conversations or shard.facts["has_conversations"]
            self._has_images = self._has_images or shard.facts.get("has_images", False)
            for file in block.files:
                self._watch(file)
        row_counts = [len(batch_keys) for batch_keys in keys]
        if sum(row_counts) == 0:
            raise DataError(f"{name} has no rows")
        draw = Draw(np.concatenate(keys), np.concatenate(is_usable), count)
        return _Part(name, split, batches, digests, row_counts, draw)

    def _check_renamed_columns(self) -> None:
        unseen = sorted(set(self._settings.renames) - self._reader.columns_seen)
        if unseen:
            columns = ", ".join(sorted(self._reader.columns_seen))
            raise DataError(f"--columns: the data has no column {unseen[0]}, only: {columns}")

    def _self_cognition(self, others: list[Draw]) -> _Part:
        settings = self._settings
        batch: Batch = list(self_cognition.examples(settings.model_name, settings.model_author))
        part = self._check(self_cognition.NAME, "train", lambda: iter([batch]), None)
        other_rows = sum(draw.count or int(draw.is_usable.sum()) for draw in others)
        part.draw.count = settings.self_cognition_rows or max(len(part.draw.keys), min(other_rows // 10, 500))
        part.draw.may_hold_out = not others
        return part

    def _encode(self, part: _Part) -> None:
        rows_of_blocks: deque[slice] = deque()

        def blocks() -> Iterator[Block]:
            for block, rows in _blocks_again(part):
                is_wanted = part.draw.copies[rows] > 0
                if is_wanted.any():
                    rows_of_blocks.append(rows)
                    yield Block.joined([block, Block.of(is_wanted.tolist())])

        encode = partial(shard_steps.encode, self._new_reader, self._encoder)
        with collecting_warnings():  # The reader gave its warnings in the first pass.
            for _, shard in map_shards(self._workers, encode, blocks(), "Tokenizing"):
                rows = rows_of_blocks.popleft()
                self._workers.warnings.extend(shard.facts["warnings"])
                goes_to_eval = part.draw.is_held_out[rows] | (part.split == "eval")
                self._add(shard, "train", np.where(goes_to_eval, 0, part.draw.copies[rows]))
                self._add(shard, "eval", np.where(goes_to_eval, part.draw.copies[rows], 0))

    def _add(self, shard: Shard, split: str, copies: np.ndarray) -> None:
        """`copies` says for each row of the shard's batch how often this split gets it."""
        tally = self._tallies[split]
        left_out = [LeftOut(**row) for position, row in shard.facts["left_out"] if copies[position]]
        for row in left_out:
            self._splits.leave_out(split, row)
        self._splits.count_rows(split, int(np.count_nonzero(copies)) - len(left_out))
        tally.cut += [cut for position, cut in shard.facts["cut"] if copies[position]]
        tally.empty_thoughts += int(np.count_nonzero(copies[shard.facts["empty_thoughts"]]))

        for positions in with_repeats(shard.rows["row"].to_numpy(), copies):
            examples = shard.rows.take(positions)
            lengths = examples["length"].to_numpy()
            self._splits.add_table(split, examples.select(self._schema.names), lengths, _contents(examples))
            tally.trained_tokens += int(examples["trained_tokens"].to_numpy().sum())
            tally.good_answers += int(np.count_nonzero(examples["is_good"].to_numpy()))

    def _with_details(self, report: Report, parts: list[_Part]) -> Report:
        for split in report:
            tally = self._tallies[split]
            examples = len(self._splits.lengths[split])
            report[split].update(examples=examples, trained_tokens=tally.trained_tokens, cut=tally.cut)
            if tally.empty_thoughts:
                report[split]["rows_with_empty_thought"] = tally.empty_thoughts
            if self._settings.encoding.purpose == "labelled":
                report[split]["good_answers"] = tally.good_answers
        if "eval" in report:
            report["eval"]["rows_also_in_train"] = _count_overlap(parts)
        report["sources"] = [
            {
                "name": part.name,
                "split": part.split,
                "rows": len(part.draw.keys),
                "rows_not_drawn": int(np.sum(part.draw.is_usable & (part.draw.copies == 0))),
                "rows_with_repeats": int(part.draw.copies.sum()),
            }
            for part in parts
        ]
        unused = sorted(self._reader.other_columns)
        if self._has_images:
            report["has_images"] = True
        return {**report, "other_columns": unused, "has_conversations": self._has_conversations}


def _is_large_jsonl(path: Path) -> bool:
    return unpacked_suffix(path) in (".jsonl", ".ndjson") and path.stat().st_size > SKIMMED_BYTES


def _blocks_again(part: _Part) -> Iterator[tuple[Block, slice]]:
    """Each batch that was checked, with the positions of its rows in the part."""
    start = 0
    for block, digest, count in itertools.zip_longest(map(Block.of, part.batches()), part.digests, part.row_counts):
        if block is None or block.digest != digest:
            raise DataError(f"{part.name} changed while it was being prepared. Run again")
        yield block, slice(start, start + count)
        start += count


def _contents(examples: pa.Table) -> list[bytes]:
    """What goes into the fingerprint for each example: the bytes of its lists of numbers, and then its `extra`."""
    columns = [_as_bytes(examples[name].combine_chunks()) for name in TOKEN_COLUMNS]
    extra = examples["extra"].cast(pa.large_binary())
    return pc.binary_join_element_wise(*columns, extra, pa.scalar(b"", pa.large_binary())).to_pylist()


def _as_bytes(lists: pa.ListArray) -> pa.Array:
    """The same memory, read as one string of bytes for each list. A missing list is an empty string."""
    numbers = lists.values.to_numpy()
    offsets = lists.offsets.to_numpy().astype(np.int64) * numbers.itemsize
    return pa.Array.from_buffers(pa.large_binary(), len(lists), [None, pa.py_buffer(offsets), pa.py_buffer(numbers)])


def _count_overlap(parts: list[_Part]) -> int:
    """How many rows of --eval_data are in --train_data too."""
    evaluated = [part.draw.keys[part.draw.copies > 0] for part in parts if part.split == "eval"]
    trained = [part.draw.keys[part.draw.copies > 0] for part in parts if part.split == "train"]
    if not evaluated or not trained:
        return 0
    return int(is_among(np.concatenate(evaluated), np.concatenate(trained)).sum())
