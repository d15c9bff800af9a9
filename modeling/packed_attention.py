"""Causal attention over sequences laid end to end, for any transformers decoder with `attn_implementation=PACKED`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

PACKED = "trainyard_packed"


@dataclass
class Packing:
    """Passed to the decoder as `packing=`. The lengths are kept on the host too, so that no layer waits for a GPU."""

    lengths: list[int]
    boundaries: torch.Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), boundaries.to(device, non_blocking=True))


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    packing: Packing | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width].

    Without a packing, each row of the batch is one sequence: a whole one, or one new token after cached ones.
    """
    if any(settings.get(name) is not None for name in ("sliding_window", "softcap")):
        raise NotImplementedError("packed attention has no sliding window or soft cap")
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, the rotation leaves them in fp32
    if packing is None:
        if query.shape[2] not in (1, key.shape[2]):
            raise NotImplementedError("after a cached prefix, tokens must come one at a time")
        return _attend(query, key, value, dropout, scaling), None
    if _has_flash_kernel(query, dropout):
        return _attend_with_flash(query, key, value, scaling, packing), None
    sequences = zip(*(tensor.split(packing.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, dropout, scaling) for q, k, v in sequences], dim=1), None


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scaling: float | None
) -> torch.Tensor:
    if query.is_cuda:  # only the flash kernel shares key heads; the others would fall back to the slow path
        key, value = _with_all_heads(key, query), _with_all_heads(value, query)
    attended = nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=query.shape[2] > 1, scale=scaling, enable_gqa=not query.is_cuda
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
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float | None, packing: Packing
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (_with_all_heads(tensor, query)[0].transpose(0, 1) for tensor in (query, key, value))
    boundaries, longest = packing.boundaries, max(packing.lengths)
    attended: Any = varlen_attn(q, k, v, boundaries, boundaries, longest, longest, scale=scaling, window_size=(-1, 0))
    return attended[None]


AttentionInterface.register(PACKED, packed_attention)
