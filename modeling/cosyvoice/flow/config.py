"""The settings that define a flow model. The defaults are CosyVoice2's."""

from dataclasses import dataclass
from typing import Literal

from modeling.cosyvoice.config import OFFICIAL_CODES
from modeling.mel import HifiGanMel

SAMPLE_RATE = 24000
MEL_BINS = 80
FRAMES_PER_TOKEN = 2
SAMPLES_PER_FRAME = 480
SPEAKER_WIDTH = 192
LOOKAHEAD_TOKENS = 3
Estimator = Literal["unet", "dit"]


def mel_scale(highest_frequency: float | None) -> HifiGanMel:
    """CosyVoice2's mels end at 8000 Hz. With None they cover the whole band, as CosyVoice3's do."""
    return HifiGanMel(SAMPLE_RATE, 4 * SAMPLES_PER_FRAME, SAMPLES_PER_FRAME, MEL_BINS, highest=highest_frequency)


@dataclass(frozen=True)
class FlowConfig:
    """The shape of a flow, and how it samples."""

    estimator: Estimator = "unet"
    """CosyVoice2 has a token encoder and a U-Net. CosyVoice3 has no encoder, and a diffusion transformer (DiT)."""
    speech_token_size: int = OFFICIAL_CODES
    chunk_tokens: int = 25
    """In streaming mode, a position sees its own chunk and all earlier ones."""
    highest_frequency: float | None = 8000.0

    token_width: int = 512
    lookahead_width: int = 512
    encoder_heads: int = 8
    encoder_feed_forward: int = 2048
    encoder_blocks: int = 6
    upsampled_blocks: int = 4

    width: int = 256
    heads: int = 8
    head_width: int = 64
    feed_forward_multiple: int = 4
    depth: int = 12
    """The U-Net's middle stages, or the DiT's blocks."""
    blocks_per_stage: int = 4

    sigma_min: float = 1e-6
    guidance_dropout: float = 0.2
    """The share of training rows that get no conditions, from which classifier-free guidance is learned."""
    guidance: float = 0.7
    euler_steps: int = 10
    temperature: float = 1.0
    """The scale of the noise that sampling starts from."""
    mel_mean: float = 0.0
    mel_std: float = 1.0
    """The official models work on the log-mel as it is. A small new one learns much faster on standardised values."""
    content_error: float | None = None
    """If it is set, the estimator only corrects `straight_velocity`. The official models do without."""

    @property
    def mel(self) -> HifiGanMel:
        return mel_scale(self.highest_frequency)

    @classmethod
    def small(
        cls,
        estimator: Estimator,
        hidden_size: int,
        num_hidden_layers: int,
        num_attention_heads: int,
        guidance: float,
        temperature: float,
    ) -> "FlowConfig":
        """A flow that learns from little data, with all its sizes in proportion to the estimator's width."""
        return cls(
            estimator=estimator,
            token_width=MEL_BINS if estimator == "dit" else FRAMES_PER_TOKEN * MEL_BINS,
            lookahead_width=2 * hidden_size,
            encoder_heads=2,
            encoder_feed_forward=2 * hidden_size,
            encoder_blocks=1,
            upsampled_blocks=1,
            width=hidden_size,
            heads=num_attention_heads,
            head_width=hidden_size // num_attention_heads,
            feed_forward_multiple=2,
            depth=num_hidden_layers,
            blocks_per_stage=1,
            guidance=guidance,
            guidance_dropout=cls.guidance_dropout if guidance else 0.0,
            temperature=temperature,
            content_error=0.25,
        )


COSYVOICE3 = FlowConfig(
    estimator="dit",
    highest_frequency=None,
    token_width=MEL_BINS,
    lookahead_width=1024,
    width=1024,
    heads=16,
    feed_forward_multiple=2,
    depth=22,
)
