"""`--rope_scaling`: stretches a model's rotary positions over a longer context."""

import copy
import math
from typing import Any, Literal

from trainyard.errors import UserError

RopeScaling = Literal["linear", "yarn", "llama3"]


def with_longer_context(config: Any, kind: RopeScaling, length: int) -> Any:
    """The factor is the least whole number with which `length` tokens fit. If they fit already, nothing changes."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None)
    context = getattr(text_config, "max_position_embeddings", None)
    if not rope or not context:
        raise UserError("--rope_scaling: this model has no rotary positions")
    if length <= context:
        return config
    rope = rope.get("full_attention", rope)  # A layer with a sliding window never sees far.
    if rope.get("rope_type", "default") != "default":
        raise UserError(f"--rope_scaling: this model's positions are scaled already, by {rope['rope_type']}")
    factor = math.ceil(length / context)
    rope.update(rope_type=kind, factor=float(factor))
    if kind != "linear":
        rope["original_max_position_embeddings"] = context
    if kind == "llama3":
        rope.update(low_freq_factor=1.0, high_freq_factor=4.0)
    text_config.max_position_embeddings = factor * context
    return config
