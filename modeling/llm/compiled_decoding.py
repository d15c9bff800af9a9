"""The model's part of a decoding step as one compiled graph, which starts far fewer kernels than its modules would."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from modeling.llm.rollout import CachedCall

logger = logging.getLogger(__name__)
GROUPED_SDPA = "trainyard_grouped_sdpa"


class CompiledCall:
    """Makes a `CachedCall` on a static cache. One graph serves every batch, and every copy of a model."""

    def __init__(self) -> None:
        # With the whole call in one graph, a failure comes before the cache has changed.
        self._compiled: Any = torch.compile(CachedCall.__call__, dynamic=True, fullgraph=True)

    def __call__(self, call: CachedCall, *arguments: Any) -> tuple[torch.Tensor, Any]:
        if self._compiled:
            try:
                return self._compiled(call, *arguments)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                cause = str(error).partition("\n")[0]
                logger.warning("Rollouts go on uncompiled, and more slowly, since compiling them failed: %s", cause)
                self._compiled = None
        return call(*arguments)


def _grouped_sdpa(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' `sdpa`, which would copy the whole cache for each query head when it is compiled.

    The heads that share a key head stand in for a sequence of queries here. Gives [rows, 1, heads, width].
    """
    rows, heads, queries, width = query.shape
    has_own_scores = settings.get("position_bias") is not None
    if queries > 1 or attention_mask is None or attention_mask.shape[1] > 1 or has_own_scores:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    scale = settings.get("scaling")
    attended = nn.functional.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=scale)
    return attended.reshape(rows, 1, heads, -1), None


AttentionInterface.register(GROUPED_SDPA, _grouped_sdpa)
AttentionMaskInterface.register(GROUPED_SDPA, sdpa_mask)
