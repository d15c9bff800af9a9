"""Users' corpora in; text and speech tokens out, in streaming passes: screen, fit the codec if need be, encode."""

import hashlib
import itertools
import logging
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from data_prep import cache
from data_prep.cache import Watch
from data_prep.cosyvoice.screening import Filters, Screen
from data_prep.cosyvoice.token_source import Choice, TokenSource
from data_prep.holdout import content_key, hold_out
from data_prep.parallel import Workers
from data_prep.prepared import SPLITS, SplitWriter
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import (
    BadRow,
    LeftOut,
    ProgressLog,
    SplitReport,
    check_reports,
    length_statistics,
)
from data_prep.speech.corpus import read_corpus
from data_prep.speech.utterance import Utterance
from modeling.cosyvoice.codec import MelCodec, stacked_frames
from modeling.cosyvoice.config import BUILT_IN_CODEC, CODES_PER_SECOND
from modeling.cosyvoice.folder import ModelFolder
from modeling.cosyvoice.official_tokenizer import OfficialSpeechTokenizer
from modeling.cosyvoice.text_tokenizer import byte_tokenizer, encode_text
from trainyard.errors import DataError

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
SAMPLE = Path(__file__).parents[1] / "samples" / "speech" / "metadata.csv"
_SCHEMA = pa.schema({"id": pa.string(), "text_tokens": pa.list_(pa.int32()), "speech_tokens": pa.list_(pa.int32())})
_DROPPED = -1
_CODEC_VECTORS = 2**15  # the most that the codec is fitted on: 22 minutes of audio
_CHUNK = 16


@dataclass
class DataSettings(Sources):
    filters: Filters = Filters()
    speech_token_source: Choice = "auto"
    codec_size: int = 1024
    speech_token_size: int = 6561
    """For a new model whose data brings tokens."""


def prepare(settings: DataSettings, model: ModelFolder | None, cache_dir: str | None, workers: int | None) -> Path:
    """For a new model on audio, the folder also holds the codec that was fitted."""
    identity = {"format": FORMAT_VERSION, **asdict(settings)}
    if model:
        text_tokenizer = hashlib.sha256(model.text_tokenizer.to_str().encode()).hexdigest()
        codes = [model.config.speech_tokenizer, model.config.speech_token_size, model.onnx_file is not None]
        identity["model"] = [text_tokenizer, *codes]

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        return _Preparation(settings, model, pool, cache.cache_root(cache_dir)).write(folder, watch)

    return prepare_once("cosyvoice", identity, write, cache_dir, workers)


@dataclass
class _Scan:
    """A few bytes for each row of one option's files, so that the later passes know what to do with it."""

    sources: list[str]
    destination: np.ndarray  # an index into SPLITS, or _DROPPED
    keys: np.ndarray
    seconds: np.ndarray


class _Preparation:
    def __init__(self, settings: DataSettings, model: ModelFolder | None, workers: Workers, cache_root: Path) -> None:
        self._settings = settings
        self._model = model
        self._workers = workers
        self._source = TokenSource(model, settings.speech_token_source, cache_root)
        self._always_audio = settings.speech_token_source == "audio"
        self._text_tokenizer = model.text_tokenizer if model else byte_tokenizer()
        self._reports = {split: SplitReport() for split in SPLITS}

    def write(self, folder: Path, watch: Watch) -> Report:
        settings = self._settings
        scans = {split: self._screen(split, sources, watch) for split, sources in settings.by_split.items() if sources}
        check_reports(self._reports, scans, settings.skip_bad_rows)
        if "eval" not in scans:
            train = scans["train"]
            kept = np.flatnonzero(train.destination != _DROPPED)
            train.destination[kept[hold_out(train.keys[kept], settings.eval_ratio)]] = SPLITS.index("eval")

        if self._source.kind == BUILT_IN_CODEC and self._source.codec is None:
            codec = self._fit_codec(scans["train"])
            codec.save(folder)
            self._source.codec, self._source.identity = codec, codec.identity
        tokens_from = self._encode(scans.values(), folder)
        check_reports(self._reports, scans, settings.skip_bad_rows)
        splits = {name: split.as_dict() for name, split in self._reports.items() if split.rows_kept or split.left_out}
        if "eval" in splits:
            splits["eval"]["held_out_from_train_data"] = "eval" not in scans
        return {**splits, "speech_tokenizer": self._source.identity, "rows_by_token_source": tokens_from}

    def _screen(self, split: str, sources: list[str], watch: Watch) -> _Scan:
        settings, source, report = self._settings, self._source, self._reports[split]
        codes = self._model.config.speech_token_size if self._model else settings.speech_token_size
        limit = OfficialSpeechTokenizer.max_seconds if source.onnx_file else float("inf")
        screen = Screen(self._text_tokenizer, settings.filters, source.takes_audio, codes, limit)

        def checked_rows() -> Iterator[Utterance | LeftOut]:
            for path in sources:
                for row in source.checked(read_corpus([path], watch, self._always_audio)):
                    audio = row.audio if isinstance(row, Utterance) and source.takes_audio(row) else None
                    if audio and isinstance(audio.source, Path):
                        watch(audio.source)
                    yield row

        destination, keys, seconds = array("b"), array("Q"), array("f")
        progress = ProgressLog("Checked %d rows")
        for row in self._workers.map(screen, checked_rows(), _CHUNK):
            if isinstance(row, LeftOut):
                report.leave_out(row, stop_on_malformed=not settings.skip_bad_rows)
            else:
                report.rows_kept += 1
            destination.append(_DROPPED if isinstance(row, LeftOut) else SPLITS.index(split))
            keys.append(0 if isinstance(row, LeftOut) else content_key(settings.seed, row.content))
            seconds.append(0 if isinstance(row, LeftOut) else row.seconds)
            progress.advance()
        return _Scan(sources, np.array(destination), np.array(keys), np.array(seconds))

    def _rows_again(self, scan: _Scan, wanted: np.ndarray) -> Iterator[tuple[int, Utterance]]:
        rows = read_corpus(scan.sources, cache.ignore, self._always_audio)
        for index, row in itertools.zip_longest(range(len(wanted)), rows):
            if index is None or row is None or (wanted[index] and isinstance(row, LeftOut)):
                raise DataError(f"{', '.join(scan.sources)} changed while it was being prepared. Run again")
            if wanted[index] and isinstance(row, Utterance):
                yield index, row

    def _fit_codec(self, scan: _Scan) -> MelCodec:
        """On a seeded sample of the training clips, whose size does not grow with the data."""
        settings = self._settings
        training = np.flatnonzero(scan.destination == SPLITS.index("train"))
        shuffled = training[np.argsort(scan.keys[training], kind="stable")]
        vectors_before = (np.cumsum(scan.seconds[shuffled], dtype=float) - scan.seconds[shuffled]) * CODES_PER_SECOND
        wanted = np.zeros(len(scan.keys), dtype=bool)
        wanted[shuffled[vectors_before < _CODEC_VECTORS]] = True

        def features(item: tuple[int, Utterance]) -> torch.Tensor | None:
            try:
                return stacked_frames(item[1].audio.read(MelCodec.sample_rate)) if item[1].audio else None
            except BadRow:
                return None  # the encoding pass reports it

        decoded = self._workers.map(features, self._rows_again(scan, wanted), _CHUNK)
        clips = [clip for clip in decoded if clip is not None]
        if not clips:
            raise DataError(f"none of the audio in {', '.join(scan.sources)} can be decoded")
        logger.info("Fitting the built-in codec on %d clips", len(clips))
        return MelCodec.fit(torch.cat(clips), settings.codec_size, settings.seed, self._workers.map)

    def _encode(self, scans: Iterable[_Scan], folder: Path) -> dict[str, int]:
        """Writes both splits, and returns how many rows got their speech tokens from where."""
        writers = [SplitWriter(folder, split, _SCHEMA) for split in SPLITS]
        tokens_from = {"data": 0, "audio": 0}
        progress = ProgressLog("Encoded %d rows")

        for scan in scans:
            rows = self._rows_again(scan, scan.destination != _DROPPED)
            for index, row, tokens in self._workers.map(self._tokenize, rows, _CHUNK):
                split = scan.destination[index]
                if isinstance(tokens, LeftOut):
                    self._reports[SPLITS[split]].leave_out(tokens, not self._settings.skip_bad_rows)
                    continue
                text, speech = tokens
                record = {"id": row.id.encode(errors="replace").decode(), "text_tokens": text, "speech_tokens": speech}
                writers[split].add(record, len(text) + len(speech) + 2, content=tokens)
                tokens_from["audio" if self._source.takes_audio(row) else "data"] += 1
                progress.advance()
        for writer, report in zip(writers, self._reports.values(), strict=True):
            lengths = writer.close()
            report.rows_kept, report.lengths = len(lengths), length_statistics(lengths)
        return tokens_from

    def _tokenize(self, item: tuple[int, Utterance]) -> tuple[int, Utterance, tuple[list[int], list[int]] | LeftOut]:
        index, row = item
        speech = row.speech_tokens or []
        if self._source.takes_audio(row) and row.audio:
            try:
                speech = self._source.encode(row.audio)
            except BadRow as error:
                return index, row, LeftOut(row.audio_place or row.place, str(error), id=row.id)
        return index, row, (encode_text(self._text_tokenizer, row.text), speech)
