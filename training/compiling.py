"""Compiles a model's repeated blocks: when that is worth it, where the results are kept, and what a failure does."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from training.command_line import fields_of, option
from training.options import LAYOUT_GROUP, TrainingOptions
from trainyard.compiled import compile_or_go_on

_OPTION = fields_of(TrainingOptions)["torch_compile"].metadata

# On an H100, compiling takes 8 to 60 seconds, and saves 40 ms a step or 4 to 30 microseconds a token.
LEAST_STEPS = 500
LEAST_TOKENS_PER_PROCESS = 3_000_000


@dataclass
class CompilingOptions(TrainingOptions):
    """The earlier home of `torch_compile`, which every script takes now."""

    torch_compile: bool | None = option(None, _OPTION["help"], group=LAYOUT_GROUP, sets_course=False)


def repays_compiling(device: torch.device, steps: int, tokens_per_process: float) -> bool:
    """On a CPU it does not: the products take nearly all the time there, and generating C++ takes minutes."""
    return device.type == "cuda" and (steps >= LEAST_STEPS or tokens_per_process >= LEAST_TOKENS_PER_PROCESS)


def keep_compiled_code_in(folder: Path) -> None:
    """torch's own cache is in the temporary folder, which a requeued job or a new container does not see again."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch puts its default into this variable when it is first asked for it.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) != default_cache_dir():
        return
    with suppress(OSError):  # a read-only cache of prepared data is no reason not to compile
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def compile_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """One by one, so that they share a graph, which takes seconds to build instead of minutes. It fits any length.

    Only `forward` is compiled. Hooks and gradient checkpointing, which wrap it, stay outside the graph.
    """
    for block in blocks:
        block.forward = compile_or_go_on(block.forward)  # type: ignore[method-assign]
