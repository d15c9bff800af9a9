"""Other trainers name a chat template after its family of models. Here such a name means the tokenizer's own."""

import re
from pathlib import Path
from typing import Any

from trainyard.errors import UserError

# The names, and a piece of text that every template of that family has.
_FAMILIES = {
    r"llama3.*|mllama": "<|start_header_id|>",
    r"llama4": "<|header_start|>",
    r"llama2?|mi[sx]tral.*|ministral.*|pixtral": "[INST]",
    r"qwen.*|qwq.*|yi|smollm.*|intern.*": "<|im_start|>",
    r"smolvlm.*|idefics.*": "<end_of_utterance>",
    r"gemma[23]?n?(_text|_vision)?": "<start_of_turn>",
    r"phi3?|zephyr|(chat)?glm.*": "<|assistant|>",
    r"phi4": "<|im_sep|>",
    r"deepseek.*": "Assistant",
    r"cohere|c4ai": "<|START_OF_TURN_TOKEN|>",
    r"granite.*": "<|start_of_role|>",
    r"gpt_oss": "<|channel|>",
}


def is_own_family(name: str, tokenizer: Any) -> bool:
    """False for a name that is no family's. The family of another model than this one is an error."""
    markers = [marker for names, marker in _FAMILIES.items() if re.fullmatch(names, name.lower())]
    if not markers or Path(name).is_file() or re.search(r"[./]", name):
        return False
    if markers[0] not in str(tokenizer.chat_template or ""):
        has = "has another template" if tokenizer.chat_template else "has no chat template"
        raise UserError(
            f"--template {name} means the tokenizer's own template for models of that family, and this tokenizer "
            f"{has}. Leave the option out, or give plain, chatml or a Jinja file"
        )
    return True
