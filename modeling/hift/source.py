"""HiFT's source: the pitch of each frame, and a buzz of sines at that pitch, which the decoder then filters."""

import math
from functools import cache

import torch
from torch import nn

from modeling.hift.config import HiftConfig
from modeling.hift.layers import looking_ahead_conv, same_length_conv

F0_LAYERS = 5
F0_FRAMES_AHEAD = 3
"""How far the causal variant's first layer looks ahead."""
NOISE_SAMPLES = 2**18


class F0Predictor(nn.Module):
    def __init__(self, config: HiftConfig) -> None:
        super().__init__()
        width = config.f0_channels
        if config.causal:
            layers = [looking_ahead_conv(config.in_channels, width, F0_FRAMES_AHEAD), nn.ELU()]
        else:
            layers = [same_length_conv(config.in_channels, width, 3, causal=False), nn.ELU()]
        for _ in range(F0_LAYERS - 1):
            layers += [same_length_conv(width, width, 3, config.causal), nn.ELU()]
        self.condnet = nn.Sequential(*layers)
        self.classifier = nn.Linear(width, 1)

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        """From [rows, bins, frames] to [rows, frames], in Hz. Half precision would be off by a whole hertz."""
        with torch.autocast(mel.device.type, enabled=False):
            hidden = self.condnet(mel.to(self.classifier.weight.dtype))
            return self.classifier(hidden.mT)[..., 0].abs().float()


def frame_cycles(f0: torch.Tensor, config: HiftConfig) -> torch.Tensor:
    """The cycles of each harmonic up to each frame's end, as [rows, harmonics, frames].

    They reach 100,000 within a minute, where fp32 could no longer tell one sample's phase from the next.
    """
    multiples = torch.arange(1, config.nb_harmonics + 2, device=f0.device)[:, None]
    cycles_per_sample = (f0.detach().double()[:, None] * multiples / config.sampling_rate) % 1
    # A cumulative sum has no deterministic kernel on a GPU, and this product has.
    frames = f0.shape[-1]
    is_up_to = torch.ones(frames, frames, dtype=torch.float64, device=f0.device).triu()
    return config.samples_per_frame * cycles_per_sample @ is_up_to


@cache
def _noise_table(harmonics: int, is_uniform: bool, device: torch.device) -> torch.Tensor:
    draw = torch.rand if is_uniform else torch.randn
    with torch.inference_mode(False):
        return draw(NOISE_SAMPLES, harmonics, generator=torch.Generator().manual_seed(0)).to(device)


def source_noise(config: HiftConfig, first_samples: torch.Tensor, frames: int, for_training: bool) -> torch.Tensor:
    """[rows, samples, harmonics], cut from one table at each row's first sample, so that it can be had again.

    The causal variant trains with normal noise, but the official one speaks with uniform noise.
    """
    is_uniform = config.causal and not for_training
    table = _noise_table(config.nb_harmonics + 1, is_uniform, first_samples.device)
    places = first_samples[:, None] + torch.arange(frames * config.samples_per_frame, device=first_samples.device)
    return table[places % NOISE_SAMPLES]


class Source(nn.Module):
    def __init__(self, config: HiftConfig) -> None:
        super().__init__()
        self.config = config
        self.l_linear = nn.Linear(config.nb_harmonics + 1, 1)

    def forward(self, f0: torch.Tensor, cycles: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """Gives [rows, samples]. No gradient reaches F0 from here: it learns from its own loss alone."""
        config = self.config
        hop = config.samples_per_frame
        if config.causal:  # The official weights expect a staircase.
            cycles = cycles.repeat_interleave(hop, dim=-1)
        else:
            cycles = nn.functional.interpolate(cycles, scale_factor=hop, mode="linear")
        sines = config.nsf_alpha * torch.sin(2 * math.pi * (cycles % 1).float()).mT  # [rows, samples, harmonics]

        is_voiced = (f0 > config.nsf_voiced_threshold).repeat_interleave(hop, dim=-1)[..., None]
        harmonics = torch.where(is_voiced, sines + config.nsf_sigma * noise, config.nsf_alpha / 3 * noise)
        with torch.autocast(f0.device.type, enabled=False):
            return torch.tanh(self.l_linear(harmonics.to(self.l_linear.weight.dtype)))[..., 0].float()
