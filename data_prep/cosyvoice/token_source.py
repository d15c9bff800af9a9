"""Where speech tokens come from, and the mismatches between data and model that must not pass."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from data_prep.cache import writing_to_cache
from data_prep.cosyvoice.token_memo import TokenMemo
from data_prep.parallel import PerRank
from data_prep.rows import BadRow, LeftOut
from data_prep.speech.audio import Clip
from data_prep.speech.table import ROWS_ALWAYS_WITH_AUDIO
from data_prep.speech.utterance import Utterance, Utterances
from modeling.cosyvoice.config import BUILT_IN_CODEC, COSYVOICE3_TOKENIZER, FROM_DATA
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.official_tokenizer import OfficialSpeechTokenizer
from modeling.onnx_graph import has_onnxruntime
from trainyard import data_rules
from trainyard.errors import DataError

Choice = Literal["auto", "data", "audio"]
_LEAST_AGREEMENT = 0.2  # another resampler changes some tokens; another tokenizer leaves 1 in 6561


def takes_audio(choice: Choice, row: Utterance) -> bool:
    """Whether the row's speech tokens are to be made from its audio."""
    return choice == "audio" or (choice == "auto" and row.speech_tokens is None)


def _open_official(onnx_file: Path, cache_root: Path, identity: str) -> tuple[OfficialSpeechTokenizer, TokenMemo]:
    with writing_to_cache(cache_root):
        memo = TokenMemo(cache_root / identity.replace(":", "-"))
    return OfficialSpeechTokenizer(onnx_file), memo


class TokenSource:
    """`model` is None for a new model, whose kind of tokens the first row decides."""

    def __init__(self, model: CosyVoiceFolder | None, choice: Choice, cache_root: Path) -> None:
        self.identity = model.config.speech_tokenizer if model else None
        self.codec = model.codec if model else None
        self.onnx_file = model.onnx_file if model else None
        self._is_new_model = model is None
        self._choice = choice
        self._cache_root = cache_root

    @property
    def kind(self) -> str | None:
        return self.identity and self.identity.partition(":")[0]

    @cached_property
    def _official(self) -> PerRank[tuple[OfficialSpeechTokenizer, TokenMemo]]:
        assert self.onnx_file is not None and self.identity is not None
        return PerRank(partial(_open_official, self.onnx_file, self._cache_root, self.identity))

    def takes_audio(self, row: Utterance) -> bool:
        return takes_audio(self._choice, row)

    def encode(self, clip: Clip) -> list[int]:
        if self.codec:
            return self.codec.encode(clip.read(self.codec.sample_rate))
        tokenizer, memo = self._official.value
        samples = clip.read(tokenizer.sample_rate)
        try:
            return memo.tokens(samples.numpy().tobytes(), partial(tokenizer.encode, samples))
        except ValueError as error:
            raise BadRow(str(error)) from None

    def checked(self, rows: Utterances) -> Iterator[Utterance | LeftOut]:
        """The rows of one file or folder. Stops at one whose tokens would not mean what the model's do."""
        first_rows: list[Utterance] = []
        for row in rows:
            if isinstance(row, Utterance):
                problem = self._audio_problem() if self.takes_audio(row) else self._token_problem(row)
                if problem:
                    raise DataError(f"{row.place}: mismatch of speech tokens. {problem}")
                if row.speech_tokens and row.audio and len(first_rows) < ROWS_ALWAYS_WITH_AUDIO:
                    first_rows.append(row)
            yield row
        if first_rows and self.onnx_file and self._choice == "auto":
            self._compare_with_audio(first_rows)

    def _audio_problem(self) -> str | None:
        self.identity = self.identity or BUILT_IN_CODEC
        if self.onnx_file:
            _ = self._official  # loaded here, before the threads need it
        elif self.kind == FROM_DATA and self._is_new_model:
            return (
                "This row has only audio, but earlier rows bring tokens. Use --speech_token_source audio, or "
                "--speech_token_source data, which makes this row a bad one"
            )
        elif self.kind == FROM_DATA:
            return "The model learned tokens that came with its data, and cannot make them from this row's audio"
        elif self.kind != BUILT_IN_CODEC:
            return f"This row has only audio, and --model has no {self.kind}.onnx to make them"
        return None

    def _token_problem(self, row: Utterance) -> str | None:
        self.identity = self.identity or FROM_DATA
        theirs = row.speech_tokenizer
        if theirs and FROM_DATA not in (theirs, self.kind):
            # Where one side lacks the checksum, the names alone are compared.
            pairs = zip(theirs.split(":"), self.identity.split(":"), strict=False)
            agree = all(their_part == our_part for their_part, our_part in pairs)
            return None if agree else f"This row's are from {theirs}, but the model's are from {self.identity}"
        if self.kind == BUILT_IN_CODEC:
            return (
                "This row brings its own, but the model's come from a built-in codec. To make them from the audio "
                "instead, use --speech_token_source audio"
            )
        return None

    def _compare_with_audio(self, rows: list[Utterance]) -> None:
        """CosyVoice3's tokens have the same range and rate as CosyVoice2's: only the audio can tell them apart."""
        if not has_onnxruntime():
            if data_rules.is_earlier_run():
                return
            raise DataError(
                f"{rows[0].place}: checking that these speech tokens are the model's own needs onnxruntime: "
                "pip install onnxruntime. Or vouch for them with --speech_token_source data"
            )
        same: list[bool] = []
        for row in rows:
            assert row.audio is not None and row.speech_tokens is not None
            try:
                if row.audio.probe().seconds <= OfficialSpeechTokenizer.max_seconds:
                    same += [
                        ours == theirs for ours, theirs in zip(self.encode(row.audio), row.speech_tokens, strict=False)
                    ]
            except BadRow:
                continue  # the row does not need its audio
        if same and np.mean(same) < _LEAST_AGREEMENT:
            other_version = 2 if self.kind == COSYVOICE3_TOKENIZER else 3
            raise DataError(
                f"{rows[0].place}: mismatch of speech tokens. Only {np.mean(same):.0%} of the tokens in the first rows "
                f"are what the model's {self.kind}.onnx makes of their audio (are they CosyVoice{other_version}'s?). "
                "Make them anew with --speech_token_source audio, or insist with --speech_token_source data"
            )
