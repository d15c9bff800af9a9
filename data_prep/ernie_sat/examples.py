"""Turns one recording, or one row of a dump, into an example: log-mel frames, phones and their durations."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import torch

from data_prep.ernie_sat.aligner import Aligner
from data_prep.ernie_sat.alignment import DOUBTFUL, Timed, fitted, in_frames, with_named_pauses
from data_prep.ernie_sat.corpus import Recording, parse_durations
from data_prep.ernie_sat.dumps import Dumped
from data_prep.ernie_sat.pairing import Stored
from data_prep.ernie_sat.textgrid import read_textgrid
from data_prep.examples import Example
from data_prep.rows import BadRow, LeftOut
from modeling.ernie_sat.config import MAX_PHONES, MAX_POSITIONS, PAUSES, SILENCE, Features
from modeling.ernie_sat.phones import spelled_as_in
from trainyard import data_rules
from trainyard.errors import UserError

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "log_mel": pa.large_binary(),
        "phones": pa.list_(pa.string()),
        "durations": pa.list_(pa.int32()),
        "text": pa.string(),  # It is only shown, and is empty where the alignment has no words.
    }
)
_UNKNOWN_WORD = "spn"
_NOT_WORDS = ("", "<eps>", *PAUSES)
_LONGEST_PHONE_SECONDS = 5


@dataclass
class _Aligned:
    timed: list[Timed]
    text: str = ""
    is_doubtful: bool = False


@dataclass
class ExampleMaker:
    features: Features
    lexicon: Sequence[str]
    known_phones: frozenset[str]
    cut_sil: bool
    max_seconds: float
    _aligner: Aligner | None = field(default=None, init=False)

    def __call__(self, row: Recording | Dumped | LeftOut) -> Example | LeftOut:
        if isinstance(row, LeftOut):
            return row
        try:
            if isinstance(row, Dumped):
                return self._checked(row, row.log_mel(self.features.n_mels), _Aligned(row.timed))
            return self._from_recording(row)
        except BadRow as error:
            return LeftOut(row.place, str(error), id=row.id)
        except UserError as error:
            return LeftOut.from_error(error, row.place, row.id)

    def _from_recording(self, row: Recording) -> Example | LeftOut:
        seconds = row.audio.probe().seconds
        if seconds > self.max_seconds:
            return self._too_long(row, seconds)
        log_mel = self.features.log_mel(row.audio.read(self.features.sample_rate))  # [frames, bins]
        if isinstance(row.alignment, Stored):
            aligned = self._read_alignment(row.alignment, len(log_mel))
        else:
            aligned = self._align(row, row.alignment)
        aligned.timed = with_named_pauses(aligned.timed)
        return self._checked(row, log_mel, aligned)

    def _read_alignment(self, stored: Stored, frames: int) -> _Aligned:
        if stored.line:
            return _Aligned(parse_durations(stored.line[1]))
        alignment = read_textgrid(stored.path)
        words = [word.label for word in alignment.words if word.label not in _NOT_WORDS]
        return _Aligned(alignment.timed_phones(frames, self.features), " ".join(words))

    def _align(self, row: Recording, transcript: str) -> _Aligned:
        if self._aligner is None:
            self._aligner = Aligner(self.lexicon)
        found = self._aligner.align(row.audio, transcript)
        phones = [each._replace(label=spelled_as_in(self.known_phones, each.label)) for each in found.phones]
        return _Aligned(in_frames(phones, self.features), transcript, found.is_doubtful)

    def _too_long(self, row: Recording | Dumped, seconds: float) -> LeftOut:
        return _filtered(row, f"{seconds:.4g} s is over --max_seconds {self.max_seconds:g}")

    def _checked(self, row: Recording | Dumped, log_mel: torch.Tensor, aligned: _Aligned) -> Example | LeftOut:
        timed = fitted(aligned.timed, len(log_mel), self.features)
        if self.cut_sil:
            log_mel, timed = _without_outer_silence(log_mel, timed)
        phones = [each.phone for each in timed]
        seconds = (len(log_mel) - 1) / self.features.frames_per_second
        if len(log_mel) < 2 or set(phones) <= set(PAUSES):
            raise BadRow("the alignment has no speech")
        if (log_mel == log_mel[0, 0]).all():
            raise BadRow("the audio is silent wherever the alignment has speech")
        if len(phones) > MAX_PHONES:
            return _filtered(row, f"{len(phones)} phones is over the model's limit of {MAX_PHONES}")
        if seconds > self.max_seconds:
            return self._too_long(row, seconds)
        if len(log_mel) + len(phones) > MAX_POSITIONS:
            return _filtered(row, f"its frames and phones are over the limit of {MAX_POSITIONS}")

        doubt = self._doubt(aligned, timed)
        if doubt and not data_rules.is_earlier_run():
            return _filtered(row, doubt)
        notes = []
        if _UNKNOWN_WORD in phones:
            notes.append(f"`{_UNKNOWN_WORD}` stands for a word that the aligner did not know")

        frames = log_mel.contiguous().numpy().astype("<f4").tobytes()
        durations = [each.frames for each in timed]
        record = {"id": row.id, "log_mel": frames, "phones": phones, "durations": durations, "text": aligned.text}
        # A recording's mel may round differently on another processor, and the run must still resume there.
        speech = row.audio.probe().sketch if isinstance(row, Recording) else frames
        origin = hashlib.sha256(repr(speech).encode()).hexdigest()
        return Example(row.place, record, len(log_mel), repr((timed, speech)).encode(), notes, origin=origin)

    def _doubt(self, aligned: _Aligned, timed: list[Timed]) -> str | None:
        if aligned.is_doubtful:
            return f"{DOUBTFUL}. If it is, give a TextGrid for this recording"
        longest_phone = max(each.frames for each in timed if each.phone not in PAUSES)
        if longest_phone > _LONGEST_PHONE_SECONDS * self.features.frames_per_second:
            return f"one phone lasts over {_LONGEST_PHONE_SECONDS} s. Is the alignment this recording's?"
        return None


def _filtered(row: Recording | Dumped, reason: str) -> LeftOut:
    return LeftOut(row.place, reason, malformed=False, id=row.id)


def _without_outer_silence(log_mel: torch.Tensor, timed: list[Timed]) -> tuple[torch.Tensor, list[Timed]]:
    if timed[0].phone == SILENCE:
        log_mel = log_mel[timed[0].frames :]
        timed = timed[1:]
    if timed and timed[-1].phone == SILENCE:
        log_mel = log_mel[: len(log_mel) - timed[-1].frames]
        timed = timed[:-1]
    return log_mel, timed
