"""The mathematics of GRPO (arXiv 2402.03300) and PPO (1707.06347). Losses have one value for each token."""

import torch


def group_advantages(rewards: torch.Tensor, scale: bool) -> torch.Tensor:
    """GRPO, for [prompts, completions]: each reward against the others of its prompt."""
    centred = rewards - rewards.mean(1, keepdim=True)
    return centred / (rewards.std(1, keepdim=True) + 1e-4) if scale else centred


def generalized_advantages(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """GAE (arXiv 1506.02438), for [completions, tokens] with zeros after each completion's end."""
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def clipped_policy_loss(
    log_probs: torch.Tensor, old_log_probs: torch.Tensor, advantages: torch.Tensor, below: float, above: float
) -> torch.Tensor:
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - below, 1 + above) * advantages)


def clipped_value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, reach: float
) -> torch.Tensor:
    clipped = values.clamp(old_values - reach, old_values + reach)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def kl_estimate(log_probs: torch.Tensor, reference_log_probs: torch.Tensor) -> torch.Tensor:
    """exp(d) - d - 1 for d = log p_ref - log p: never negative, and KL(p || p_ref) on average."""
    difference = reference_log_probs - log_probs
    return difference.expm1() - difference
