"""Draws what is hidden from the model, and joins utterances into a batch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.model import MaskedUtterance, pack
from modeling.ernie_sat.phones import ids_of

_LONGEST_FRAME_SPAN = 50


def span_mask(length: int, rate: float, mean_span: float, generator: np.random.Generator) -> np.ndarray:
    """Kept and masked runs take turns, from a kept one to a masked one."""
    if length < 2:
        return np.zeros(length, dtype=bool)
    masked = min(max(round(length * rate), 1), length - 1)
    spans = min(max(round(masked / mean_span), 1), masked, length - masked)

    def split(total: int) -> np.ndarray:
        cuts = np.sort(generator.permutation(total - 1)[: spans - 1]) + 1
        return np.diff(cuts, prepend=0, append=total)

    runs = np.stack([split(length - masked), split(masked)], axis=1).flatten()
    return np.tile([False, True], spans).repeat(runs)


@dataclass
class Masking:
    """Masks the frames of a share of the phones, in spans. With `text`, it also hides the names of some others."""

    rate: float = 0.8
    mean_span: int = 8
    """In phones. 0 masks by frame instead."""
    text: bool = False

    def draw(self, durations: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The frames and the phones to hide. No phone loses both its frames and its name."""
        frames = int(durations.sum())
        hidden_phones = np.zeros(len(durations), dtype=bool)
        if self.rate == 1:
            return np.ones(frames, dtype=bool), hidden_phones
        if self.mean_span == 0:
            mean_span = min(max(math.floor(frames * self.rate / 3), 1), _LONGEST_FRAME_SPAN)
            return span_mask(frames, self.rate, mean_span, generator), hidden_phones
        unheard = span_mask(len(durations), self.rate, self.mean_span, generator)
        if self.text and unheard.any():
            count = math.ceil(len(durations) * (1 - self.rate) * 0.5)
            hidden_phones[generator.permutation(np.flatnonzero(~unheard))[:count]] = True
        return unheard.repeat(durations), hidden_phones


def log_mel_of(row: dict[str, Any]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(row["log_mel"], "<f4").reshape(sum(row["durations"]), -1).copy())


class Collator:
    """Standardises and masks each row, packs the rows end to end, and counts what is hidden."""

    def __init__(self, source: ErnieSatFolder, masking: Masking) -> None:
        self._statistics = source.statistics
        self._phones = source.phones
        self._masking = masking

    def mask(self, row: dict[str, Any], generator: np.random.Generator) -> MaskedUtterance:
        durations = np.array(row["durations"])
        frames, phones = map(torch.from_numpy, self._masking.draw(durations, generator))
        ids = ids_of(row["phones"], self._phones)
        speech = self._statistics.standardise(log_mel_of(row))
        return MaskedUtterance(speech, ids, torch.from_numpy(durations), frames, phones)

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        batch = pack([self.mask(row, generator) for row, generator in zip(rows, generators, strict=True)])
        batch["scored_phones"] = batch["masked_phones"].nonzero()[:, 0]
        frames = int(batch["masked_frames"].sum())
        phones = len(batch["scored_phones"])
        batch["counts"] = {"mlm_loss": frames, "mel_l1": frames, "text_mlm_loss": phones, "accuracy": phones}
        return batch
