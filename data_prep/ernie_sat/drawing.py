"""Draws mel spectrograms."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_pil_image

_COLOURS = torch.tensor([[0, 0, 20], [70, 20, 120], [180, 50, 120], [250, 135, 95], [252, 250, 190]]) / 255
_RANGE = 4.0  # This is 80 dB, as a logarithm of the magnitude to base 10.
_ALIGNMENT_ZOOM = 3
_LABEL_HEIGHT = 14


def draw_mels(log_mels: Sequence[torch.Tensor], zoom: int = 2) -> torch.Tensor:
    """[3, height, width]: one below the other, on the first one's scale. NaN is drawn grey."""
    top = log_mels[0].nan_to_num(-10).max()
    width = max(map(len, log_mels))
    rows = [torch.nn.functional.pad(mel.T.flip(0), (0, width - len(mel), 0, 2), value=torch.nan) for mel in log_mels]
    level = ((torch.cat(rows) - top) / _RANGE + 1).clamp(0, 1) * (len(_COLOURS) - 1)
    below = level.nan_to_num().long().clamp_max(len(_COLOURS) - 2)
    picture = _COLOURS[below].lerp(_COLOURS[below + 1], (level - below)[..., None]).nan_to_num(0.6)
    return picture.permute(2, 0, 1).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)


def draw_alignment(log_mel: torch.Tensor, phones: Sequence[str], durations: Sequence[int]) -> Image.Image:
    """The mel with a line where each phone starts, and the phones' names below it."""
    mel = to_pil_image(draw_mels([log_mel], zoom=_ALIGNMENT_ZOOM))
    picture = Image.new("RGB", (mel.width, mel.height + 2 * _LABEL_HEIGHT), "white")
    picture.paste(mel)
    pen = ImageDraw.Draw(picture)
    left = 0
    for index, (phone, frames) in enumerate(zip(phones, durations, strict=True)):
        # The names take turns on two lines, since a short phone is narrower than its name.
        top = mel.height + _LABEL_HEIGHT * (index % 2)
        pen.line([(left, 0), (left, top + _LABEL_HEIGHT)], fill="deepskyblue")
        pen.text((left + 2, top), phone, fill="black")
        left += frames * _ALIGNMENT_ZOOM
    return picture
