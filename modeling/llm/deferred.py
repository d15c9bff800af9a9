"""Parameters that take no memory and know how to read their values, so that a large model is never held whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Reader = Callable[[], torch.Tensor]
CPU = torch.device("cpu")


class DeferredParameter(nn.Parameter):
    """Lies on the meta device. `read` gives its values on the CPU, anew at each call."""

    read: Reader

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeferredParameter":
        memo[id(self)] = duplicate = _deferred(self.data, self.requires_grad, self.read)
        return duplicate


def _deferred(data: torch.Tensor, requires_grad: bool, read: Reader) -> DeferredParameter:
    parameter = DeferredParameter(data, requires_grad)
    parameter.read = read
    return parameter


def defer(parameter: nn.Parameter, read: Reader) -> None:
    """Drops the values of `parameter`. This happens in place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, _deferred(parameter.data.to("meta"), parameter.requires_grad, read))


def settle(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """Makes `parameter` an ordinary one that holds `data`, in place."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))


def deferred_parameters(module: nn.Module) -> list[DeferredParameter]:
    return [parameter for parameter in module.parameters() if isinstance(parameter, DeferredParameter)]


def reader_of(tensor: torch.Tensor) -> Reader:
    """Takes any parameter or buffer. The reader stays valid when an engine shards or replaces the tensor."""
    if isinstance(tensor, DeferredParameter):
        read = tensor.read
        dtype = tensor.dtype
        return lambda: read().to(dtype)
    return tensor.data.cpu


def move_real_tensors(module: nn.Module, device: torch.device) -> None:
    """`module.to(device)` for a module of which some parameters are on the meta device."""
    module._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def _hold(parameter: DeferredParameter, data: torch.Tensor) -> None:
    torch.utils.swap_tensors(parameter, _deferred(data, parameter.requires_grad, parameter.read))


@contextmanager
def filled(parameters: list[DeferredParameter], device: torch.device) -> Iterator[None]:
    """Gives the parameters their values for a while. What is written to them meanwhile is lost."""
    before = [parameter.data for parameter in parameters]
    for parameter in parameters:
        _hold(parameter, reader_of(parameter)().to(device))
    try:
        yield
    finally:
        for parameter, data in zip(parameters, before, strict=True):
            _hold(parameter, data)


@contextmanager
def posing_as_loaded(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Shows each deferred parameter as zeros on `device`, which are one number in memory.

    peft makes an adapter on the device of the weight under it, so on the meta device the adapter would have no values.
    Whatever was added to the model ends up on the CPU. A model without deferred parameters is left alone.
    """
    parameters = deferred_parameters(model)
    for parameter in parameters:
        _hold(parameter, torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape))
    try:
        yield
    finally:
        for parameter in deferred_parameters(model):
            defer(parameter, parameter.read)
        if parameters:
            move_real_tensors(model, CPU)
