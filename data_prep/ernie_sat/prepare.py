"""Users' recordings in; log-mel frames, phones and their durations out, with the statistics of the training rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch

from data_prep.cache import Watch
from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.alignment import DOUBTFUL, Timed, fitted, in_frames, with_named_pauses
from data_prep.ernie_sat.corpus import Recording, Stored, parse_durations, read_recordings
from data_prep.ernie_sat.dumps import Dumped, DumpReader, find_dump
from data_prep.ernie_sat.masking import log_mel_of
from data_prep.ernie_sat.textgrid import read_textgrid
from data_prep.examples import Example, write_splits
from data_prep.parallel import Workers
from data_prep.prepared import PreparedSplit, open_splits
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import BadRow, LeftOut
from modeling.ernie_sat.config import MAX_PHONES, MAX_POSITIONS, PAUSES, SILENCE, Features
from modeling.ernie_sat.phones import UNKNOWN, spelled_as_in
from modeling.ernie_sat.statistics import Statistics
from trainyard.errors import UserError

FORMAT_VERSION = 1
SAMPLE = Path(__file__).parents[1] / "samples" / "speech" / "durations.txt"
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "log_mel": pa.large_binary(),
        "phones": pa.list_(pa.string()),
        "durations": pa.list_(pa.int32()),
    }
)
_LEAST_DEVIATION = 1e-2  # for a bin that is always at the floor


@dataclass
class DataSettings(Sources):
    features: Features = Features()
    alignments: list[str] = field(default_factory=list)
    lexicon: list[str] = field(default_factory=list)
    cut_sil: bool = True
    max_seconds: float = 30.0
    known_phones: list[str] = field(default_factory=list)
    """Those of the model that the run starts from."""


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    """The folder also holds the `Statistics`."""

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        for path in settings.lexicon:
            watch(Path(path))
        report = write_splits(folder, _SCHEMA, settings, partial(_Reader(settings, pool).read, watch=watch))
        train, evaluation = open_splits(folder)
        measured = train or evaluation
        assert measured
        statistics = _measure(measured)
        statistics.save(folder)
        if evaluation:
            known = {*settings.known_phones, *(statistics.durations if train else ())}
            report["eval"]["notes"] += _unknown_phones(evaluation, known)
        return report

    return prepare_once("ernie_sat", {"format": FORMAT_VERSION, **asdict(settings)}, write, cache_dir, workers)


class _Reader:
    def __init__(self, settings: DataSettings, workers: Workers) -> None:
        self._settings, self._features, self._workers = settings, settings.features, workers
        self._known_phones = set(settings.known_phones)
        self._aligner: Aligner | None = None

    def read(self, source: Path, watch: Watch) -> Iterator[Example | LeftOut]:
        def rows() -> Iterator[Recording | Dumped | LeftOut]:
            if index := find_dump(source):
                yield from DumpReader(index, self._features.n_mels, watch)
                return
            for row in read_recordings(source, self._settings.alignments, watch):
                if isinstance(row, Recording) and isinstance(row.alignment, str):
                    self._aligner = self._aligner or Aligner(self._settings.lexicon)
                yield row

        return self._workers.map(self._example, rows(), chunk=4)

    def _example(self, row: Recording | Dumped | LeftOut) -> Example | LeftOut:
        if isinstance(row, LeftOut):
            return row
        try:
            if isinstance(row, Dumped):
                return self._checked(row, row.log_mel(self._features.n_mels), row.timed, [])
            if (seconds := row.audio.probe().seconds) > self._settings.max_seconds:
                return self._too_long(row, seconds)
            timed, notes = self._timed(row)
            log_mel = self._features.log_mel(row.audio.read(self._features.sample_rate))
            return self._checked(row, log_mel, with_named_pauses(timed), notes)
        except BadRow as error:
            return LeftOut(row.place, str(error), id=row.id)
        except UserError as error:
            return LeftOut.from_error(error, row.place, row.id)

    def _timed(self, row: Recording) -> tuple[list[Timed], list[str]]:
        if isinstance(stored := row.alignment, Stored):
            if stored.line:
                return parse_durations(stored.line[1]), []
            return in_frames(read_textgrid(stored.path).phones, self._features), []
        assert self._aligner
        found = self._aligner.align(row.audio, stored)
        phones = [each._replace(label=spelled_as_in(self._known_phones, each.label)) for each in found.phones]
        return in_frames(phones, self._features), [DOUBTFUL] if found.is_doubtful else []

    def _too_long(self, row: Recording | Dumped, seconds: float) -> LeftOut:
        return LeftOut(
            row.place, f"{seconds:.4g} s is over --max_seconds {self._settings.max_seconds:g}", False, row.id
        )

    def _checked(
        self, row: Recording | Dumped, log_mel: torch.Tensor, timed: list[Timed], notes: list[str]
    ) -> Example | LeftOut:
        timed = fitted(timed, len(log_mel), self._features)
        if self._settings.cut_sil and timed[0].phone == SILENCE:
            log_mel = log_mel[timed.pop(0).frames :]
        if self._settings.cut_sil and timed and timed[-1].phone == SILENCE:
            log_mel = log_mel[: len(log_mel) - timed.pop().frames]
        phones, durations = [each.phone for each in timed], [each.frames for each in timed]
        if len(log_mel) < 2 or set(phones) <= set(PAUSES):
            raise BadRow("the alignment has no speech")
        if len(phones) > MAX_PHONES:
            return LeftOut(row.place, f"{len(phones)} phones is over the model's limit of {MAX_PHONES}", False, row.id)
        if (seconds := (len(log_mel) - 1) / self._features.frames_per_second) > self._settings.max_seconds:
            return self._too_long(row, seconds)
        if len(log_mel) + len(phones) > MAX_POSITIONS:
            return LeftOut(row.place, f"its frames and phones are over the limit of {MAX_POSITIONS}", False, row.id)
        frames = log_mel.contiguous().numpy().astype("<f4").tobytes()
        record = {"id": row.id, "log_mel": frames, "phones": phones, "durations": durations}
        # The mel itself may round differently on another processor, and the run must still resume there.
        content = repr((timed, row.audio.probe().sketch) if isinstance(row, Recording) else (timed, frames))
        notes += ["`spn` stands for a word that the aligner did not know"] if "spn" in phones else []
        return Example(row.place, record, len(log_mel), content.encode(), notes)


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
        if unknown := sorted(set(row["phones"]) - known):
            note = f"the model has never seen {' '.join(unknown)}, and reads {UNKNOWN} there"
            yield {"place": row["id"], "id": row["id"], "note": note}
