"""The settings that define an ERNIE-SAT model. The defaults are the published ones."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from modeling.mel import MelScale

MAX_PHONES = 499
"""The segment embedding has a row for each phone of an utterance."""
MAX_POSITIONS = 5000
"""Frames and phones together: the length of the position table."""
SILENCE, SHORT_PAUSE, LONG_PAUSE = PAUSES = ("sil", "sp", "spl")


@dataclass(frozen=True)
class Features:
    """How audio becomes a log-mel."""

    sample_rate: int = 24000
    n_fft: int = 2048
    hop_length: int = 300
    win_length: int = 1200
    n_mels: int = 80
    fmin: float = 80.0
    fmax: float = 7600.0

    @cached_property
    def _scale(self) -> MelScale:
        return MelScale(
            self.sample_rate, self.n_fft, self.hop_length, self.n_mels, self.win_length, self.fmin, self.fmax
        )

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop_length

    def frame_at(self, seconds: float) -> int:
        return round(seconds * self.sample_rate) // self.hop_length

    def log_mel(self, samples: torch.Tensor) -> torch.Tensor:
        """[1 + samples // hop, bins]"""
        return self._scale.spectrogram(samples / samples.abs().max().clamp_min(1)).clamp_min(1e-10).log10().T

    def griffin_lim(self, log_mel: torch.Tensor) -> torch.Tensor:
        return self._scale.to_audio(10**log_mel.T)


@dataclass
class Stack:
    """The encoder or the decoder."""

    blocks: int = 4
    heads: int = 2
    feed_forward_size: int = 1536
    feed_forward_kernel: int = 3
    convolution_kernel: int = 7
    dropout: float = 0.2
    positional_dropout: float = 0.2
    attention_dropout: float = 0.2


@dataclass
class ErnieSatConfig:
    """The shape of the network, and the mel that it works on."""

    features: Features = field(default_factory=Features)
    hidden_size: int = 384
    encoder: Stack = field(default_factory=Stack)
    decoder: Stack | None = field(default_factory=lambda: Stack(convolution_kernel=31, attention_dropout=0.0))
    segment_embedding: bool = True
    phones_on_frames: bool = False
    """Not in upstream: adds each phone's embedding to its frames, which attention would take long to learn."""
    postnet_layers: int = 5
    postnet_channels: int = 256
    postnet_kernel: int = 5
    postnet_dropout: float = 0.5
    text_masking: bool = False

    def set_dropout(self, rate: float) -> None:
        """Every rate in proportion to the published ones, where `rate` is 0.2."""
        for stack in filter(None, (self.encoder, self.decoder)):
            stack.dropout = stack.positional_dropout = rate
        self.encoder.attention_dropout, self.postnet_dropout = rate, min(2.5 * rate, 0.5)
