"""The arithmetic that training a transformer decoder needs, which `mfu` sets against a GPU's peak."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class DecoderFlops:
    """Counts forward and backward once each, as is usual for MFU: recomputation adds nothing."""

    per_token: float
    per_target: float
    per_attended_pair: float
    """For one query and one key that it sees, over all layers."""

    @classmethod
    def of(cls, blocks: nn.Module, head: nn.Module, config: Any) -> "DecoderFlops":
        """Call this before ZeRO-3 has sharded the parameters, which hides their shapes."""
        heads = getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        # Two products (scores, and their sum over values) of 2 operations a multiply-add, and twice that backward.
        per_attended_pair = 2 * 2 * 3 * heads * head_width * config.num_hidden_layers
        return cls(_matrix_flops(blocks, config), _matrix_flops(head, config), per_attended_pair)

    def __call__(self, batch: Mapping[str, Any]) -> float:
        """For a packed batch, with the `lengths` of its rows and its `scored` positions."""
        tokens = sum(batch["lengths"])
        attended_pairs = sum(length * (length + 1) // 2 for length in batch["lengths"])
        targets = len(batch["scored"])
        return self.per_token * tokens + self.per_target * targets + self.per_attended_pair * attended_pairs


def _matrix_flops(module: nn.Module, config: Any) -> float:
    """For one position: 2 operations a weight forward, 2 for the input's gradient, and 2 for its own if it trains."""
    flops = 0.0
    for name, parameter in module.named_parameters():
        if parameter.ndim < 2:
            continue
        quantized = getattr(parameter, "quant_state", None)  # bitsandbytes packs two weights into a byte
        weights = quantized.shape.numel() if quantized else parameter.numel()
        if ".experts." in name:
            weights *= _share_of_experts_used(config)
        flops += weights * (6 if parameter.requires_grad else 4)
    return flops


def _share_of_experts_used(config: Any) -> float:
    for name in ("num_local_experts", "num_experts", "n_routed_experts"):
        experts = getattr(config, name, None)
        if experts:
            return getattr(config, "num_experts_per_tok", experts) / experts
    return 1.0
