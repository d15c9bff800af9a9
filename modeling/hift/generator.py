"""The HiFT generator, with the parameter names of the official `hift.pt`."""

import math

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from modeling.hift.config import HiftConfig
from modeling.hift.layers import PaddedConv, RepeatingConv, SnakeBlock, looking_ahead_conv, same_length_conv
from modeling.hift.source import F0Predictor, Source, frame_cycles
from modeling.mel import reflect_pad, short_time_spectrum

OUTER_KERNEL = 7
_LARGEST_MAGNITUDE = 100


class Hift(nn.Module):
    """The generator, with the parameter names of the official `hift.pt`."""

    def __init__(self, config: HiftConfig) -> None:
        super().__init__()
        self.config = config
        causal = config.causal
        channels = config.base_channels
        self.f0_predictor = F0Predictor(config)
        self.m_source = Source(config)
        if causal:
            self.conv_pre = looking_ahead_conv(config.in_channels, channels, config.conv_pre_look_right)
        else:
            self.conv_pre = same_length_conv(config.in_channels, channels, OUTER_KERNEL, causal)

        self.ups = nn.ModuleList()
        self.source_downs = nn.ModuleList()
        self.source_resblocks = nn.ModuleList()
        self.resblocks = nn.ModuleList()
        for stage in range(len(config.upsample_rates)):
            self.ups.append(_upsampling(config, stage, channels))
            channels //= 2
            self.source_downs.append(_source_downsampling(config, stage, channels))
            source_shape = (config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage])
            self.source_resblocks.append(SnakeBlock(channels, *source_shape, causal))
            for kernel, dilations in zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True):
                self.resblocks.append(SnakeBlock(channels, kernel, dilations, causal))
        self.conv_post = same_length_conv(channels, config.n_fft + 2, OUTER_KERNEL, causal)

    def forward(self, log_mel: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From [rows, frames, bins] and `source_noise`, to audio as [rows, samples] and F0 as [rows, frames]."""
        f0 = self.f0_predictor(log_mel.mT)
        source = self.m_source(f0, frame_cycles(f0, self.config), noise)
        return self.decode(log_mel, source), f0

    def decode(self, log_mel: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        config = self.config
        margin = config.n_fft // 2
        spectrum = short_time_spectrum(reflect_pad(source, margin, margin), config.n_fft, config.hop_len)
        hidden = self.conv_pre(log_mel.mT)
        source_spectrum = torch.cat([spectrum.real, spectrum.imag], dim=-1).mT.to(hidden.dtype)  # [rows, 18, time]

        per_stage = len(config.resblock_kernel_sizes)
        for stage, upsample in enumerate(self.ups):
            hidden = upsample(nn.functional.leaky_relu(hidden, config.lrelu_slope))
            if stage == len(self.ups) - 1:
                hidden = reflect_pad(hidden, 1, 0)  # A centred STFT has one more frame than it has hops.
            hidden = hidden + self.source_resblocks[stage](self.source_downs[stage](source_spectrum))
            blocks = self.resblocks[stage * per_stage : (stage + 1) * per_stage]
            hidden = torch.stack([block(hidden) for block in blocks]).mean(0)

        log_magnitude, angle = self.conv_post(nn.functional.leaky_relu(hidden)).float().chunk(2, dim=1)
        magnitude = log_magnitude.clamp_max(math.log(_LARGEST_MAGNITUDE)).exp()
        audio = _inverse_stft(magnitude, angle.sin(), config.n_fft, config.hop_len)
        return audio.clamp(-config.audio_limit, config.audio_limit)


def _upsampling(config: HiftConfig, stage: int, channels: int) -> nn.Module:
    rate = config.upsample_rates[stage]
    kernel = config.upsample_kernel_sizes[stage]
    if config.causal:
        return weight_norm(RepeatingConv(channels, channels // 2, kernel, rate))
    return weight_norm(nn.ConvTranspose1d(channels, channels // 2, kernel, rate, padding=(kernel - rate) // 2))


def _source_downsampling(config: HiftConfig, stage: int, channels: int) -> nn.Module:
    """Brings the source's spectrum to the rate of this stage."""
    stride = math.prod(config.upsample_rates[stage + 1 :])
    if stride == 1:
        return nn.Conv1d(config.n_fft + 2, channels, 1)
    zeros = (stride - 1, 0) if config.causal else (stride // 2, stride // 2)
    return PaddedConv(config.n_fft + 2, channels, 2 * stride, zeros, stride)


def _inverse_stft(magnitude: torch.Tensor, angle: torch.Tensor, fft_size: int, hop: int) -> torch.Tensor:
    """From [rows, frequencies, frames] to [rows, samples]. `torch.istft` would make the host wait for a GPU."""
    window = torch.hann_window(fft_size, device=magnitude.device)[:, None]
    spectrum = torch.complex(magnitude * angle.cos(), magnitude * angle.sin())
    pieces = torch.fft.irfft(spectrum, fft_size, dim=1) * window  # [rows, fft size, frames]
    frames = pieces.shape[-1]
    length = fft_size + hop * (frames - 1)

    def overlap_add(columns: torch.Tensor) -> torch.Tensor:
        joined = nn.functional.fold(columns, (1, length), (1, fft_size), stride=(1, hop))
        return joined[:, 0, 0, fft_size // 2 : -fft_size // 2]

    return overlap_add(pieces) / overlap_add(window.square().expand(1, -1, frames))
