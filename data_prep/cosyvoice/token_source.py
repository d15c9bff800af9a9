"""Where speech tokens come from, and the mismatches between data and model that must not pass."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_prep.rows import BadRow
from data_prep.speech.utterance import Utterance
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.config import BUILT_IN_CODEC, FROM_DATA
from modeling.cosyvoice.folder import ModelFolder
from modeling.cosyvoice.official import SPEECH_TOKENIZER
from modeling.cosyvoice.official_tokenizer import OfficialSpeechTokenizer
from trainyard.errors import DataError

Choice = Literal["auto", "data", "audio"]
_SPOT_CHECKS = 8
_LEAST_AGREEMENT = 0.2  # another resampler changes some tokens; another tokenizer leaves 1 in 6561


@dataclass
class TokenSource:
    """`model` is None for a new model, whose kind of tokens the first row decides."""

    model: ModelFolder | None
    choice: Choice
    kind: str | None = None
    _tokenizer: MelCodec | OfficialSpeechTokenizer | None = None

    def __post_init__(self) -> None:
        self.kind = self.model.config.speech_tokenizer_kind if self.model else None
        self._spot_checks: list[Utterance] = []

    @property
    def has_official_tokenizer(self) -> bool:
        return bool(
            self.model and self.model.official_folder and (self.model.official_folder / SPEECH_TOKENIZER).is_file()
        )

    def tokenizer(self) -> MelCodec | OfficialSpeechTokenizer:
        if self._tokenizer is None and self.model:
            self._tokenizer = self.model.speech_tokenizer()
        assert self._tokenizer is not None
        return self._tokenizer

    def use_codec(self, codec: MelCodec) -> None:
        self._tokenizer = codec

    def takes_audio(self, row: Utterance) -> bool:
        return self.choice == "audio" or (self.choice == "auto" and row.speech_tokens is None)

    def check(self, row: Utterance) -> None:
        """Stops at a row whose tokens would not mean what the model's do."""
        from_audio = self.takes_audio(row)
        if self.kind is None:
            self.kind = BUILT_IN_CODEC if from_audio else FROM_DATA
        if not from_audio and self.kind == BUILT_IN_CODEC:
            raise DataError(
                f"{row.place}: mismatch of speech tokens. This row brings its own, but the model's come from a "
                "built-in codec. To make them from the audio instead, use --speech_token_source audio"
            )
        if from_audio and self.kind == FROM_DATA and (self.model or self.choice == "audio"):
            raise DataError(
                f"{row.place}: mismatch of speech tokens. The model learned tokens that came with its data, and has "
                "no tokenizer for audio. Give `speech_tokens` from the same tokenizer"
            )
        if from_audio and self.kind == FROM_DATA:
            raise DataError(
                f"{row.place}: mismatch of speech tokens. This row has only audio, but earlier rows bring tokens. Use "
                "--speech_token_source data (which makes this row a bad one) or --speech_token_source audio"
            )
        if from_audio and self.kind != BUILT_IN_CODEC and not self.has_official_tokenizer:
            raise DataError(
                f"{row.place}: this row has no speech tokens, and --model has no {SPEECH_TOKENIZER} to make them"
            )

    def offer_spot_check(self, row: Utterance) -> None:
        if self.choice == "auto" and row.speech_tokens and row.audio and len(self._spot_checks) < _SPOT_CHECKS:
            self._spot_checks.append(row)

    def verify_spot_checks(self) -> None:
        """CosyVoice3's tokens have the same range and rate as CosyVoice2's: only the audio can tell them apart."""
        rows, self._spot_checks = self._spot_checks, []
        same: list[bool] = []
        for row in rows if self.has_official_tokenizer else ():
            assert row.audio is not None and row.speech_tokens is not None
            try:
                if row.audio.probe()[0] <= OfficialSpeechTokenizer.max_seconds:
                    ours = self.tokenizer().encode(row.audio.read(OfficialSpeechTokenizer.sample_rate))
                    same += [mine == theirs for mine, theirs in zip(ours, row.speech_tokens, strict=False)]
            except BadRow:
                continue  # the row does not need its audio
        if same and np.mean(same) < _LEAST_AGREEMENT:
            raise DataError(
                f"{rows[0].place}: mismatch of speech tokens. Only {np.mean(same):.0%} of the tokens in the first rows "
                f"are what the model's {SPEECH_TOKENIZER} makes of their audio (are they CosyVoice3's?). Make them "
                "anew with --speech_token_source audio, or insist with --speech_token_source data"
            )
