"""The settings that define a CosyVoice2 language model."""

from dataclasses import dataclass, field
from typing import Any

CODES_PER_SECOND = 25
OFFICIAL_CODES = 3**8
FROM_DATA = "data"
OFFICIAL_TOKENIZER = "speech_tokenizer_v2"
BUILT_IN_CODEC = "built_in"


@dataclass
class Sampling:
    """Repetition-aware sampling, under upstream's names."""

    top_p: float = 0.8
    top_k: int = 25
    win_size: int = 10
    tau_r: float = 0.1


@dataclass
class CosyVoiceConfig:
    backbone: dict[str, Any]
    """A Qwen2 `config.json`."""
    speech_token_size: int = OFFICIAL_CODES
    speech_tokenizer: str = OFFICIAL_TOKENIZER
    """What gives the codes their meaning: one of the three names above, then `:checksum` if that is known."""
    mix_ratio: tuple[int, int] = (5, 15)
    """Text and speech tokens in one bistream block."""
    speech_per_text_token: tuple[float, float] = (2, 20)
    """The least and the most that generation makes."""
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def speech_tokenizer_kind(self) -> str:
        return self.speech_tokenizer.partition(":")[0]

    @property
    def end_token(self) -> int:
        return self.speech_token_size

    @property
    def fill_token(self) -> int:
        """Asks for more text, in the bistream layout."""
        return self.speech_token_size + 2

    @property
    def speech_vocabulary(self) -> int:
        return self.speech_token_size + 3
