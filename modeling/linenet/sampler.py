"""Chooses the candidates that the verifier trains on, for all images of a batch at once.

Every size follows from the labels and the settings, so the host never waits to hear how many were found.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeling.linenet.config import LineNetConfig, Sampling
from modeling.linenet.maps import Maps, Peaks, find_peaks, pair_support
from modeling.linenet.truths import MATCH_DISTANCE, is_near, pad_truths, pair_code, squared_distances

_PRIME = 2**31 - 1


@dataclass
class Candidates:
    segments: torch.Tensor
    """[images, slots, 2, 2]"""
    is_true: torch.Tensor
    is_real: torch.Tensor
    """[images, slots]: False where an image had too few candidates of a kind."""


def sample_batch(
    junction_maps: torch.Tensor,
    offsets: torch.Tensor,
    line_maps: torch.Tensor,
    truths: dict[str, Any],
    config: LineNetConfig,
) -> Candidates:
    """The collator's static sample and a dynamic one from the decoded junctions. `truths` is from `pad_truths`."""
    peaks = find_peaks(junction_maps, offsets, _peak_limits(truths, config))
    peak_count = peaks.cells.shape[1]
    pairs = torch.triu_indices(peak_count, peak_count, 1, device=peaks.cells.device).T

    # These are all [images, pairs].
    is_pair = peaks.is_real[:, pairs[:, 1]]  # real junctions come first, so the earlier one is real too
    is_true = _is_joined(peaks, pairs, truths["segments"]) & is_pair
    is_false = ~is_true & is_pair
    # Detection verifies only the pairs that the maps favour, so half of the free draws come from those.
    support = pair_support(line_maps, peaks.points, peaks.scores, pairs).masked_fill(~is_pair, -math.inf)
    is_favoured = _is_among_best(support, 4 * config.sampling.n_dyn_othr)
    random_keys = _random_keys(peaks, pairs, truths["seeds"])

    kinds = (
        is_true,
        is_false & _is_hard_negative(peaks, pairs, truths),
        is_false & is_favoured,
        is_false & ~is_favoured,
    )
    draws = []
    for is_eligible, count in zip(kinds, _draw_sizes(config.sampling, len(pairs)), strict=True):
        draw = random_keys.where(is_eligible, -1).topk(count)
        draws.append(draw)
        # A pair that was drawn cannot be drawn again.
        left = random_keys.gather(1, draw.indices).where(draw.values < 0, -1)
        random_keys = random_keys.scatter(1, draw.indices, left)
    chosen = torch.cat([draw.indices for draw in draws], dim=1)
    is_drawn = torch.cat([draw.values for draw in draws], dim=1) >= 0

    images = torch.arange(len(chosen), device=chosen.device)[:, None, None]
    return Candidates(
        segments=torch.cat([truths["static"], peaks.points[images, pairs[chosen]]], dim=1),
        is_true=torch.cat([truths["static_is_true"], is_true.gather(1, chosen)], dim=1),
        is_real=torch.cat([truths["static_is_real"], is_drawn], dim=1),
    )


def sample_candidates(maps: Maps, truth: dict[str, Any], config: LineNetConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """`sample_batch` for one image: its real candidates, and which of them are true."""
    sample = sample_batch(maps.junctions[None], maps.offsets[None], maps.lines[None], pad_truths([truth]), config)
    return sample.segments[sample.is_real], sample.is_true[sample.is_real]


def slots_per_image(truths: dict[str, Any], config: LineNetConfig) -> int:
    """The second size of what `sample_batch` gives."""
    pairs = math.comb(max(_peak_limits(truths, config)), 2)
    return truths["static"].shape[1] + sum(_draw_sizes(config.sampling, pairs))


def _peak_limits(truths: dict[str, Any], config: LineNetConfig) -> list[int]:
    most = min(config.detection.n_dyn_junc, math.prod(config.grid))
    return [min(2 * count + 2, most) for count in truths["junction_counts"]]


def _draw_sizes(sampling: Sampling, pairs: int) -> list[int]:
    """For true pairs, hard negatives, favoured other pairs and the rest."""
    favoured = sampling.n_dyn_othr // 2
    wanted = (sampling.n_dyn_posl, sampling.n_dyn_negl, favoured, sampling.n_dyn_othr - favoured)
    return [min(count, pairs) for count in wanted]


def _is_joined(peaks: Peaks, pairs: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
    """Whether some true segment has an end near each of the pair's junctions."""
    at_first_end = is_near(peaks.points, segments[:, :, 0]).float()  # [images, junctions, segments]
    at_second_end = is_near(peaks.points, segments[:, :, 1]).float()
    joined = at_first_end @ at_second_end.mT
    return (joined + joined.mT)[:, pairs[:, 0], pairs[:, 1]] > 0


def _is_among_best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """All that tie with the last of the best are included, since topk would choose among them by the row's length."""
    count = min(count, scores.shape[1])
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    return scores >= scores.topk(count, sorted=False).values.amin(1, keepdim=True)


def _is_hard_negative(peaks: Peaks, pairs: torch.Tensor, truths: dict[str, Any]) -> torch.Tensor:
    distances = squared_distances(peaks.points, truths["junctions"])
    # One more column stands for "no labelled junction is near".
    matches = nn.functional.pad(distances, (0, 1), value=MATCH_DISTANCE**2).argmin(2)
    codes = pair_code(*matches[:, pairs].aminmax(dim=2))
    listed = truths["negative_codes"]
    return listed.gather(1, torch.searchsorted(listed, codes)) == codes


def _random_keys(peaks: Peaks, pairs: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """A hash of the image's seed and the pair's two cells, so that no batch or device changes the sample."""
    keys = seeds[:, None]
    for addend in (peaks.cells[:, pairs[:, 0]], peaks.cells[:, pairs[:, 1]], 0):
        keys = (keys + addend) * 1_103_515_245 % _PRIME
        keys = keys ^ (keys >> 15)
    return keys
