"""Joins the flow's rows end to end, and draws all that is random in its loss from each row's own generator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep.cosyvoice.flow_rows import mel_of, speaker_of
from modeling.cosyvoice.config import CODES_PER_SECOND
from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN

Row = dict[str, Any]
_PROMPT_PROB = 0.5
_LONGEST_PROMPT_SHARE = 0.3


@dataclass
class FlowCollator:
    """Gives the `mel` and its `noise` as [frames, 80], each frame's time, and the three conditions."""

    streaming_prob: float
    guidance_dropout: float
    speaker_means: Mapping[str, torch.Tensor]
    """A row whose speaker is here trains with that vector instead of its clip's."""

    def __call__(self, rows: list[Row], generators: list[np.random.Generator]) -> dict[str, Any]:
        drawn = [self._draw(row, generator) for row, generator in zip(rows, generators, strict=True)]
        batch: dict[str, Any] = {name: torch.cat([each[name] for each in drawn]) for name in drawn[0]}
        batch["streaming"] = batch["streaming"].tolist()
        batch["lengths"] = [len(row["speech_tokens"]) for row in rows]
        batch["counts"] = dict.fromkeys(("flow_loss", "content_loss"), len(batch["mel"]))
        return batch

    def _draw(self, row: Row, generator: np.random.Generator) -> dict[str, torch.Tensor]:
        mel = mel_of(row)
        frames = len(mel)
        # The first frames are given, as a prompt's are in synthesis.
        has_prompt = generator.random() < _PROMPT_PROB
        known_frames = int(generator.integers(int(_LONGEST_PROMPT_SHARE * frames) + 1)) if has_prompt else 0
        time = generator.random()
        return {
            "tokens": torch.tensor(row["speech_tokens"]),
            "mel": mel,
            "noise": torch.from_numpy(generator.standard_normal(tuple(mel.shape), dtype=np.float32)),
            "is_known": torch.arange(frames) < known_frames,
            "time_of_frame": torch.full((frames,), time),
            "time": torch.tensor([time]),
            "speaker": self.speaker_means.get(row["speaker"], speaker_of(row))[None],
            "is_conditioned": torch.tensor([generator.random() >= self.guidance_dropout]),
            "streaming": torch.tensor([generator.random() < self.streaming_prob]),
        }


class RandomCrop:
    """Cuts a longer clip down to a random piece of so many seconds, for `Task.augment`."""

    def __init__(self, seconds: float) -> None:
        self._tokens = round(seconds * CODES_PER_SECOND)
        self.frames = FRAMES_PER_TOKEN * self._tokens

    def __call__(self, row: Row, generator: np.random.Generator) -> Row:
        spare = len(row["speech_tokens"]) - self._tokens
        if spare <= 0:
            return row
        first = int(generator.integers(spare + 1))
        mel = mel_of(row)[FRAMES_PER_TOKEN * first :][: self.frames]
        tokens = row["speech_tokens"][first : first + self._tokens]
        return {**row, "speech_tokens": tokens, "mel": mel.numpy().tobytes()}
