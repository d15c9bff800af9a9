"""`torch.compile` for inputs of any size, which never ends a run by failing."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from trainyard import fast_paths

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MOST_GRAPHS = 32  # training and evaluation, kinds of layer, adapters on and off: together they pass torch's 8


def compile_or_go_on(
    function: Callable[Arguments, Result], path: str, dynamic: bool = True
) -> Callable[Arguments, Result]:
    """If compiling fails, that is a fault of the fast path `path`, and what is not compiled yet runs as it is written.

    Without `dynamic`, only the sizes that the caller marks may vary.
    """
    configure_compiler()
    compiled = torch.compile(function, dynamic=dynamic)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            fast_paths.note_fault(path, f"compiling failed: {fast_paths.describe(error)}")
            if fast_paths.is_on_trial():
                raise
            # Graphs that exist serve to the step's end: a checkpointed block must be recomputed as it was computed.
            torch.compiler.set_stance("eager_on_recompile")
            return function(*args, **kwargs)

    return call


def obstacle_to_triton() -> str | None:
    """Triton builds a small C module before its first kernel. This says what this machine lacks for that."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "there is no C compiler. Install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h is missing. Install Python's headers, which are python3-dev on Debian and Ubuntu"
    return None


def configure_compiler() -> None:
    import torch._dynamo
    import torch._functorch.config
    import torch.fx.experimental._config

    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # Blocks are compiled one by one, so DDP already overlaps their gradients. It need not cut each into pieces too.
    torch._dynamo.config.optimize_ddp = False
    # transformers' attention sets and resets a global, which would keep a checkpointed block from compiling at all.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Two sizes that happen to be equal in the first batch would be taken to be equal in all.
    torch.fx.experimental._config.use_duck_shape = False
    # A failure in the middle of a backward pass could not be caught.
    torch._functorch.config.force_non_lazy_backward_lowering = True
