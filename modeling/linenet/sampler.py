"""Chooses the candidates that the verifier trains on, for all images of a batch at once.

Every size follows from the labels and the settings, so the host never waits to hear how many were found.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeling.linenet.config import LineNetConfig, Sampling
from modeling.linenet.maps import Peaks, find_peaks, pair_support
from modeling.linenet.truths import MATCH_DISTANCE, is_near, pair_code, squared_distances

_HASH_MULTIPLIER = 1_103_515_245
_HASH_MODULUS = 2**31 - 1
_NOT_ELIGIBLE = -1  # below every random key


@dataclass
class Candidates:
    segments: torch.Tensor
    """[images, slots, 2, 2]"""
    is_true: torch.Tensor
    """[images, slots]"""
    is_real: torch.Tensor
    """[images, slots]: False where an image had too few candidates of a kind."""


def sample_batch(
    junction_maps: torch.Tensor,
    offsets: torch.Tensor,
    line_maps: torch.Tensor,
    truths: dict[str, Any],
    config: LineNetConfig,
) -> Candidates:
    """Gives the collator's static sample, followed by a dynamic one from the junctions that the model has found.

    The maps are those of `Prediction.stacked_maps`, and `truths` is from `pad_truths`.
    """
    peaks = find_peaks(junction_maps, offsets, _peak_limits(truths, config))
    peak_count = peaks.cells.shape[1]
    pairs = torch.triu_indices(peak_count, peak_count, 1, device=peaks.cells.device).T  # [pairs, 2]

    # These are all [images, pairs].
    is_pair = peaks.is_real[:, pairs[:, 1]]  # real junctions come first, so the earlier one is real too
    is_true = _is_joined(peaks, pairs, truths["segments"]) & is_pair
    is_false = ~is_true & is_pair
    # Detection verifies only the pairs that the maps favour, so half of the free draws come from those.
    support = pair_support(line_maps, peaks.points, peaks.scores, pairs).masked_fill(~is_pair, -math.inf)
    is_favoured = _is_among_best(support, 4 * config.sampling.n_dyn_othr)
    random_keys = _random_keys(peaks, pairs, truths["seeds"])

    pools = [
        is_true,
        is_false & _is_hard_negative(peaks, pairs, truths),
        is_false & is_favoured,
        is_false & ~is_favoured,
    ]
    chosen, is_drawn = _draw_without_replacement(random_keys, pools, _draw_sizes(config.sampling, len(pairs)))

    images = torch.arange(len(chosen), device=chosen.device)[:, None, None]
    dynamic_segments = peaks.points[images, pairs[chosen]]  # [images, draws, 2, 2]
    return Candidates(
        segments=torch.cat([truths["static"], dynamic_segments], dim=1),
        is_true=torch.cat([truths["static_is_true"], is_true.gather(1, chosen)], dim=1),
        is_real=torch.cat([truths["static_is_real"], is_drawn], dim=1),
    )


def _draw_without_replacement(
    random_keys: torch.Tensor, pools: list[torch.Tensor], sizes: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws from each pool in turn the pairs with the highest keys. The keys and each pool are [images, pairs].

    Gives the indices of the pairs as [images, draws], and a mask that is False where a pool had run out.
    """
    draws = []
    for is_in_pool, size in zip(pools, sizes, strict=True):
        draw = random_keys.where(is_in_pool, _NOT_ELIGIBLE).topk(size)
        draws.append(draw)
        # A pair that was drawn gives up its key. One that only filled up the draw keeps it.
        is_filler = draw.values < 0
        remaining_keys = random_keys.gather(1, draw.indices).where(is_filler, _NOT_ELIGIBLE)
        random_keys = random_keys.scatter(1, draw.indices, remaining_keys)
    chosen = torch.cat([draw.indices for draw in draws], dim=1)
    is_drawn = torch.cat([draw.values for draw in draws], dim=1) >= 0
    return chosen, is_drawn


def slots_per_image(truths: dict[str, Any], config: LineNetConfig) -> int:
    """Gives the number of slots that `sample_batch` has for each image."""
    pairs = math.comb(max(_peak_limits(truths, config)), 2)
    return truths["static"].shape[1] + sum(_draw_sizes(config.sampling, pairs))


def _peak_limits(truths: dict[str, Any], config: LineNetConfig) -> list[int]:
    """As in L-CNN, an image may have about twice as many found junctions as labelled ones."""
    most = min(config.detection.n_dyn_junc, math.prod(config.grid))
    return [min(2 * count + 2, most) for count in truths["junction_counts"]]


def _draw_sizes(sampling: Sampling, pairs: int) -> list[int]:
    """Gives how many to draw of true pairs, hard negatives, favoured other pairs, and the rest."""
    favoured = sampling.n_dyn_othr // 2
    wanted = (sampling.n_dyn_posl, sampling.n_dyn_negl, favoured, sampling.n_dyn_othr - favoured)
    return [min(count, pairs) for count in wanted]


def _is_joined(peaks: Peaks, pairs: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
    """Says for [images, pairs] whether some true segment has an end near each of the pair's junctions."""
    at_first_end = is_near(peaks.points, segments[:, :, 0]).float()  # [images, junctions, segments]
    at_second_end = is_near(peaks.points, segments[:, :, 1]).float()
    joining_segments = at_first_end @ at_second_end.mT  # [images, junctions, junctions]
    in_either_direction = joining_segments + joining_segments.mT
    return in_either_direction[:, pairs[:, 0], pairs[:, 1]] > 0


def _is_among_best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """All that tie with the last of the best are included, since topk would choose among them by the row's length."""
    count = min(count, scores.shape[1])
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    threshold = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
    return scores >= threshold


def _is_hard_negative(peaks: Peaks, pairs: torch.Tensor, truths: dict[str, Any]) -> torch.Tensor:
    """Says for [images, pairs] whether the labelled junctions at a pair's ends are a listed hard negative."""
    distances = squared_distances(peaks.points, truths["junctions"])  # [images, found, labelled]
    # One more column stands for "no labelled junction is near".
    nearest_labelled = nn.functional.pad(distances, (0, 1), value=MATCH_DISTANCE**2).argmin(2)
    lower, higher = nearest_labelled[:, pairs].aminmax(dim=2)
    codes = pair_code(lower, higher)
    negative_codes = truths["negative_codes"]  # [images, negatives], ascending
    positions = torch.searchsorted(negative_codes, codes)
    return negative_codes.gather(1, positions) == codes


def _random_keys(peaks: Peaks, pairs: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """Gives [images, pairs] by hashing an image's seed with a pair's two cells.

    A random generator's numbers would depend on the batch and the device, and so would the sample.
    """
    keys = _mix(seeds[:, None] + peaks.cells[:, pairs[:, 0]])
    keys = _mix(keys + peaks.cells[:, pairs[:, 1]])
    return _mix(keys)


def _mix(keys: torch.Tensor) -> torch.Tensor:
    keys = keys * _HASH_MULTIPLIER % _HASH_MODULUS
    return keys ^ (keys >> 15)
