"""Utterances laid end to end as [positions, channels], so that no matrix product is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from modeling.host_values import to_device

_ALIGNMENT = 16  # the fused attention kernel wants the lines of a mask this many values apart


class StreamCache:
    """What the layers keep from the earlier pieces of a stream, so that they compute each position only once."""

    def __init__(self, first: int, last: int) -> None:
        """Attention keeps the `first` positions, which hold the prompt's voice, and the `last` ones."""
        self._first = first
        self._last = last
        self._kept: dict[nn.Module, torch.Tensor] = {}

    def before_convolution(self, layer: nn.Module, new: torch.Tensor, reach: int) -> torch.Tensor:
        """Puts the `reach` positions that came before in front of [rows, positions, channels]."""
        earlier = self._kept.get(layer)
        if earlier is None:
            earlier = new.new_zeros(len(new), reach, new.shape[2])
        joined = torch.cat([earlier, new], dim=1)
        self._kept[layer] = joined[:, joined.shape[1] - reach :].clone()
        return joined

    def before_attention(self, layer: nn.Module, new: torch.Tensor) -> torch.Tensor:
        """Puts the earlier keys and values in front of [rows, positions, channels]."""
        joined = torch.cat([self._kept[layer], new], dim=1) if layer in self._kept else new
        if joined.shape[1] > self._first + self._last:
            self._kept[layer] = torch.cat([joined[:, : self._first], joined[:, -self._last :]], dim=1)
        else:
            self._kept[layer] = joined
        return joined


@dataclass
class Rows:
    """Says where each utterance lies. Convolutions and attention pad their input for a moment with its help."""

    row_of_position: torch.Tensor
    """[positions]"""
    position_of_cell: torch.Tensor
    """[rows, longest]. A cell of padding holds the number of positions, where `pad` puts a zero."""
    cell_of_position: torch.Tensor
    """[positions]. An index into the flattened cells."""
    mask: torch.Tensor
    """[rows, 1, longest, longest]: 0 where a query sees a key, and else -inf.

    All layers share it. Of a boolean one, or one of another dtype or with odd strides, each would keep its own copy.
    """
    cache: StreamCache | None = None
    """With a cache, all rows are equally long, and they start at the edge of a chunk."""

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        streaming: Sequence[bool],
        chunk: int,
        device: torch.device,
        dtype: torch.dtype,
        cache: StreamCache | None,
    ) -> "Rows":
        """`dtype` is the one that attention computes in."""
        longest = max(lengths)
        steps = np.arange(longest)
        ends = np.array(lengths)[:, None]
        is_filled = steps < ends  # [rows, longest]
        position_of_cell = np.full(is_filled.shape, sum(lengths))
        position_of_cell[is_filled] = np.arange(sum(lengths))

        chunk_ends = (steps // chunk + 1) * chunk
        visible_keys = np.where(np.array(streaming)[:, None], np.minimum(chunk_ends, ends), ends)  # [rows, longest]
        keys = torch.arange(longest + -longest % _ALIGNMENT, device=device)
        is_hidden = keys >= to_device(visible_keys, device)[:, None, :, None]
        mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
        return cls(
            row_of_position=to_device(np.repeat(np.arange(len(lengths)), lengths), device),
            position_of_cell=to_device(position_of_cell, device),
            cell_of_position=to_device(np.flatnonzero(is_filled), device),
            mask=mask[..., :longest],
            cache=cache,
        )

    def pad(self, packed: torch.Tensor) -> torch.Tensor:
        """From [positions, channels] to [rows, longest, channels], with zeros after each row."""
        with_zero = nn.functional.pad(packed, (0, 0, 0, 1))
        return with_zero.index_select(0, self.position_of_cell.flatten()).unflatten(0, self.position_of_cell.shape)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """From [rows, longest, channels] to [positions, channels]."""
        return padded.flatten(0, 1).index_select(0, self.cell_of_position)

    def spread(self, per_row: torch.Tensor) -> torch.Tensor:
        """From [rows, channels] to [positions, channels]. It is fp32, since the gradient adds up many positions."""
        return per_row.float().index_select(0, self.row_of_position)

    def mask_among(self, keys: int) -> torch.Tensor:
        """[rows, 1, longest, keys]. The cached keys come first, and every query sees them."""
        if self.cache is None:
            return self.mask
        return nn.functional.pad(self.mask, (keys - self.mask.shape[-1], 0))
