"""Causal attention over sequences laid end to end, for any transformers decoder with `attn_implementation=PACKED`."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

PACKED = "trainyard_packed"
# The kernel shares key heads among queries in any case. Newer versions of torch want to be told so.
_SHARED_HEADS: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass
class Packing:
    """Passed to the decoder as `packing=`. The lengths are kept on the host too, so that no layer waits for a GPU."""

    lengths: list[int]
    longest: int
    """Apart from the list, since compiled code that reads a list only fits lists of that length."""
    boundaries: torch.Tensor
    shared: tuple[torch.Tensor, torch.Tensor] | None = None
    """From `share_prefixes`, if the decoder gets a common opening only once. Attention still sees whole sequences."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), max(lengths), boundaries.to(device, non_blocking=True))


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens two rows open alike with."""
    reach = min(len(first), len(second))
    return int(np.append(first[:reach] == second[:reach], False).argmin())


def share_prefixes(rows: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows that open alike, as with one system prompt, have the same states there in a causal model.

    Returns the positions to compute, and for every position the index of the one among them that stands for it.
    """
    starts = [0, *itertools.accumulate(map(len, rows))]
    original = np.arange(starts[-1])
    for before, row in itertools.pairwise(sorted(range(len(rows)), key=lambda row: rows[row].tobytes())):
        common = common_length(rows[before], rows[row])
        original[starts[row] : starts[row] + common] = original[starts[before] : starts[before] + common]
    distinct, stand_ins = np.unique(original, return_inverse=True)
    return torch.from_numpy(distinct), torch.from_numpy(stand_ins)


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    packing: Packing | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width].

    Without a packing, each row of the batch is one sequence: a whole one, or one new token after cached ones.
    """
    if attention_mask is not None or settings.get("s_aux") is not None:
        raise NotImplementedError("packed attention takes no masks, biases or sinks")
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotation leaves them in fp32
    attend = partial(_attend, dropout=dropout, scaling=scaling, window=sliding_window, softcap=softcap)
    if packing is None:
        if query.shape[2] not in (1, key.shape[2]):
            raise NotImplementedError("after a cached prefix, tokens must come one at a time")
        return attend(query, key, value), None
    if shared := packing.shared:
        query, key, value = (
            tensor[0].transpose(0, 1).index_select(0, shared[1]).transpose(0, 1)[None] for tensor in (query, key, value)
        )
    if not softcap and value.shape[-1] == query.shape[-1] and _has_flash_kernel(query, dropout):
        attended = _attend_with_flash(query, key, value, scaling, packing, sliding_window)
    else:
        attended = _attend_to_each(attend, query, key, value, packing)
    return attended[0].index_select(0, shared[0])[None] if shared else attended, None


@torch.compiler.disable
def _attend_to_each(
    attend: Callable[..., torch.Tensor], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing
) -> torch.Tensor:
    sequences = zip(*(tensor.split(packing.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([attend(q, k, v) for q, k, v in sequences], dim=1)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    scaling: float | None,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    queries, keys = query.shape[2], key.shape[2]
    visible = None
    if softcap or (window and window < keys):
        visible = query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        visible = visible.triu(keys - queries - window + 1) if window else visible
    # On CUDA only the flash kernel shares key heads; the others would fall back to the slow path.
    if query.is_cuda or softcap:
        key, value = _with_all_heads(key, query), _with_all_heads(value, query)
    if softcap and visible is not None:  # no fused kernel of torch's has a cap
        scores = softcap * torch.tanh(query @ key.mT * ((scaling or query.shape[-1] ** -0.5) / softcap))
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        return (nn.functional.dropout(shares, dropout) @ value).transpose(1, 2)
    is_causal = visible is None and queries > 1
    attended = nn.functional.scaled_dot_product_attention(
        query, key, value, visible, dropout, is_causal, scale=scaling, enable_gqa=not query.is_cuda
    )
    return attended.transpose(1, 2)


def _with_all_heads(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared if repeats == 1 else shared.repeat_interleave(repeats, dim=1)


def _has_flash_kernel(query: torch.Tensor, dropout: float) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and dropout == 0
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= 128
        and torch.version.hip is None
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _attend_with_flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float | None,
    packing: Packing,
    window: int | None,
) -> torch.Tensor:
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    boundaries, longest = packing.boundaries, packing.longest
    reach = (window - 1 if window else -1, 0)  # the kernel ignores a window that is wider than every sequence
    attended: Any = varlen_attn(
        q, k, v, boundaries, boundaries, longest, longest, scale=scaling, window_size=reach, **_SHARED_HEADS
    )
    return attended[None]


AttentionInterface.register(PACKED, packed_attention)
