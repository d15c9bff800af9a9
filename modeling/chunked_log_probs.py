"""The log-probability of each target under a linear head."""

from typing import Any

import torch

from modeling.chunked_head import Softmax, add_product_, matmul_dtype, padded_head, without_padding


def linear_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, softmax: Softmax
) -> torch.Tensor:
    """[positions] in fp32, for losses that weigh each position in their own way."""
    dtype = matmul_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearLogProbs.apply(hidden.to(dtype), weight, bias, targets, softmax, torch.is_grad_enabled())


class _LinearLogProbs(torch.autograd.Function):
    """Under a frozen head, one pass gives each position's derivative too. A trained head needs its logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        softmax: Softmax,
        with_gradients: bool,
    ) -> torch.Tensor:
        context.softmax, context.head_trains = softmax, any(context.needs_input_grad[1:3])
        with_errors = with_gradients and not context.head_trains
        matrix = padded_head(weight, hidden.dtype)
        losses, by_hidden = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for part, scores in softmax.chunks(hidden, matrix, bias, targets, with_errors, len(weight)):
            losses[part] = scores.losses
            if with_errors:
                by_hidden[part] = scores.errors @ matrix
        context.save_for_backward(*((hidden, weight, bias, targets) if context.head_trains else (by_hidden,)))
        return -losses

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        factors = -gradient[:, None]
        if not context.head_trains:
            (by_hidden,) = context.saved_tensors
            return (by_hidden * factors).to(by_hidden.dtype), None, None, None, None, None
        hidden, weight, bias, targets = context.saved_tensors
        classes = len(weight)
        matrix = padded_head(weight, hidden.dtype)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(matrix, dtype=torch.float32) if context.needs_input_grad[1] else None
        bias_grad = matrix.new_zeros(len(matrix), dtype=torch.float32) if context.needs_input_grad[2] else None
        for part, scores in context.softmax.chunks(hidden, matrix, bias, targets, with_errors=True, classes=classes):
            errors = scores.errors.mul_(factors[part])
            hidden_grad[part] = errors @ matrix
            if weight_grad is not None:
                add_product_(weight_grad, errors.T, hidden[part])
            if bias_grad is not None:
                bias_grad += errors.sum(0, dtype=torch.float32)
        return hidden_grad, without_padding(weight_grad, classes), without_padding(bias_grad, classes), None, None, None
