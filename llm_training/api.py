"""What every script that trains a language model imports. GRPO and PPO also import `generation/api.py`."""

from llm_training.data import TextData, load_data
from llm_training.options import LanguageModelOptions
from llm_training.policy import Policy
from llm_training.sources import Sources, open_sources
from modeling.llm.forward import by_row
from modeling.llm.language_model import LanguageModel

__all__ = [
    "LanguageModel",
    "LanguageModelOptions",
    "Policy",
    "Sources",
    "TextData",
    "by_row",
    "load_data",
    "open_sources",
]
