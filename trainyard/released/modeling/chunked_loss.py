import torch

from modeling.token_scores import PlainSumGuess, label_smoothing_loss, score_tokens
from trainyard.released.modeling.chunked_head import Softmax


def linear_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, softmax: Softmax
) -> tuple[torch.Tensor, torch.Tensor]:
    smooths = softmax.smoothing > 0
    guess = PlainSumGuess(holds=not smooths)
    scores = score_tokens(
        hidden, weight, bias, targets, shape=softmax.shape, compiled=softmax.compiled, with_means=smooths, guess=guess
    )
    if smooths:
        return label_smoothing_loss(scores, softmax.smoothing, len(weight)).sum(), scores.hits.sum()
    return -scores.log_probs.sum(), scores.hits.sum()
