"""The cross-entropy under a linear head, whose gradients are worked out while each chunk's logits are at hand."""

import math
from typing import Any

import torch

from modeling.chunked_head import Softmax, add_product_, matmul_dtype, padded_head, summing_dtype, without_padding


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    softmax: Softmax,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss over [positions, width] hidden states, and the number of correct guesses.

    With smoothing the loss is KL(q || p). PyTorch's `label_smoothing` differs: it spreads over all classes, and leaves
    the entropy of q in.
    """
    dtype = matmul_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, softmax, dtype, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        softmax: Softmax,
        dtype: torch.dtype,
        with_gradients: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wide = summing_dtype(dtype)
        context.dtypes = [tensor.dtype if tensor is not None else None for tensor in (hidden, weight, bias)]
        classes = len(weight)
        hidden = hidden.to(dtype)
        weight = padded_head(weight, dtype)
        for_hidden, for_weight, for_bias = (with_gradients and needed for needed in context.needs_input_grad[:3])
        hidden_grad = torch.zeros_like(hidden, dtype=wide) if for_hidden else None
        weight_grad = torch.zeros_like(weight, dtype=wide) if for_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=wide) if for_bias else None
        loss = hidden.new_zeros((), dtype=wide)
        hits = targets.new_zeros(())

        for part, scores in softmax.chunks(hidden, weight, bias, targets, with_gradients, classes):
            loss += scores.losses.sum()
            hits += scores.hits.sum()
            if hidden_grad is not None:
                hidden_grad[part] = scores.errors @ weight
            if weight_grad is not None:
                add_product_(weight_grad, scores.errors.T, hidden[part])
            if bias_grad is not None:
                bias_grad += scores.errors.sum(0, dtype=wide)

        if spread := softmax.smoothing:
            loss += len(hidden) * ((1 - spread) * math.log(1 - spread) + spread * math.log(spread / (classes - 1)))
        context.save_for_backward(
            hidden_grad, without_padding(weight_grad, classes), without_padding(bias_grad, classes)
        )
        context.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    def backward(context: Any, loss_grad: torch.Tensor, _hits_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip(context.saved_tensors, context.dtypes, strict=True)
        scaled = [None if gradient is None else (gradient * loss_grad).to(dtype) for gradient, dtype in saved]
        return *scaled, None, None, None, None
