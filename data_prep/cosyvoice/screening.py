"""The checks and filters of one utterance, which come before any speech token is made."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Tokenizer

from data_prep.data_warnings import collecting_warnings
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.doubts import warn_of_too_much_text
from data_prep.speech.utterance import Utterance
from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.text_tokenizer import encode_text

_MAX_CHARACTERS_PER_TOKEN = 200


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
    """The same for copies of a row."""


@dataclass
class Screen:
    text_tokenizer: Tokenizer
    filters: Filters
    takes_audio: Callable[[Utterance], bool]
    """Whether speech tokens are to be made from the audio, not taken from the row."""
    speech_token_size: int
    tokenizer_max_seconds: float = float("inf")

    def __call__(self, row: Utterance | LeftOut) -> Screened | LeftOut:
        if isinstance(row, LeftOut):
            return row
        if not row.text:
            return LeftOut(row.place, "the text is empty", id=row.id)
        try:
            return self._screen(row)
        except BadRow as error:
            audio_place = row.audio_place if self.takes_audio(row) else None
            return LeftOut(audio_place or row.place, str(error), id=row.id)

    def _screen(self, row: Utterance) -> Screened | LeftOut:
        seconds, sample_rate, speech = self._measure(row)
        if len(row.text) > _MAX_CHARACTERS_PER_TOKEN * self.filters.max_text_tokens:  # It is not worth tokenizing.
            reason: str | None = f"{len(row.text)} characters is over --max_text_tokens"
        else:
            reason = self._filter(len(encode_text(self.text_tokenizer, row.text)), seconds, sample_rate)
        if reason:
            return LeftOut(row.place, reason, malformed=False, id=row.id)
        if row.audio and sample_rate:
            # Decoding is quick beside tokenizing. Done now, it puts silent and damaged audio on the list of faults.
            with collecting_warnings():  # They come again when the audio is tokenized.
                row.audio.read(sample_rate)
            warn_of_too_much_text(row.place, row.text, seconds)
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
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.speech_token_size:
            outlier = min(tokens) if min(tokens) < 0 else max(tokens)
            raise BadRow(f"the speech token {outlier} is outside 0 to {self.speech_token_size - 1}")
        return len(tokens) / CODES_PER_SECOND, None, tokens

    def _filter(self, text_length: int, seconds: float, sample_rate: int | None) -> str | None:
        """Why a filter takes the row out, or None."""
        if seconds == 0:
            return "no speech tokens (upstream stores none for clips over 30 s)"
        if sample_rate and seconds > self.tokenizer_max_seconds:
            return f"{seconds:.4g} s is over the speech tokenizer's limit of {self.tokenizer_max_seconds:g} s"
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
