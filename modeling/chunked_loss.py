"""A linear head with its cross-entropy, a chunk of positions at a time, so that whole logits never exist."""

import math
from dataclasses import dataclass
from typing import Any

import torch

LOGITS_PER_CHUNK = 2**25


@dataclass(frozen=True)
class LogitShape:
    """What some models do to the head's output x: `cap * tanh(scale * x / cap)`, or just `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def at_temperature(self, temperature: float) -> "LogitShape":
        return LogitShape(self.scale / temperature, self.cap and self.cap / temperature)

    def pull_back_(self, gradient: torch.Tensor, shaped: torch.Tensor) -> torch.Tensor:
        """The gradient at the head's output, from that at the shaped logits. Both arguments are overwritten."""
        if self.cap:
            gradient.mul_(shaped.div_(self.cap).square_().neg_().add_(1))
        return gradient if self.scale == 1 else gradient.mul_(self.scale)


def matmul_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    smoothing: float = 0.0,
    shape: LogitShape = LogitShape(),
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss over [positions, width] hidden states, and the number of correct guesses.

    With smoothing e the loss is KL(q || p), where q has 1 - e on the target and e / (classes - 1) elsewhere.
    PyTorch's `label_smoothing` differs: it spreads e over all classes and leaves the entropy of q in.
    """
    dtype = matmul_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(
            hidden, weight, bias, targets, smoothing, shape, dtype, torch.is_grad_enabled()
        )


class _LinearCrossEntropy(torch.autograd.Function):
    """Works out the gradients while each chunk's logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        smoothing: float,
        shape: LogitShape,
        dtype: torch.dtype,
        with_gradients: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        classes = len(weight)
        on_target, elsewhere = 1 - smoothing, smoothing / (classes - 1)
        wide = torch.promote_types(dtype, torch.float32)
        hidden_grad, weight_grad, bias_grad = (
            torch.zeros_like(tensor, dtype=wide) if tensor is not None and with_gradients and needed else None
            for tensor, needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        )
        context.dtypes = [tensor.dtype if tensor is not None else None for tensor in (hidden, weight, bias)]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=wide)
        hits = targets.new_zeros(())

        rows = max(1, LOGITS_PER_CHUNK // classes)
        for start in range(0, len(hidden), rows):
            states, labels = hidden[start : start + rows], targets[start : start + rows, None]
            logits = shape.apply_(torch.nn.functional.linear(states, weight, bias).to(wide))
            log_probs = logits.log_softmax(-1)
            hits += (log_probs.argmax(-1, keepdim=True) == labels).sum()
            loss -= (on_target - elsewhere) * log_probs.gather(1, labels).sum()
            if smoothing:
                loss -= elsewhere * log_probs.sum()
            if not with_gradients:
                continue
            error = log_probs.exp_()  # p - q, in place
            if smoothing:
                error -= elsewhere
            error.scatter_(1, labels, error.gather(1, labels) - (on_target - elsewhere))
            error = shape.pull_back_(error, logits)
            if bias_grad is not None:
                bias_grad += error.sum(0)
            error = error.to(dtype)
            if hidden_grad is not None:
                hidden_grad[start : start + rows] = error @ weight
            if weight_grad is not None and dtype == wide:
                weight_grad.addmm_(error.T, states)
            elif weight_grad is not None:
                weight_grad += error.T @ states

        if smoothing:
            loss += len(hidden) * (on_target * math.log(on_target) + smoothing * math.log(elsewhere))
        context.save_for_backward(hidden_grad, weight_grad, bias_grad)
        context.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    def backward(context: Any, loss_grad: torch.Tensor, _hits_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = zip(context.saved_tensors, context.dtypes, strict=True)
        scaled = [None if gradient is None else (gradient * loss_grad).to(dtype) for gradient, dtype in saved]
        return *scaled, None, None, None, None, None
