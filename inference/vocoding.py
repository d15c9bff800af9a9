"""Turns a mel of any length into audio, window by window. The result is what one pass over the whole mel gives."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from modeling.hift.config import HiftConfig
from modeling.hift.generator import OUTER_KERNEL, Hift
from modeling.hift.source import F0_FRAMES_AHEAD, F0_LAYERS, frame_cycles, source_noise

_WINDOW_FRAMES = 1000


def vocode(model: Hift, log_mel: torch.Tensor) -> torch.Tensor:
    """From [frames, bins] to [samples] on the CPU."""
    stream = _Stream(model)
    *earlier, last = log_mel.split(_WINDOW_FRAMES)
    pieces = [stream.advance(window, is_last=False) for window in earlier]
    return torch.cat([*pieces, stream.advance(last, is_last=True)])


def stream_audio(model: Hift, log_mels: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Gives samples as soon as no later frame can change them, so the pieces join without a fade."""
    stream = _Stream(model)
    for log_mel in log_mels:
        yield stream.advance(log_mel, is_last=False)
    yield stream.advance(torch.zeros(0, model.config.in_channels), is_last=True)


def frames_in_reach(config: HiftConfig) -> tuple[int, int]:
    """How many frames before and after its own can affect a sample."""
    span: float = (
        2 * F0_LAYERS + 2 + OUTER_KERNEL
    )  # In frames, both sides together: F0, the phase, and the first layer.
    rate = 1
    source_spans = []
    for stage, stage_rate in enumerate(config.upsample_rates):
        rate *= stage_rate
        shapes = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
        span += (config.upsample_kernel_sizes[stage] + max(_block_span(*shape) for shape in shapes)) / rate
        source_shape = (config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage])
        source_spans.append(_block_span(*source_shape) / rate)
    span += max(source_spans) + (OUTER_KERNEL + 2 * config.n_fft / config.hop_len) / rate
    if config.causal:  # Each of the two STFTs reaches a few samples into the next frame.
        return math.ceil(span), max(F0_FRAMES_AHEAD + 1, config.conv_pre_look_right) + 1
    return math.ceil(span / 2), math.ceil(span / 2)


def _block_span(kernel: int, dilations: Sequence[int]) -> int:
    return (kernel - 1) * (sum(dilations) + len(dilations))


class _Stream:
    def __init__(self, model: Hift) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._before, self._after = frames_in_reach(model.config)
        self._window = torch.zeros(0, model.config.in_channels, device=self._device)
        self._first_frame = 0
        self._spoken = 0
        """The frames at the window's start whose audio is given out already."""
        self._cycles: torch.Tensor | None = None
        """The phase of each harmonic at the end of the last of those frames."""

    @torch.no_grad()
    def advance(self, log_mel: torch.Tensor, is_last: bool) -> torch.Tensor:
        model = self._model
        hop = model.config.samples_per_frame
        window = self._window = torch.cat([self._window, log_mel.to(self._device)])
        end = len(window) if is_last else len(window) - self._after
        if end <= self._spoken:
            return torch.zeros(0)

        f0 = model.f0_predictor(window.T[None])
        cycles = frame_cycles(f0, model.config)
        if self._cycles is not None:
            cycles = cycles - cycles[..., self._spoken - 1, None] + self._cycles
        first_sample = torch.full((1,), self._first_frame * hop, device=self._device)
        noise = source_noise(model.config, first_sample, len(window), for_training=False)
        with torch.autocast(self._device.type, enabled=False):  # Half precision would be heard as hiss.
            audio = model.decode(window[None], model.m_source(f0, cycles, noise))[0, self._spoken * hop : end * hop]

        dropped = max(0, end - self._before)
        self._window = window[dropped:]
        self._first_frame += dropped
        self._spoken = end - dropped
        self._cycles = cycles[..., end - 1, None] % 1
        return audio.cpu()
