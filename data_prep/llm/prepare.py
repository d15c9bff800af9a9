"""Users' text in, token rows out, in two streaming passes: check every row, then tokenize those that are used."""

import hashlib
import itertools
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep import tables
from data_prep.cache import Watch
from data_prep.holdout import content_key
from data_prep.llm import self_cognition
from data_prep.llm.alignment_encoding import AnswerEncoder, PromptEncoder
from data_prep.llm.encoding import Encoded, Encoder, Encoding, in_batches
from data_prep.llm.mixture import Draw, draw_rows
from data_prep.llm.reader import Reader, Row
from data_prep.llm.records import TextRows
from data_prep.llm.shapes import Example
from data_prep.llm.sources import Source, resolve
from data_prep.parallel import Workers
from data_prep.prepared import SPLITS, SplitWriter
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import LeftOut, ProgressLog, SplitReport, check_reports, length_statistics, raise_on_malformed
from modeling.llm.template import ChatTemplate
from trainyard.errors import DataError

FORMAT_VERSION = 1
SKIMMED_BYTES = 2**25
SAMPLE = Path(__file__).parents[1] / "samples" / "timetable.jsonl"
PROMPT_SAMPLE = SAMPLE.with_name("punctuality.jsonl")
_TOKEN_COLUMNS = ("tokens", "trained", "rival_tokens", "rival_trained")  # `trained` is start, end, start, end...
_SCHEMA = pa.schema({"id": pa.string(), **dict.fromkeys(_TOKEN_COLUMNS, pa.list_(pa.int32())), "extra": pa.string()})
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
) -> Path:
    sources = {
        split: [resolve(name, split, cache_dir, whole_hub_split=whole_hub_splits) for name in names]
        for split, names in settings.by_split.items()
    }
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    vocabulary = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))
    )
    identity = {
        "format": FORMAT_VERSION,
        **asdict(settings),
        "files": [source.files for source in itertools.chain(*sources.values())],
        "tokenizer": [hashlib.sha256(vocabulary.encode()).hexdigest(), repr(tokenizer.special_tokens_map)],
        "template": template.source,
    }
    if template.version > 1:  # so that the first release's runs still find the data that it prepared
        identity["template_version"] = template.version

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        for source in itertools.chain(*sources.values()):
            for file in source.files:
                watch(Path(file))
        encoder = _ENCODERS.get(settings.encoding.purpose, AnswerEncoder)(tokenizer, template, settings.encoding)
        return _Preparation(settings, encoder, pool, folder).write(sources)

    return prepare_once("llm", identity, write, cache_dir, workers)


@dataclass
class _Part:
    name: str
    split: str
    read: Callable[[], Iterator[Row]]
    draw: Draw


class _Preparation:
    def __init__(self, settings: DataSettings, encoder: Encoder, workers: Workers, folder: Path) -> None:
        self._settings, self._encoder, self._workers, self._folder = settings, encoder, workers, folder
        self._reader = Reader(
            settings.renames, settings.text_rows, settings.seed, settings.encoding.purpose, settings.needs_one_of
        )
        self._reports = {split: SplitReport() for split in SPLITS}
        self._cut: dict[str, list[dict[str, str]]] = {split: [] for split in SPLITS}
        self._trained_tokens = dict.fromkeys(SPLITS, 0)
        self._good_answers = dict.fromkeys(SPLITS, 0)
        self._empty_thoughts = dict.fromkeys(SPLITS, 0)
        self._has_conversations = False

    def write(self, sources: dict[str, list[Source]]) -> Report:
        settings = self._settings
        if not settings.skip_bad_rows:
            self._skim_large_files(sources)
        parts = [
            self._check(source.name, split, partial(self._reader.read, source), source.count)
            for split in SPLITS
            for source in sources[split]
        ]
        if unseen := sorted(set(settings.renames) - self._reader.columns_seen):
            columns = ", ".join(sorted(self._reader.columns_seen))
            raise DataError(f"--columns: the data has no column {unseen[0]}, only: {columns}")
        if settings.model_name:
            parts.append(self._self_cognition([part.draw for part in parts if part.split == "train"]))
        given = dict.fromkeys(part.split for part in parts)
        check_reports(self._reports, given, settings.skip_bad_rows)
        draw_rows([part.draw for part in parts], 0 if "eval" in given else settings.eval_ratio, settings.seed)

        writers = {split: SplitWriter(self._folder, split, _SCHEMA) for split in SPLITS}
        for report in self._reports.values():
            report.rows_kept = 0
        for part in parts:
            self._encode(part, writers)
        lengths = {split: writer.close() for split, writer in writers.items()}
        check_reports(self._reports, given, settings.skip_bad_rows)
        return self._report(parts, lengths, held_out="eval" not in given)

    def _skim_large_files(self, sources: dict[str, list[Source]]) -> None:
        """A line that is not JSON, such as the end of a cut download, should not wait for the full check."""
        for split in SPLITS:
            for path in (Path(file) for source in sources[split] for file in source.files):
                if path.suffix.lower() in (".jsonl", ".ndjson") and path.stat().st_size > SKIMMED_BYTES:
                    for row in tables.broken_json_lines(path):
                        self._reports[split].leave_out(row, stop_on_malformed=True)
        raise_on_malformed(self._reports)

    def _check(self, name: str, split: str, read: Callable[[], Iterator[Row]], count: int | None) -> _Part:
        settings, report, progress = self._settings, self._reports[split], ProgressLog("Checked %d rows")
        keys, is_usable = array("Q"), array("b")
        for row in read():
            if isinstance(row, LeftOut):
                report.leave_out(row, stop_on_malformed=not settings.skip_bad_rows)
            else:
                report.rows_kept += 1
                self._has_conversations |= bool(row[1].messages)
            keys.append(0 if isinstance(row, LeftOut) else content_key(settings.seed, row[1].content))
            is_usable.append(not isinstance(row, LeftOut))
            progress.advance()
        if not keys:
            raise DataError(f"{name} has no rows")
        return _Part(name, split, read, Draw(np.array(keys, dtype=np.uint64), np.array(is_usable, dtype=bool), count))

    def _self_cognition(self, others: list[Draw]) -> _Part:
        settings = self._settings
        read = partial(self_cognition.examples, settings.model_name, settings.model_author)
        part = self._check(self_cognition.NAME, "train", read, None)
        other_rows = sum(draw.count or int(draw.is_usable.sum()) for draw in others)
        part.draw.count = settings.self_cognition_rows or max(len(part.draw.keys), min(other_rows // 10, 500))
        part.draw.may_hold_out = not others
        return part

    def _rows_again(self, part: _Part) -> Iterator[tuple[str, Example]]:
        for copies, row in itertools.zip_longest(part.draw.copies, part.read()):
            if copies is None or row is None or (copies and isinstance(row, LeftOut)):
                raise DataError(f"{part.name} changed while it was being prepared. Run again")
            if copies and not isinstance(row, LeftOut):
                yield row

    def _encode(self, part: _Part, writers: dict[str, SplitWriter]) -> None:
        batches = in_batches(self._rows_again(part), lambda row: row[1].characters)
        encoded = itertools.chain.from_iterable(self._workers.map(self._encoder, batches))
        progress = ProgressLog("Encoded %d rows")
        for index, result in zip(np.flatnonzero(part.draw.copies), encoded, strict=True):
            split = "eval" if part.draw.is_held_out[index] else part.split
            if isinstance(result, Encoded) and not result.rows:
                result = LeftOut(result.place, "it has no trained token", malformed=False)
            if isinstance(result, LeftOut):
                self._reports[split].leave_out(result, not self._settings.skip_bad_rows)
            else:
                self._add(result, split, writers[split], int(part.draw.copies[index]))
            progress.advance()

    def _add(self, result: Encoded, split: str, writer: SplitWriter, copies: int) -> None:
        self._reports[split].rows_kept += 1
        if result.trains_empty_thought:
            self._empty_thoughts[split] += 1
        if result.cut:
            self._cut[split].append({"place": result.place, "reason": result.cut})
        for _, row in itertools.product(range(copies), result.rows):
            sides = [row, *([row.rival] if row.rival else [])]
            arrays = [part for side in sides for part in (side.tokens, np.array(side.trained, dtype=np.int32).ravel())]
            extra = json.dumps(row.extra, default=str) if row.extra else ""
            record: dict[str, Any] = {"id": result.place.encode(errors="replace").decode(), "extra": extra}
            record.update(zip(_TOKEN_COLUMNS, arrays, strict=False))
            content = b"".join(part.tobytes() for part in arrays) + extra.encode()
            writer.add(record, sum(len(side.tokens) for side in sides), content)
            self._trained_tokens[split] += sum(end - start for side in sides for start, end in side.trained)
            self._good_answers[split] += bool(row.extra.get("label"))

    def _report(self, parts: list[_Part], lengths: dict[str, np.ndarray], held_out: bool) -> Report:
        report: Report = {}
        for split, rows in self._reports.items():
            if rows.rows_kept or rows.left_out:
                rows.lengths = length_statistics(lengths[split])
                counts = {"examples": len(lengths[split]), "trained_tokens": self._trained_tokens[split]}
                report[split] = {**rows.as_dict(), **counts, "cut": self._cut[split]}
                if self._empty_thoughts[split]:
                    report[split]["rows_with_empty_thought"] = self._empty_thoughts[split]
                if self._settings.encoding.purpose == "labelled":
                    report[split]["good_answers"] = self._good_answers[split]
        if "eval" in report:
            report["eval"].update(held_out_from_train_data=held_out, rows_also_in_train=_count_overlap(parts))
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
        return {**report, "other_columns": unused, "has_conversations": self._has_conversations}


def _count_overlap(parts: list[_Part]) -> int:
    keys = {split: [np.empty(0, dtype=np.uint64)] for split in SPLITS}
    for part in parts:
        keys[part.split].append(part.draw.keys[part.draw.copies > 0])
    return int(np.isin(np.concatenate(keys["eval"]), np.concatenate(keys["train"])).sum())
