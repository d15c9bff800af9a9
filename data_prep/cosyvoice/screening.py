"""The checks and filters of one utterance, which come before any speech token is made."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Tokenizer

from data_prep.data_warnings import collecting_warnings
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.column_names import REJECTED
from data_prep.speech.doubts import has_too_much_text
from data_prep.speech.utterance import Utterance
from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.flow.config import SPEAKER_WIDTH
from modeling.cosyvoice.text_tokenizer import encode_text

_MAX_CHARACTERS_PER_TOKEN = 200
_MOST_TOKENS_OFF = 2


@dataclass(frozen=True)
class Filters:
    """Named like the options that set them."""

    min_seconds: float = 0.0
    max_seconds: float = 60.0
    max_text_tokens: int = 1000
    min_text_tokens_per_second: float = 0.0
    max_text_tokens_per_second: float | None = None
    min_sample_rate: int = 0


@dataclass
class Screened:
    seconds: float
    content: tuple[str, object]
    """The text and the speech. Each is the same for copies of it."""


@dataclass
class Screen:
    text_tokenizer: Tokenizer
    filters: Filters
    takes_audio: Callable[[Utterance], bool]
    """Whether speech tokens are to be made from the audio, not taken from the row."""
    speech_token_size: int
    tokenizer_max_seconds: float = float("inf")
    learns_from_audio: bool = False
    """True for the flow, which needs every row's audio, and no text."""
    needs_rejected: bool = False

    def __call__(self, row: Utterance | LeftOut) -> Screened | LeftOut:
        if isinstance(row, LeftOut):
            return row
        if not row.text and not self.learns_from_audio:
            return LeftOut(row.place, "the text is empty", id=row.id)
        try:
            return self._screen(row)
        except BadRow as error:
            audio_place = row.audio_place if self.takes_audio(row) else None
            return LeftOut(audio_place or row.place, str(error), id=row.id)

    def _screen(self, row: Utterance) -> Screened | LeftOut:
        seconds, sample_rate, speech = self._measure(row)
        self._check_optional_parts(row)
        if self.takes_audio(row) and seconds > self.tokenizer_max_seconds:
            reason: str | None = (
                f"{seconds:.4g} s is over the speech tokenizer's limit of {self.tokenizer_max_seconds:g} s"
            )
        elif len(row.text) > _MAX_CHARACTERS_PER_TOKEN * self.filters.max_text_tokens:  # It is not worth tokenizing.
            reason = f"{len(row.text)} characters is over --max_text_tokens"
        else:
            reason = self._filter(len(encode_text(self.text_tokenizer, row.text)), seconds, sample_rate)
        if reason:
            return LeftOut(row.place, reason, malformed=False, id=row.id)
        if row.audio and sample_rate:
            # Decoding is quick beside tokenizing. Done now, it puts silent and damaged audio on the list of faults.
            with collecting_warnings():  # They come again when the audio is tokenized.
                row.audio.read(sample_rate)
            if not self.learns_from_audio and has_too_much_text(row.text, seconds):
                reason = "the audio is far too short for the text. Is it cut off, or another row's?"
                return LeftOut(row.place, reason, malformed=False, id=row.id)
        return Screened(seconds, (row.text, speech))

    def _measure(self, row: Utterance) -> tuple[float, int | None, object]:
        """The speech's length in seconds, its sample rate if it is audio, and a value that its copies share."""
        if self.takes_audio(row):
            if row.audio is None:
                raise BadRow("there is no audio to make speech tokens from")
            return row.audio.probe()
        tokens = row.speech_tokens
        if tokens is None:
            raise BadRow("there are no speech tokens, which --speech_token_source data asks for")
        self._check_range(tokens)
        if not (self.learns_from_audio and tokens):
            return len(tokens) / CODES_PER_SECOND, None, tokens
        if row.audio is None:
            raise BadRow("the flow learns from audio, and this row has only speech tokens")
        header = row.audio.probe()
        if abs(header.seconds * CODES_PER_SECOND - len(tokens)) > _MOST_TOKENS_OFF:
            raise BadRow(f"the audio lasts {header.seconds:.2f} s, but its tokens {len(tokens) / CODES_PER_SECOND:g} s")
        return header

    def _check_range(self, tokens: list[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.speech_token_size:
            outlier = min(tokens) if min(tokens) < 0 else max(tokens)
            raise BadRow(f"the speech token {outlier} is outside 0 to {self.speech_token_size - 1}")

    def _check_optional_parts(self, row: Utterance) -> None:
        for vector in (row.utt_embedding, row.spk_embedding):
            if vector and len(vector) != SPEAKER_WIDTH:
                raise BadRow(f"a speaker vector has {len(vector)} values, and must have {SPEAKER_WIDTH}")
        if not self.needs_rejected:
            return
        if not row.rejected_tokens:
            raise BadRow(f"DPO needs `{REJECTED}`, a worse reading of the text. make_rejected_tokens.py makes them")
        self._check_range(row.rejected_tokens)

    def _filter(self, text_length: int, seconds: float, sample_rate: int | None) -> str | None:
        """Why a filter takes the row out, or None."""
        if seconds == 0:
            return "no speech tokens (upstream stores none for clips over 30 s)"
        measures = {
            "seconds": seconds,
            "text_tokens": text_length,
            "text_tokens_per_second": text_length / seconds,
            "sample_rate": sample_rate,
        }
        for option, limit in vars(self.filters).items():
            bound, _, measure = option.partition("_")
            value = measures[measure]
            if value is None or limit is None:
                continue
            if bound == "min" and value < limit:
                return f"{value:.5g} is under --{option} {limit:g}"
            if bound == "max" and value > limit:
                return f"{value:.5g} is over --{option} {limit:g}"
        return None
