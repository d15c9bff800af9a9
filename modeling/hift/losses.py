"""The terms of HiFT's losses. Each gives one value a row, so that a row's loss does not depend on its batch."""

import torch

from modeling.hift.discriminators import Features

_TPR_LIMIT = 0.04


def _scores(judged: list[Features]) -> list[torch.Tensor]:
    return [features[-1].float() for features in judged]


def least_squares_loss(judged: list[Features], target: float) -> torch.Tensor:
    """The target is 1 for audio that should pass as real, and 0 for audio that should not."""
    return torch.stack([(scores - target).square().mean(1) for scores in _scores(judged)]).sum(0)


def feature_matching_loss(real: list[Features], generated: list[Features]) -> torch.Tensor:
    """[rows]. The L1 distance between what the discriminators' layers make of the two."""
    distances = [
        (real_map - generated_map).abs().mean(1, dtype=torch.float32)
        for real_maps, generated_maps in zip(real, generated, strict=True)
        for real_map, generated_map in zip(real_maps, generated_maps, strict=True)
    ]
    return 2 * torch.stack(distances).sum(0)


def relativistic_loss(winner: list[Features], loser: list[Features]) -> torch.Tensor:
    """The truncated pointwise relativistic (TPR) loss: the winner should keep its typical lead everywhere."""
    pairs = zip(_scores(winner), _scores(loser), strict=True)
    return torch.stack([shortfall(winning - losing) for winning, losing in pairs]).sum(0)


def shortfall(lead: torch.Tensor) -> torch.Tensor:
    """From [rows, values] to [rows]: the mean squared distance from the row's median, of the values below it."""
    median = lead.sort(dim=1, stable=True).values[:, (lead.shape[1] - 1) // 2, None]
    is_below = lead < median
    squares = torch.where(is_below, (lead - median).square(), 0.0)
    return (squares.sum(1) / is_below.sum(1).clamp_min(1)).clamp_max(_TPR_LIMIT)
