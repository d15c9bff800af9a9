"""`torch.compile` for inputs of any size, which never ends a run by failing."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

# Under the name of a logger that a run writes to its console and its log.
logger = logging.getLogger("training.compiling")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MOST_GRAPHS = 32  # training and evaluation, kinds of layer, adapters on and off: together they pass torch's 8


def compile_or_go_on(function: Callable[Arguments, Result], dynamic: bool = True) -> Callable[Arguments, Result]:
    """If compiling fails, this warns once, and all that is not compiled yet runs as it is written.

    Without `dynamic`, only the sizes that the caller marks may vary.
    """
    _configure()
    compiled = torch.compile(function, dynamic=dynamic)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = " ".join(str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].split())[:400]
            logger.warning("compiling failed, so the run goes on without it, and more slowly: %s", cause)
            # Graphs that exist stay in use, since a checkpointed block must be recomputed as it was computed.
            torch.compiler.set_stance("eager_on_recompile")
            return function(*args, **kwargs)

    return call


def _configure() -> None:
    import torch._dynamo
    import torch._functorch.config
    import torch.fx.experimental._config

    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # transformers' attention sets and resets a global, which would keep a checkpointed block from compiling at all.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Two sizes that happen to be equal in the first batch would be taken to be equal in all.
    torch.fx.experimental._config.use_duck_shape = False
    # A failure in the middle of a backward pass could not be caught.
    torch._functorch.config.force_non_lazy_backward_lowering = True
