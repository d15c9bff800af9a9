"""`--torch_compile`, for the scripts whose models are a stack of like blocks."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from training.command_line import option
from training.options import LAYOUT_GROUP, TrainingOptions

_MOST_GRAPHS = 32  # training and evaluation, kinds of layer, adapters on and off: together they pass torch's 8


@dataclass
class CompilingOptions(TrainingOptions):
    torch_compile: bool = option(
        False,
        "Compile the decoder's blocks, for a long run on a GPU",
        group=LAYOUT_GROUP,
        sets_course=False,
    )


def compile_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """One by one, so that they share a graph, which takes seconds to build instead of minutes. It fits any length."""
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    for block in blocks:
        block.compile(dynamic=True)
