"""The mathematics of GRPO (arXiv 2402.03300) and PPO (1707.06347). Losses take and give [tokens]."""

import torch


def group_advantages(rewards: torch.Tensor, scale: bool) -> torch.Tensor:
    """Measures each reward against the others of its prompt, as GRPO does. `rewards` is [prompts, completions]."""
    centred = rewards - rewards.mean(1, keepdim=True)
    if not scale:
        return centred
    return centred / (rewards.std(1, keepdim=True) + 1e-4)


def generalized_advantages(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """GAE (arXiv 1506.02438). Both tensors are [completions, tokens], with zeros after each completion's end."""
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def clipped_policy_loss(
    log_probs: torch.Tensor, old_log_probs: torch.Tensor, advantages: torch.Tensor, below: float, above: float
) -> torch.Tensor:
    """Nothing is gained by moving the probability ratio out of [1 - below, 1 + above]."""
    ratio = (log_probs - old_log_probs).exp()
    clipped_ratio = ratio.clamp(1 - below, 1 + above)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages)


def clipped_value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, reach: float
) -> torch.Tensor:
    """Nothing is gained by moving a value further than `reach` from the old one."""
    clipped_values = values.clamp(old_values - reach, old_values + reach)
    return torch.maximum((values - returns).square(), (clipped_values - returns).square()) / 2


def kl_estimate(log_probs: torch.Tensor, reference_log_probs: torch.Tensor) -> torch.Tensor:
    """exp(d) - d - 1 for d = log p_ref - log p. It is never negative, and its mean is KL(p || p_ref)."""
    difference = reference_log_probs - log_probs
    return difference.expm1() - difference
