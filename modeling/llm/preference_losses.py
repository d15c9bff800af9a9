"""The losses of the offline alignment methods, one value for each pair or answer.

S is the sum of an answer's token log-probabilities, and M their mean. Tensors of pairs are [pairs, 2], chosen first.
"""

from typing import Literal

import torch
from torch.nn.functional import logsigmoid

LossType = Literal["sigmoid", "hinge", "ipo"]


def gap(pairs: torch.Tensor) -> torch.Tensor:
    return pairs[:, 0] - pairs[:, 1]


def contrast(
    scores: torch.Tensor, beta: float, loss_type: LossType, smoothing: float, margin: float = 0.0
) -> torch.Tensor:
    """Pushes the chosen answer's score above the rejected one's.

    DPO (arXiv 2305.18290) scores S - S_ref. CPO (2401.08417) scores S. SimPO (2405.14734) scores M,
    and has a margin. The hinge is SLiC's. IPO (2310.12036) takes scores per token.
    """
    if loss_type == "ipo":
        return (gap(scores) - 1 / (2 * beta)).square()
    lead = beta * gap(scores) - margin
    if loss_type == "hinge":
        return (1 - lead).relu()
    return -(1 - smoothing) * logsigmoid(lead) - smoothing * logsigmoid(-lead)


def odds_ratio(means: torch.Tensor, beta: float) -> torch.Tensor:
    """ORPO (arXiv 2403.07691), with odds of exp(M) / (1 - exp(M)). The chosen answer's NLL is added to it."""
    means = means.clamp(max=-1e-7)  # an answer that is certain would have infinite odds
    return -beta * logsigmoid(gap(means - torch.log(-means.expm1())))


def prospect(
    log_ratios: torch.Tensor,
    is_good: torch.Tensor,
    reference_point: float,
    beta: float,
    good_weight: float,
    bad_weight: float,
) -> torch.Tensor:
    """KTO (arXiv 2402.01306), on S - S_ref of single answers."""
    lead = beta * (log_ratios - reference_point)
    return torch.where(is_good, good_weight * torch.sigmoid(-lead), bad_weight * torch.sigmoid(lead))


def bradley_terry(rewards: torch.Tensor, margins: torch.Tensor, centering: float) -> torch.Tensor:
    """A reward model's loss. The second term keeps rewards near zero."""
    return -logsigmoid(gap(rewards) - margins) + centering * rewards.sum(1).square()
