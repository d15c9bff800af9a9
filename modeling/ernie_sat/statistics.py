"""What a model knows of its training data: each mel bin's mean and deviation, and each phone's usual length."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from trainyard.errors import UserError
from trainyard.text_files import read_text

MEL_FILE, DURATIONS_FILE = "speech_stats.npy", "phone_durations.json"


def read_mel_statistics(path: Path, bins: int) -> torch.Tensor:
    try:
        values = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is not a NumPy array: {error}") from None
    if values.shape != (2, bins) or not np.isfinite(values).all() or (values[1] <= 0).any():
        raise UserError(f"{path} must hold a mean and a positive deviation for each of {bins} bins")
    return torch.from_numpy(values)


@dataclass
class Statistics:
    mel: torch.Tensor | None = None
    """[mean and deviation, bins]"""
    durations: dict[str, float] = field(default_factory=dict)
    """Mean frames."""

    def standardise(self, log_mel: torch.Tensor) -> torch.Tensor:
        assert self.mel is not None
        return (log_mel - self.mel[0]) / self.mel[1]

    def restore(self, standardised: torch.Tensor) -> torch.Tensor:
        assert self.mel is not None
        return standardised * self.mel[1] + self.mel[0]

    def save(self, folder: Path) -> None:
        assert self.mel is not None
        np.save(folder / MEL_FILE, self.mel.numpy())
        (folder / DURATIONS_FILE).write_text(json.dumps(self.durations, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, bins: int) -> "Statistics":
        """Upstream's folders have no durations, and may lack the other file too."""
        statistics = cls(read_mel_statistics(folder / MEL_FILE, bins) if (folder / MEL_FILE).is_file() else None)
        if (path := folder / DURATIONS_FILE).is_file():
            try:
                statistics.durations = {phone: float(mean) for phone, mean in json.loads(read_text(path)).items()}
            except (ValueError, TypeError, AttributeError):
                raise UserError(f"{path} must be a JSON object of phones and their mean frames") from None
        return statistics
