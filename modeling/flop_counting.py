"""Counts the arithmetic of a network whose input has a fixed size, without computing anything."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

PASSES = 3
"""The backward pass of a product is two more products of its size."""


@dataclass(frozen=True)
class Flops:
    forward: int
    with_backward: int
    """Less than three times the other where layers are frozen."""


def count_flops(forward: Callable[[], Iterable[torch.Tensor]]) -> Flops:
    """`forward` runs a model on the meta device, and gives the outputs that a loss would read."""
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        outputs = list(forward())
        forward_flops = counter.get_total_flops()
        torch.stack([output.sum() for output in outputs]).sum().backward()
    return Flops(forward_flops, counter.get_total_flops())
