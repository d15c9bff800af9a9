"""What tells the flow whose voice to make."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN, MEL_BINS, SPEAKER_WIDTH


@dataclass
class FlowPrompt:
    """The voice to speak in. The tokens and their mel may be empty."""

    speaker: torch.Tensor = field(default_factory=lambda: torch.zeros(SPEAKER_WIDTH))
    """[192]"""
    tokens: Sequence[int] = ()
    mel: torch.Tensor = field(default_factory=lambda: torch.zeros(0, MEL_BINS))
    """[2 * tokens, 80]"""

    @classmethod
    def aligned(cls, speaker: torch.Tensor, tokens: Sequence[int], mel: torch.Tensor) -> "FlowPrompt":
        """Trims the tokens and the mel of one clip to exactly two frames a token."""
        count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
        return cls(speaker, tokens[:count], mel[: FRAMES_PER_TOKEN * count])
