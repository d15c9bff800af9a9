"""The labelled junctions and segments of a batch, padded into a few tensors. Points are (x, y) in cells."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

MATCH_DISTANCE = 1.5
"""A point matches a labelled junction that is fewer cells away than this."""
_FAR_AWAY = -1e4
_CODE_BASE = 2**30


def pad_truths(truths: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Joins the collator's truths of single images. Points that only fill up a row match nothing."""

    def padded(rows: list[torch.Tensor], value: float) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value)

    static_is_true = [_lies_on_a_segment(truth["static"], truth["segments"]) for truth in truths]
    # Each list ends in a code above all pairs, so that a search in it always lands on an entry.
    last_code = _CODE_BASE**2
    codes = []
    for truth in truths:
        lower, higher = truth["negatives"].T
        ascending = pair_code(lower, higher).sort().values
        codes.append(torch.cat([ascending, ascending.new_full((1,), last_code)]))
    return {
        "junction_counts": [len(truth["junctions"]) for truth in truths],
        "segment_counts": [len(truth["segments"]) for truth in truths],
        "junctions": padded([truth["junctions"] for truth in truths], _FAR_AWAY),  # [images, junctions, 2]
        "segments": padded([truth["segments"] for truth in truths], _FAR_AWAY),  # [images, segments, 2, 2]
        "static": padded([truth["static"] for truth in truths], 0),  # [images, static candidates, 2, 2]
        "static_is_true": padded(static_is_true, False),
        "static_is_real": padded([torch.ones_like(row) for row in static_is_true], False),
        "negative_codes": padded(codes, last_code),
        "seeds": codes[0].new_tensor([truth["seed"] for truth in truths]),
    }


def padded_truths_of(batch: dict[str, Any]) -> dict[str, Any]:
    return batch["padded_truths"] if "padded_truths" in batch else pad_truths(batch["truths"])


def pair_code(lower: torch.Tensor, higher: torch.Tensor) -> torch.Tensor:
    """Gives one number for a pair of indices of junctions."""
    return lower * _CODE_BASE + higher


def squared_distances(points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """From [..., n, 2] and [..., m, 2] to [..., n, m]."""
    across = points[..., :, None, 0] - others[..., None, :, 0]
    down = points[..., :, None, 1] - others[..., None, :, 1]
    return across.square_().add_(down.square_())


def is_near(points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return squared_distances(points, others) < MATCH_DISTANCE**2


def _lies_on_a_segment(candidates: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
    """Says which candidates are true. Even a hard negative may be, where two labelled junctions are close together."""
    both_ways = torch.cat([segments, segments.flip(1)])
    starts_match = is_near(candidates[:, 0], both_ways[:, 0])  # [candidates, 2 * segments]
    ends_match = is_near(candidates[:, 1], both_ways[:, 1])
    return (starts_match & ends_match).any(1)
