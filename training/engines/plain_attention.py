"""The plain twin of the fused kernels behind torch's `scaled_dot_product_attention`.

It takes that function's place while they are examined or off, and so serves our models and transformers' alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from trainyard import fast_paths
from trainyard.comparing import compare

_QUERIES_AT_A_TIME = 128
_CALLS_TO_COMPARE = 32  # of each kind. Attention by row makes thousands of calls
_fused_attention = nn.functional.scaled_dot_product_attention
_compared_calls: dict[Any, int] = {}


@contextmanager
def standing_in() -> Iterator[None]:
    """Inside the block, and after it if the fused kernels are off by then."""
    _compared_calls.clear()
    nn.functional.scaled_dot_product_attention = _attention
    try:
        yield
    finally:
        stand_in_if_off()


def stand_in_if_off() -> None:
    is_on = fast_paths.is_on(fast_paths.FUSED_ATTENTION)
    nn.functional.scaled_dot_product_attention = _fused_attention if is_on else _attention


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    settings: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not query.is_cuda or fast_paths.is_on(fast_paths.FUSED_ATTENTION):
        return _fused_attention(query, key, value, attn_mask, dropout_p, **settings)
    if fast_paths.is_examined(fast_paths.FUSED_ATTENTION):
        # These decide which kernel torch takes.
        kind = (query.dtype, query.shape[-1], query.requires_grad, attn_mask is None, is_causal)
        _compared_calls[kind] = _compared_calls.get(kind, 0) + 1
        if _compared_calls[kind] <= _CALLS_TO_COMPARE:
            fused = partial(_fused_attention, **settings)
            plain = partial(plain_attention, **settings)
            compare(fast_paths.FUSED_ATTENTION, fused, plain, query, key, value, attn_mask)
    return plain_attention(query, key, value, attn_mask, dropout_p, **settings)


@torch.compiler.disable
def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> torch.Tensor:
    """The formula, for a few queries at a time. The backward pass computes it again, so memory grows linearly."""

    def attend(first: int, queries: torch.Tensor, visible: torch.Tensor | None) -> torch.Tensor:
        if is_causal:
            visible = queries.new_ones(queries.shape[-2], key.shape[-2], dtype=torch.bool).tril(first)
        with sdpa_kernel(SDPBackend.MATH):
            return _fused_attention(queries, key, value, visible, dropout_p, **settings)

    count = query.shape[-2]
    if mask is not None:
        mask = mask.expand(*mask.shape[:-2], count, key.shape[-2])
    pieces = []
    for first in range(0, max(count, 1), _QUERIES_AT_A_TIME):
        these = slice(first, first + _QUERIES_AT_A_TIME)
        inputs = (first, query[..., these, :], None if mask is None else mask[..., these, :])
        pieces.append(checkpoint(attend, *inputs, use_reentrant=False) if torch.is_grad_enabled() else attend(*inputs))
    return torch.cat(pieces, dim=-2)
