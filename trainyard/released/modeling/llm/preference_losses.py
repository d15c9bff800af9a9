import torch

from modeling.llm.preference_losses import LossType, dpo_loss, kto_loss, orpo_loss, reward_model_loss


def gap(pairs: torch.Tensor) -> torch.Tensor:
    return pairs[:, 0] - pairs[:, 1]


def contrast(
    scores: torch.Tensor, beta: float, loss_type: LossType, smoothing: float, margin: float = 0.0
) -> torch.Tensor:
    return dpo_loss(scores[:, 0], scores[:, 1], beta, loss_type, smoothing, margin)


def odds_ratio(means: torch.Tensor, beta: float) -> torch.Tensor:
    return orpo_loss(means[:, 0], means[:, 1], beta)


def prospect(
    log_ratios: torch.Tensor,
    is_good: torch.Tensor,
    reference_point: float,
    beta: float,
    good_weight: float,
    bad_weight: float,
) -> torch.Tensor:
    return kto_loss(log_ratios, is_good, reference_point, beta, good_weight, bad_weight)


def bradley_terry(rewards: torch.Tensor, margins: torch.Tensor, centering: float) -> torch.Tensor:
    return reward_model_loss(rewards[:, 0], rewards[:, 1], margins, centering)
