"""Draws mel spectrograms."""

from collections.abc import Sequence

import torch

_COLOURS = torch.tensor([[0, 0, 20], [70, 20, 120], [180, 50, 120], [250, 135, 95], [252, 250, 190]]) / 255
_RANGE = 4.0  # in log10 of the magnitude: 80 dB


def draw_mels(log_mels: Sequence[torch.Tensor], zoom: int = 2) -> torch.Tensor:
    """[3, height, width]: one below the other, on the first one's scale. NaN is drawn grey."""
    top, width = log_mels[0].nan_to_num(-10).max(), max(map(len, log_mels))
    rows = [torch.nn.functional.pad(mel.T.flip(0), (0, width - len(mel), 0, 2), value=torch.nan) for mel in log_mels]
    level = ((torch.cat(rows) - top) / _RANGE + 1).clamp(0, 1) * (len(_COLOURS) - 1)
    below = level.nan_to_num().long().clamp_max(len(_COLOURS) - 2)
    picture = _COLOURS[below].lerp(_COLOURS[below + 1], (level - below)[..., None]).nan_to_num(0.6)
    return picture.permute(2, 0, 1).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
