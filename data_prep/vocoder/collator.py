"""Cuts a crop of one length from each row, and gives it with its mel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep.prepared import PreparedSplit
from data_prep.vocoder.prepare import samples_of
from modeling.hift.source import NOISE_SAMPLES
from training.task import Split


@dataclass
class CropCollator:
    """Gives `audio` as [rows, samples], its `mel` as [rows, frames, bins], and its `f0` as [rows, frames]."""

    log_mel: Callable[[torch.Tensor], torch.Tensor]
    """From [samples] to [frames, bins], as the model that will use the vocoder makes it."""
    frames: int
    hop: int
    counted: tuple[str, ...]
    """The sums of the losses, which are all means over rows."""

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        crops = [self._crop(row, generator) for row, generator in zip(rows, generators, strict=True)]
        batch = {name: torch.stack([crop[name] for crop in crops]) for name in crops[0]}
        return {**batch, "counts": dict.fromkeys(self.counted, len(rows))}

    def split_of(self, prepared: PreparedSplit | None) -> Split | None:
        """Every row costs one crop, however long its clip is."""
        if prepared is None:
            return None
        return Split(prepared.rows, np.full_like(prepared.lengths, self.frames), prepared.fingerprint)

    def _crop(self, row: dict[str, Any], generator: np.random.Generator) -> dict[str, torch.Tensor]:
        f0 = np.frombuffer(row["f0"], np.float32)
        first = int(generator.integers(max(0, len(f0) - self.frames) + 1))
        audio = _cut(samples_of(row), first * self.hop, self.frames * self.hop)
        return {
            "audio": audio,
            "mel": self.log_mel(audio)[: self.frames],
            "f0": _cut(f0, first, self.frames),
            # Each of a step's two turns gets other noise.
            "noise_starts": torch.from_numpy(generator.integers(NOISE_SAMPLES, size=2)),
        }


def _cut(values: np.ndarray, first: int, count: int) -> torch.Tensor:
    """A short clip is followed by silence."""
    part = values[first : first + count]
    return torch.from_numpy(np.pad(part, (0, count - len(part))))
