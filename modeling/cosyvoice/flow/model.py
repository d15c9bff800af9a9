"""The whole flow model, with the parameter names of the official `flow.pt`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from modeling.chunked_head import matmul_dtype
from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN, MEL_BINS, SPEAKER_WIDTH, FlowConfig
from modeling.cosyvoice.flow.dit import DiT
from modeling.cosyvoice.flow.encoder import Encoder
from modeling.cosyvoice.flow.layers import Lookahead
from modeling.cosyvoice.flow.rows import Rows, StreamCache
from modeling.cosyvoice.flow.unet import UNet


class Guess(NamedTuple):
    velocity: torch.Tensor
    surprise: torch.Tensor
    """What the noisy mel shows beyond the content, at unit variance."""
    uncertainty: torch.Tensor
    """The standard deviation of the velocity's error."""


def straight_velocity(noisy: torch.Tensor, content: torch.Tensor, time: torch.Tensor, error: float) -> Guess:
    """The best velocity if the mel were the content plus Gaussian noise of standard deviation `error`.

    This is the preconditioning of Karras and others (2022). Without it, a narrow estimator spends most of its width
    on carrying the noise from its input to its output.
    """
    variance = (1 - time).square() + (time * error).square()
    deviation = noisy - time * content
    velocity = content + (time * error**2 - (1 - time)) / variance * deviation
    return Guess(velocity, deviation * variance.rsqrt(), error * variance.rsqrt())


class Flow(nn.Module):
    """It has three conditions: the tokens' `content` (upstream's mu), the `speaker`, and the `known` first frames."""

    def __init__(self, config: FlowConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.input_embedding = nn.Embedding(config.speech_token_size, config.token_width)
        self.spk_embed_affine_layer = nn.Linear(SPEAKER_WIDTH, MEL_BINS)
        if config.estimator == "unet":
            self.encoder = Encoder(config, dropout)
            self.encoder_proj = nn.Linear(config.token_width, MEL_BINS)
            self.decoder = nn.ModuleDict({"estimator": UNet(config)})
        else:
            self.pre_lookahead_layer = Lookahead(config.token_width, config.lookahead_width)
            self.decoder = nn.ModuleDict({"estimator": DiT(config, dropout)})

    @classmethod
    def skeleton(cls, config: FlowConfig) -> "Flow":
        """The model without weights, on the meta device."""
        with torch.device("meta"):
            return cls(config)

    @torch.no_grad()
    def start_from_mean_mels(self, tokens: torch.Tensor, mels: torch.Tensor) -> None:
        """Each token's embedding begins as the mean of its frames, so that tokens which sound alike lie close.

        `tokens` is [tokens], and `mels` is [tokens, 2, 80].
        """
        table = self.input_embedding.weight
        counts = torch.bincount(tokens, minlength=len(table)).clamp_min(1)
        frames = self.standardise(mels).flatten(1)
        means = frames.new_zeros(len(table), frames.shape[1]).index_add_(0, tokens, frames) / counts[:, None]
        table.copy_(means[:, : table.shape[1]])  # A DiT's table has room for one frame.
        last_layer = "final_proj" if self.config.estimator == "unet" else "proj_out"
        for parameter in self.decoder["estimator"].get_submodule(last_layer).parameters():
            parameter.zero_()  # The estimator begins without a correction.

    @property
    def device(self) -> torch.device:
        return self.input_embedding.weight.device

    @property
    def _dtype(self) -> torch.dtype:
        return matmul_dtype(self.input_embedding.weight)

    def standardise(self, log_mel: torch.Tensor) -> torch.Tensor:
        return (log_mel - self.config.mel_mean) / self.config.mel_std

    def to_log_mel(self, standardised: torch.Tensor) -> torch.Tensor:
        return standardised * self.config.mel_std + self.config.mel_mean

    def token_rows(self, lengths: Sequence[int], streaming: Sequence[bool], cache: StreamCache | None = None) -> Rows:
        return Rows.of(lengths, streaming, self.config.chunk_tokens, self.device, self._dtype, cache)

    def frame_rows(self, lengths: Sequence[int], streaming: Sequence[bool], cache: StreamCache | None = None) -> Rows:
        """`lengths` counts tokens here too."""
        frames = [FRAMES_PER_TOKEN * length for length in lengths]
        return Rows.of(frames, streaming, FRAMES_PER_TOKEN * self.config.chunk_tokens, self.device, self._dtype, cache)

    def content(
        self, token_ids: torch.Tensor, tokens: Rows, frames: Rows, following_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """From [tokens] to [frames, 80]. `following_ids` are the next three tokens of a stream that goes on."""
        embedded = self.input_embedding(token_ids)
        following = None if following_ids is None else self.input_embedding(following_ids)
        if self.config.estimator == "unet":
            return self.encoder_proj(self.encoder(embedded, tokens, frames, following))
        return self.pre_lookahead_layer(embedded, tokens, following).repeat_interleave(FRAMES_PER_TOKEN, dim=0)

    def speaker(self, vectors: torch.Tensor, frames: Rows) -> torch.Tensor:
        """From [rows, 192] to [frames, 80]."""
        projected = self.spk_embed_affine_layer(nn.functional.normalize(vectors, dim=-1))
        return frames.spread(projected).to(projected.dtype)

    def velocity(self, noisy: torch.Tensor, conditions: torch.Tensor, time: torch.Tensor, frames: Rows) -> torch.Tensor:
        """`conditions` is [frames, 3 * 80]: the content, the speaker and the known frames. `time` is [rows]."""
        content, speaker, known = conditions.chunk(3, dim=-1)
        estimator = self.decoder["estimator"]
        if self.config.content_error is None:
            return estimator(noisy.to(conditions.dtype), content, speaker, known, time, frames)
        guess = straight_velocity(noisy, content.float(), frames.spread(time[:, None]), self.config.content_error)
        correction = estimator(guess.surprise.to(conditions.dtype), content, speaker, known, time, frames)
        return guess.velocity + guess.uncertainty * correction

    def forward(self, noisy: torch.Tensor, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The velocity at `noisy` and the content, each as [frames, 80], for a batch of `FlowCollator`."""
        tokens = self.token_rows(batch["lengths"], batch["streaming"])
        frames = self.frame_rows(batch["lengths"], batch["streaming"])
        content = self.content(batch["tokens"], tokens, frames)
        speaker = self.speaker(batch["speaker"], frames)
        known = self.standardise(batch["mel"]) * batch["is_known"][:, None]
        # With a `content_error` the content is a guess at the mel, which learns from a loss of its own.
        given_content = content if self.config.content_error is None else content.detach()
        conditions = torch.cat([given_content, speaker, known.to(content.dtype)], dim=-1)
        conditions = conditions * batch["is_conditioned"].index_select(0, frames.row_of_position)[:, None]
        return self.velocity(noisy, conditions, batch["time"], frames), content
