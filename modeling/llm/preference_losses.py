"""The losses of the offline alignment methods. Every tensor is [pairs], or [answers] for KTO.

An answer's "logps" is the sum of its tokens' log-probabilities. Its "logratio" is that less the reference model's.
"""

from typing import Literal

import torch
from torch.nn.functional import logsigmoid

LossType = Literal["sigmoid", "hinge", "ipo"]


def dpo_loss(
    chosen_logratios: torch.Tensor,
    rejected_logratios: torch.Tensor,
    beta: float,
    loss_type: LossType = "sigmoid",
    label_smoothing: float = 0.0,
    margin: float = 0.0,
) -> torch.Tensor:
    """DPO (arXiv 2305.18290), with the hinge of SLiC and the squared loss of IPO (2310.12036) as variants.

    CPO (2401.08417) and SimPO (2405.14734) use the same loss on log-probabilities, without a reference.
    """
    difference = chosen_logratios - rejected_logratios
    if loss_type == "ipo":
        return (difference - 1 / (2 * beta)).square()
    logits = beta * difference - margin
    if loss_type == "hinge":
        return (1 - logits).relu()
    return -(1 - label_smoothing) * logsigmoid(logits) - label_smoothing * logsigmoid(-logits)


def orpo_loss(chosen_mean_logps: torch.Tensor, rejected_mean_logps: torch.Tensor, beta: float) -> torch.Tensor:
    """The odds-ratio term of ORPO (arXiv 2403.07691). The script adds the chosen answer's cross-entropy to it."""
    return -beta * logsigmoid(_log_odds(chosen_mean_logps) - _log_odds(rejected_mean_logps))


def _log_odds(logps: torch.Tensor) -> torch.Tensor:
    logps = logps.clamp(max=-1e-7)  # An answer that is certain would have infinite odds.
    return logps - torch.log(-logps.expm1())


def kto_loss(
    logratios: torch.Tensor,
    is_desirable: torch.Tensor,
    kl: float,
    beta: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> torch.Tensor:
    """KTO (arXiv 2402.01306). `kl` is the reference point, from which gains and losses are measured."""
    logits = beta * (logratios - kl)
    desirable_losses = desirable_weight * torch.sigmoid(-logits)
    undesirable_losses = undesirable_weight * torch.sigmoid(logits)
    return torch.where(is_desirable, desirable_losses, undesirable_losses)


def reward_model_loss(
    chosen_rewards: torch.Tensor, rejected_rewards: torch.Tensor, margins: torch.Tensor, centering: float
) -> torch.Tensor:
    """The Bradley-Terry loss, with a term that keeps the rewards near zero."""
    ranking_losses = -logsigmoid(chosen_rewards - rejected_rewards - margins)
    return ranking_losses + centering * (chosen_rewards + rejected_rewards).square()
