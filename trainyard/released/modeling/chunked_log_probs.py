import torch

from modeling.token_scores import score_tokens
from trainyard.released.modeling.chunked_head import Softmax


def linear_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, softmax: Softmax
) -> torch.Tensor:
    smooths = softmax.smoothing > 0
    scores = score_tokens(
        hidden, weight, bias, targets, shape=softmax.shape, compiled=softmax.compiled, with_means=smooths
    )
    if not smooths:
        return scores.log_probs.float()
    mean_weight = softmax.smoothing * len(weight) / (len(weight) - 1)
    return ((1 - mean_weight) * scores.log_probs + mean_weight * scores.mean_log_probs).float()
