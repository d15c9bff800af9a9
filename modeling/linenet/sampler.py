"""Chooses the candidates that the verifier trains on, for one image."""

from typing import Any

import torch

from modeling.linenet.config import LineNetConfig
from modeling.linenet.maps import Junctions, Maps, all_pairs

_MATCH_DISTANCE = 1.5
_PRIME = 2**31 - 1


def sample_candidates(maps: Maps, truth: dict[str, Any], config: LineNetConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """The collator's static sample and a dynamic one from the decoded junctions, and which of them are true."""
    junctions = maps.peaks(min(2 * len(truth["junctions"]) + 2, config.detection.n_dyn_junc))
    pairs, sizes = all_pairs(junctions), config.sampling
    luck = _luck(junctions, pairs, truth["seed"])

    at_ends = _near(junctions.points, truth["segments"]).float()
    joined = at_ends[..., 0] @ at_ends[..., 1].T
    is_true = (joined + joined.T)[pairs[:, 0], pairs[:, 1]] > 0
    # Detection verifies only the pairs that the maps favour, so half of the free draws come from those.
    favoured = torch.zeros_like(is_true)
    favoured[maps.support(junctions, pairs).topk(min(4 * sizes.n_dyn_othr, len(pairs)), sorted=False).indices] = True
    chosen = torch.zeros_like(is_true)
    for eligible, count in (
        (is_true, sizes.n_dyn_posl),
        (_is_hard_negative(junctions, pairs, truth) & ~is_true, sizes.n_dyn_negl),
        (favoured & ~is_true, sizes.n_dyn_othr // 2),
        (~favoured & ~is_true, sizes.n_dyn_othr - sizes.n_dyn_othr // 2),
    ):
        drawn = luck.where(eligible & ~chosen, -1).topk(min(count, len(pairs)), sorted=False)
        chosen[drawn.indices[drawn.values >= 0]] = True

    static = _near(truth["static"], truth["segments"])  # a hard negative may lie on a true segment
    static_is_true = (static[:, 0] & static[:, 1].flip(-1)).flatten(1).any(1)
    return torch.cat([truth["static"], junctions.points[pairs[chosen]]]), torch.cat([static_is_true, is_true[chosen]])


def _near(points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """[..., segments, 2]: whether each point is at each end."""
    return (points[..., None, None, :] - others).square().sum(-1) < _MATCH_DISTANCE**2


def _is_hard_negative(junctions: Junctions, pairs: torch.Tensor, truth: dict[str, Any]) -> torch.Tensor:
    count = len(truth["junctions"])
    distances = (junctions.points[:, None] - truth["junctions"]).norm(dim=2)
    matches = torch.nn.functional.pad(distances, (0, 1), value=_MATCH_DISTANCE).argmin(1)  # the last is "none"
    first, second = matches[pairs].sort(dim=1).values.T
    return torch.isin(first * (count + 1) + second, truth["negatives"][:, 0] * (count + 1) + truth["negatives"][:, 1])


def _luck(junctions: Junctions, pairs: torch.Tensor, seed: int) -> torch.Tensor:
    """A random number for each pair that follows from its two cells, so no layout changes the sample."""
    mixed = torch.full((len(pairs),), seed, device=pairs.device)
    for cells in (*junctions.cells[pairs].T, 0):
        mixed = (mixed + cells) * 1_103_515_245 % _PRIME
        mixed = mixed ^ (mixed >> 15)
    return mixed
