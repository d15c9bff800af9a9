"""The model's part of a decoding step as one compiled graph, which starts far fewer kernels than its modules would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from llm_training.generation.dynamic_cache import CachedCall
from trainyard import fast_paths
from trainyard.compiled import configure_compiler
from trainyard.fast_paths import COMPILED_DECODING

_TOLERANCE = 0.1  # in 16 bits, the rounding of all the layers adds up
GROUPED_SDPA = "trainyard_grouped_sdpa"


class CompiledCall:
    """Makes a `CachedCall` on a static cache. One graph serves every batch, and every copy of a model."""

    def __init__(self) -> None:
        configure_compiler()
        # With the whole call in one graph, a failure to compile comes before the cache has changed.
        self._compiled: Any = torch.compile(CachedCall.__call__, dynamic=True, fullgraph=True)
        self._is_checked = False

    def __call__(self, call: CachedCall, *arguments: Any) -> tuple[torch.Tensor, Any]:
        if fast_paths.is_on(COMPILED_DECODING) and not self._is_checked:
            self._is_checked = True
            self._check(call, *arguments)
        if fast_paths.is_on(COMPILED_DECODING):
            try:
                return self._compiled(call, *arguments)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                fast_paths.note_fault(COMPILED_DECODING, f"compiling failed: {fast_paths.describe(error)}")
                fast_paths.switch_off(COMPILED_DECODING)
        return call(*arguments)

    def _check(self, call: CachedCall, *arguments: Any) -> None:
        """Both ways write the same place of the cache, which the real call then writes once more."""
        lengths = [layer.cumulative_length for layer in arguments[-1].layers]
        lengths_before = [length.clone() for length in lengths]

        def logits_by(way: Callable[..., tuple[torch.Tensor, Any]]) -> torch.Tensor:
            try:
                return way(call, *arguments)[0].float()
            finally:
                torch._foreach_copy_(lengths, lengths_before)

        def trial() -> str | None:
            found = logits_by(self._compiled)
            expected = logits_by(CachedCall.__call__)
            share = (torch.dist(found, expected) / expected.norm()).item()
            if share <= _TOLERANCE or not expected.isfinite().all():
                return None
            return f"its logits differ from the plain path's by {share:.1%}"

        fast_paths.prove(COMPILED_DECODING, trial)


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
