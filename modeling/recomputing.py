"""Gradient checkpointing for the repeated layers of our own networks."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """A layer that is repeated. These are what a run compiles, and what gradient checkpointing computes again."""

    recomputes = False

    def __call__(self, *inputs: Any) -> torch.Tensor:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(super().__call__, *inputs, use_reentrant=False)
        return super().__call__(*inputs)


def blocks_of(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def set_recomputing(model: nn.Module, recomputes: bool) -> None:
    for block in blocks_of(model):
        block.recomputes = recomputes
