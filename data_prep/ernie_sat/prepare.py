"""Users' recordings in; log-mel frames, phones and their durations out, with the statistics of the training rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from data_prep.cache import Watch
from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.corpus import CorpusReader, Recording
from data_prep.ernie_sat.dumps import Dumped, DumpReader, find_dumps
from data_prep.ernie_sat.examples import SCHEMA, ExampleMaker
from data_prep.ernie_sat.masking import log_mel_of
from data_prep.examples import Example, make_examples, write_entries
from data_prep.parallel import Workers
from data_prep.parts import Entry
from data_prep.prepared import PreparedSplit, open_splits
from data_prep.preparing import Report, prepare_once
from data_prep.rows import LeftOut
from data_prep.speech.reading import ADDED_SETTINGS, SpeechSources
from modeling.ernie_sat.config import Features
from modeling.ernie_sat.phones import UNKNOWN
from modeling.ernie_sat.statistics import Statistics

FORMAT_VERSION = 1
SAMPLE = Path(__file__).parents[1] / "samples" / "speech" / "durations.txt"
_LEAST_DEVIATION = 1e-2  # A bin that is always at the floor has no deviation of its own.
_RECORDINGS_PER_SHARD = 32


@dataclass
class DataSettings(SpeechSources):
    features: Features = Features()
    alignments: list[str] = field(default_factory=list)
    lexicon: list[str] = field(default_factory=list)
    cut_sil: bool = True
    max_seconds: float = 30.0
    known_phones: list[str] = field(default_factory=list)
    """The phones of the model that the run starts from."""


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    """The folder also holds the `Statistics`."""

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        reader = _Reader(settings, pool, watch)
        report = write_entries(folder, SCHEMA, settings, reader.read)
        reader.corpus.warn_of_unused_alignments()

        train, evaluation = open_splits(folder)
        measured = train or evaluation
        assert measured
        statistics = _measure(measured)
        statistics.save(folder)
        if evaluation:
            known_phones = set(settings.known_phones)
            if train:
                known_phones.update(statistics.durations)
            report["eval"]["notes"] += _unknown_phones(evaluation, known_phones)
        return report

    identity = {"format": FORMAT_VERSION, **asdict(settings)}
    return prepare_once("ernie_sat", identity, write, cache_dir, workers, added_settings=ADDED_SETTINGS)


class _Reader:
    def __init__(self, settings: DataSettings, workers: Workers, watch: Watch) -> None:
        self._settings = settings
        self._workers = workers
        self._watch = watch
        self._lexicon_files = [Path(path) for path in settings.lexicon]
        for path in self._lexicon_files:
            watch(path)
        self.corpus = CorpusReader(settings.alignments, watch)

    def read(self, entry: Entry) -> Iterator[Example | LeftOut]:
        settings = self._settings
        known_phones = frozenset(settings.known_phones)
        return make_examples(
            self._workers,
            SCHEMA,
            ExampleMaker(settings.features, settings.lexicon, known_phones, settings.cut_sil, settings.max_seconds),
            self._rows(entry),
            step="Reading recordings",
            depends_on=self._lexicon_files,
            items_per_shard=_RECORDINGS_PER_SHARD,
        )

    def _rows(self, entry: Entry) -> Iterator[Recording | Dumped | LeftOut]:
        dumps = find_dumps(entry.path, self._watch)
        if dumps:
            for index, split in entry.split_files(dumps, holds_many=lambda _index: True).items():
                yield from DumpReader(index, self._settings.features.n_mels, self._watch, split)
            return
        can_align = False
        for row in self.corpus.read(entry.path, self._settings.reading(entry, takes_instructions=False)):
            if isinstance(row, Recording) and isinstance(row.alignment, str) and not can_align:
                # In a worker, a missing aligner or a faulty lexicon would pass for the fault of each row.
                Aligner(self._settings.lexicon)
                can_align = True
            yield row


def _measure(split: PreparedSplit) -> Statistics:
    frames: Counter[str] = Counter()
    occurrences: Counter[str] = Counter()
    moments = torch.zeros((), dtype=torch.float64)
    for row in split.rows:
        log_mel = log_mel_of(row).double()
        moments = moments + torch.stack([log_mel.sum(0), log_mel.square().sum(0)])
        occurrences.update(row["phones"])
        for phone, duration in zip(row["phones"], row["durations"], strict=True):
            frames[phone] += duration
    mean, mean_square = moments / frames.total()
    deviation = (mean_square - mean**2).clamp_min(_LEAST_DEVIATION**2).sqrt()
    durations = {phone: frames[phone] / count for phone, count in sorted(occurrences.items())}
    return Statistics(torch.stack([mean, deviation]).float(), durations)


def _unknown_phones(split: PreparedSplit, known: set[str]) -> Iterator[dict[str, str]]:
    for row in split.rows.select_columns(["id", "phones"]):
        unknown = sorted(set(row["phones"]) - known)
        if unknown:
            note = f"the model has never seen {' '.join(unknown)}, and reads {UNKNOWN} there"
            yield {"place": row["id"], "id": row["id"], "note": note}
