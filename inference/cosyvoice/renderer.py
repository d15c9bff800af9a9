"""Turns speech tokens into audio, with whatever a model folder has for that."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from inference.cosyvoice.flow_sampling import make_mels, stream_mel
from inference.vocoding import stream_audio, vocode
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.flow.config import SAMPLE_RATE
from modeling.cosyvoice.flow.model import Flow
from modeling.cosyvoice.flow.prompt import FlowPrompt
from modeling.cosyvoice.parts import Parts
from modeling.hift.files import for_inference
from modeling.hift.generator import Hift

Pieces = Sequence[Sequence[int]]
"""The speech tokens of one text. Its pieces are rendered apart, in the same voice, and follow one another."""
_TOKENS_PER_BATCH = 4000


@dataclass
class Rendered:
    samples: torch.Tensor
    sample_rate: int
    mel: torch.Tensor | None = None
    """[frames, 80]. The built-in codec has none."""


@dataclass
class Renderer:
    """The flow and the vocoder. Griffin-Lim stands in for a missing vocoder, and the built-in codec for both."""

    flow: Flow | None
    vocoder: Hift | None = None
    codec: MelCodec | None = None

    @classmethod
    def load(cls, parts: Parts, codec: MelCodec | None, device: torch.device, flow: Flow | None = None) -> "Renderer":
        """`flow` takes the place of the folder's own."""
        if flow is None and not parts.has_flow:
            return cls(None, codec=codec)
        vocoder = for_inference(parts.load_vocoder()).to(device) if parts.has_vocoder else None
        return cls((flow or parts.load_flow()).to(device).eval(), vocoder)

    def render(self, texts: Sequence[Pieces], prompt: FlowPrompt, speed: float = 1.0) -> list[Rendered]:
        if self.flow is None:
            assert self.codec is not None
            joined = [[token for piece in pieces for token in piece] for pieces in texts]
            with torch.autocast("cpu", enabled=False):
                return [Rendered(self.codec.decode(tokens), self.codec.sample_rate) for tokens in joined]
        mels = iter(self._mels([piece for pieces in texts for piece in pieces], prompt))
        return [self.from_mels([at_speed(next(mels), speed) for _ in pieces]) for pieces in texts]

    def from_mels(self, mels: Sequence[torch.Tensor]) -> Rendered:
        return Rendered(torch.cat([self._vocode(mel) for mel in mels]), SAMPLE_RATE, torch.cat(list(mels)).cpu())

    def stream(self, pieces: Iterable[Iterable[int]], prompt: FlowPrompt) -> Iterator[torch.Tensor]:
        """Gives 24 kHz samples while the tokens are still coming. It needs both networks."""
        assert self.flow is not None and self.vocoder is not None
        for tokens in pieces:
            for samples in stream_audio(self.vocoder, stream_mel(self.flow, tokens, prompt)):
                if len(samples):
                    yield samples

    def _mels(self, pieces: Pieces, prompt: FlowPrompt) -> Iterator[torch.Tensor]:
        assert self.flow is not None
        longest = len(prompt.tokens) + max(map(len, pieces))
        batch_size = max(1, _TOKENS_PER_BATCH // max(longest, 1))
        for first in range(0, len(pieces), batch_size):
            yield from make_mels(self.flow, pieces[first : first + batch_size], prompt)

    def _vocode(self, mel: torch.Tensor) -> torch.Tensor:
        assert self.flow is not None
        if self.vocoder:
            return vocode(self.vocoder, mel)
        with torch.autocast("cpu", enabled=False):
            samples = self.flow.config.mel.griffin_lim(mel.cpu())
        return samples / samples.abs().max().clamp_min(1.0)


def at_speed(mel: torch.Tensor, speed: float) -> torch.Tensor:
    """Stretches [frames, bins] in time, which leaves the pitch as it is."""
    if speed == 1 or not len(mel):
        return mel
    frames = max(1, int(len(mel) / speed))
    return torch.nn.functional.interpolate(mel.T[None], size=frames, mode="linear")[0].T
