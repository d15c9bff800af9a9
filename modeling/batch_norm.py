"""Batch normalisation that works in every precision and engine, and under gradient checkpointing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class BatchNorm(nn.Module):
    """Over axis 1. DeepSpeed makes the scale and the bias 16-bit, while the running statistics must stay fp32."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.momentum = 0.1

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        statistics, affine = (self.running_mean, self.running_var), (self.weight.float(), self.bias.float())
        return nn.functional.batch_norm(values, *statistics, *affine, self.training, self.momentum)


def recomputed(module: nn.Module, *inputs: Any) -> Any:
    """Calls the module, and again in the backward pass instead of keeping its activations."""
    return checkpoint(module, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _not_counted(module)))


@contextmanager
def _not_counted(module: nn.Module) -> Iterator[None]:
    """The second pass updates copies of the running statistics. Another momentum would need another compiled graph."""
    kept = {norm: (norm.running_mean, norm.running_var) for norm in module.modules() if isinstance(norm, BatchNorm)}
    for norm in kept:
        norm.running_mean = norm.running_mean.clone()
        norm.running_var = norm.running_var.clone()
    try:
        yield
    finally:
        for norm, (mean, variance) in kept.items():
            norm.running_mean = mean
            norm.running_var = variance
