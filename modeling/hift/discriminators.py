"""The eight discriminators that HiFT trains against: five look at periods of the wave, and three at spectrograms."""

import itertools

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from modeling.mel import reflect_pad, short_time_spectrum

FULL_CHANNELS = 32
_PERIODS = (2, 3, 5, 7, 11)
_RESOLUTIONS = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))  # FFT size, hop and window
Features = list[torch.Tensor]
"""The maps of one discriminator's layers, each as [rows, values]. The last is its score."""


def _features(picture: torch.Tensor, layers: nn.ModuleList, last_layer: nn.Module) -> Features:
    maps = []
    for layer in layers:
        picture = nn.functional.leaky_relu(layer(picture), 0.1)
        maps.append(picture)
    maps.append(last_layer(picture))
    return [each.flatten(1) for each in maps]


class PeriodDiscriminator(nn.Module):
    def __init__(self, period: int, channels: int) -> None:
        super().__init__()
        self.period = period
        widths = [1, channels, 4 * channels, 16 * channels, 32 * channels, 32 * channels]
        strides = [3, 3, 3, 3, 1]
        self.convs = nn.ModuleList(
            weight_norm(nn.Conv2d(inputs, outputs, (5, 1), (stride, 1), (2, 0)))
            for (inputs, outputs), stride in zip(itertools.pairwise(widths), strides, strict=True)
        )
        self.conv_post = weight_norm(nn.Conv2d(widths[-1], 1, (3, 1), padding=(1, 0)))

    def forward(self, audio: torch.Tensor) -> Features:
        padded = reflect_pad(audio, 0, -audio.shape[-1] % self.period)
        picture = padded.unflatten(-1, (-1, self.period))[:, None]  # [rows, 1, periods, period]
        return _features(picture, self.convs, self.conv_post)


class SpectrogramDiscriminator(nn.Module):
    def __init__(self, resolution: tuple[int, int, int], channels: int) -> None:
        super().__init__()
        self.resolution = resolution
        layers = [nn.Conv2d(1, channels, (3, 9), padding=(1, 4))]
        layers += [nn.Conv2d(channels, channels, (3, 9), (1, 2), (1, 4)) for _ in range(3)]
        layers += [nn.Conv2d(channels, channels, 3, padding=1)]
        self.discriminators = nn.ModuleList(map(weight_norm, layers))
        self.out = weight_norm(nn.Conv2d(channels, 1, 3, padding=1))

    def forward(self, audio: torch.Tensor) -> Features:
        margin = self.resolution[0] // 2
        spectrum = short_time_spectrum(reflect_pad(audio, margin, margin), *self.resolution)
        return _features(spectrum.abs()[:, None].to(audio.dtype), self.discriminators, self.out)


class Discriminators(nn.Module):
    def __init__(self, channels: int = FULL_CHANNELS) -> None:
        """`channels` is the width of each one's first layer. All other widths follow it."""
        super().__init__()
        self.mpd = nn.ModuleList(PeriodDiscriminator(period, channels) for period in _PERIODS)
        self.mrd = nn.ModuleList(SpectrogramDiscriminator(resolution, channels) for resolution in _RESOLUTIONS)

    def forward(self, audio: torch.Tensor) -> list[Features]:
        """`audio` is [rows, samples]."""
        return [discriminator(audio) for discriminator in (*self.mpd, *self.mrd)]
