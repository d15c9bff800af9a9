"""The resampler that CosyVoice's prompts pass through upstream: a sinc under a Hann window, six zero crossings wide."""

import math

import torch

_ZERO_CROSSINGS = 6
_ROLL_OFF = 0.99
_BLOCK = 2**15


def sinc_resample(samples: torch.Tensor, from_rate: int, to_rate: int) -> torch.Tensor:
    """Takes and gives [samples]."""
    if from_rate == to_rate:
        return samples
    cutoff = _ROLL_OFF * min(from_rate, to_rate) / from_rate  # in zero crossings for each input sample
    reach = math.ceil(_ZERO_CROSSINGS / cutoff) + 1
    padded = torch.nn.functional.pad(samples.double(), (reach, reach))
    offsets = torch.arange(-reach, reach + 1)
    blocks = []
    for outputs in torch.arange(math.ceil(len(samples) * to_rate / from_rate)).split(_BLOCK):
        places = outputs.double()[:, None] * from_rate / to_rate  # [outputs, 1], in input samples
        neighbours = places.long() + offsets  # [outputs, taps]
        crossings = (cutoff * (neighbours - places)).clamp(-_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        window = torch.cos(math.pi * crossings / (2 * _ZERO_CROSSINGS)).square()
        blocks.append((padded[neighbours + reach] * cutoff * crossings.sinc() * window).sum(1))
    return torch.cat(blocks).float()
