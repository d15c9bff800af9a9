"""Lets code that initializes networks draw random numbers without touching torch's global generator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = {
    "rand", "randn", "randint", "randperm", "normal",
    "uniform_", "normal_", "bernoulli_", "random_", "kaiming_uniform_",
}  # fmt: skip
"""Of torch, its tensors and `nn.init`. The other functions of `nn.init` call these."""


class OwnRandomNumbers(TorchFunctionMode):
    """Inside the block, this thread gets the numbers that would follow `torch.manual_seed(seed)`.

    `torch.random.fork_rng` cannot serve: it would also rewind what other threads have drawn meanwhile.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__name__", "") in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            device = tensors[0].device if tensors else torch.device(kwargs.get("device") or "cpu")
            if device.type != "meta":
                kwargs["generator"] = self._generator_on(device)
        return func(*args, **kwargs)

    def _generator_on(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]
