"""A linear head and its softmax, a chunk of positions at a time, so that whole logits never exist."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from trainyard.compiled import compile_or_go_on

LOGITS_PER_CHUNK = 2**25
_TENSOR_CORE_ROWS = 8  # the fast 16-bit kernels need a multiple of this
_PADDED_ROWS = 64
_GPU_BYTES_PER_LOGIT = 256  # of its whole memory. A chunk then takes about a twentieth, and has rows enough to fill it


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


class Scores(NamedTuple):
    """For each position of a chunk."""

    losses: torch.Tensor
    hits: torch.Tensor
    errors: Any
    """The derivatives of the losses by the head's output, in its dtype. None if they were not asked for."""


@dataclass(frozen=True)
class Softmax:
    """The cross-entropy with q, which has 1 - smoothing on the target, and spreads the rest over the other classes."""

    shape: LogitShape = LogitShape()
    smoothing: float = 0.0
    compiled: bool = False

    def chunks(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        with_errors: bool,
        classes: int | None = None,
    ) -> Iterator[tuple[slice, Scores]]:
        """In the dtype of `hidden`, which `weight` must have too. Its rows beyond `classes` are padding."""
        rows = max(1, _logits_per_chunk(hidden.device) // len(weight))
        classes = classes or len(weight)
        bias = None if bias is None else _pad_rows(bias.to(hidden.dtype), len(weight))
        score = _compiled_score() if self.compiled else _score
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            output = torch.nn.functional.linear(hidden[part], weight, bias)
            yield part, score(output, targets[part, None], classes, self.shape, self.smoothing, with_errors)


def padded_head(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[classes, width] in `dtype`, with rows of zeros added where tensor cores would otherwise go unused."""
    weight = weight.to(dtype)
    if dtype.itemsize != 2 or len(weight) % _TENSOR_CORE_ROWS == 0:
        return weight
    return _pad_rows(weight, math.ceil(len(weight) / _PADDED_ROWS) * _PADDED_ROWS)


def without_padding(gradient: torch.Tensor | None, classes: int) -> torch.Tensor | None:
    return None if gradient is None else gradient[:classes]


def _pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if len(tensor) == rows:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def _logits_per_chunk(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_LOGIT
    return LOGITS_PER_CHUNK


def _score(
    padded: torch.Tensor, labels: torch.Tensor, classes: int, shape: LogitShape, smoothing: float, with_errors: bool
) -> Scores:
    output = padded[:, :classes]
    logits = shape.apply_(output.to(summing_dtype(output.dtype)))
    hits = logits.argmax(1) == labels[:, 0]
    log_probs, elsewhere = logits.log_softmax(1), smoothing / (output.shape[1] - 1)
    chosen = log_probs.gather(1, labels)
    losses = -chosen[:, 0]
    if smoothing:
        losses = (1 - smoothing - elsewhere) * losses - elsewhere * log_probs.sum(1)
    if not with_errors:
        return Scores(losses, hits, None)
    # p - q. The targets' go in last, so that a compiler can write the others without a wide copy.
    at_targets = shape.pull_back_(chosen.expm1() + smoothing, logits.gather(1, labels))
    errors = shape.pull_back_(log_probs.exp_().sub_(elsewhere) if smoothing else log_probs.exp_(), logits)
    errors = errors.to(output.dtype)
    if classes < padded.shape[1]:
        errors = torch.nn.functional.pad(errors, (0, padded.shape[1] - classes))
    return Scores(losses, hits, errors.scatter_(1, labels, at_targets.to(output.dtype)))


@cache
def _compiled_score() -> Callable[..., Scores]:
    compiled = compile_or_go_on(_score, dynamic=False)

    def score(output: torch.Tensor, labels: torch.Tensor, *settings: Any) -> Scores:
        # Only the number of positions varies. A single one would get a graph of its own, so it runs as it is.
        if len(output) < 2:
            return _score(output, labels, *settings)
        labels = labels.clone()  # a slice's offset would be part of the graph
        for tensor in (output, labels):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(output, labels, *settings)

    return score


def matmul_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def add_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total` may be wider than the factors."""
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
