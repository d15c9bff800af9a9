"""The log-probability of each target under a linear head, a chunk of positions at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from modeling import chunked_loss
from modeling.chunked_loss import LogitShape, matmul_dtype


def linear_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, shape: LogitShape
) -> torch.Tensor:
    """[positions] in fp32, for losses that weigh each position in their own way."""
    dtype = matmul_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearLogProbs.apply(hidden.to(dtype), weight, bias, targets, shape, torch.is_grad_enabled())


def _chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    shape: LogitShape,
    slopes: bool,
) -> Iterator[tuple[slice, torch.Tensor, Any]]:
    """Each chunk's log-probabilities and, with `slopes`, their derivatives by the head's output."""
    size = max(1, chunked_loss.LOGITS_PER_CHUNK // len(weight))
    bias = None if bias is None else bias.to(hidden.dtype)
    for start in range(0, len(hidden), size):
        part, labels = slice(start, start + size), targets[start : start + size, None]
        logits = shape.apply_(torch.nn.functional.linear(hidden[part], weight, bias).float())
        everything = logits.log_softmax(-1)
        chosen = everything.gather(1, labels)
        slope = everything.exp_().neg_().scatter_(1, labels, -chosen.expm1()) if slopes else None
        yield part, chosen[:, 0], None if slope is None else shape.pull_back_(slope, logits)


class _LinearLogProbs(torch.autograd.Function):
    """Under a frozen head, one pass gives each position's derivative too. A trained head needs its logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        shape: LogitShape,
        with_gradients: bool,
    ) -> torch.Tensor:
        context.shape, context.head_trains = shape, any(context.needs_input_grad[1:3])
        slopes, matrix = with_gradients and not context.head_trains, weight.to(hidden.dtype)
        log_probs, by_hidden = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for part, chosen, slope in _chunks(hidden, matrix, bias, targets, shape, slopes):
            log_probs[part] = chosen
            if slopes:
                by_hidden[part] = slope.to(hidden.dtype) @ matrix
        context.save_for_backward(*((hidden, weight, bias, targets) if context.head_trains else (by_hidden,)))
        return log_probs

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not context.head_trains:
            (by_hidden,) = context.saved_tensors
            return (by_hidden * gradient[:, None]).to(by_hidden.dtype), None, None, None, None, None
        hidden, weight, bias, targets = context.saved_tensors
        matrix, hidden_grad = weight.to(hidden.dtype), torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if context.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if context.needs_input_grad[2] else None
        for part, _, slope in _chunks(hidden, matrix, bias, targets, context.shape, slopes=True):
            slope *= gradient[part, None]
            if bias_grad is not None:
                bias_grad += slope.sum(0)
            slope = slope.to(hidden.dtype)
            hidden_grad[part] = slope @ matrix
            if weight_grad is not None:
                weight_grad += slope.T @ hidden[part]
        return hidden_grad, weight_grad, bias_grad, None, None, None
