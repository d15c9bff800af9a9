"""A copy of the policy that is quick to sample from: whole weights, adapters merged, and nothing left to cast."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from modeling.llm.forward import without_peft

_LINEAR = (nn.Linear, Conv1D)
Gather = Callable[[torch.Tensor], torch.Tensor]


@torch.no_grad()
def sampling_copy(model: Any, dtype: torch.dtype, gather: Gather | None = None) -> Any:
    """Shares every tensor that needs no change, and leaves the model as it is. `gather` makes a sharded one whole.

    An adapter on quantized weights stays beside them. The policy's `companions` are left out.
    """
    policy = copy.copy(without_peft(model))
    policy._modules = {name: child for name, child in policy._modules.items() if name != "companions"}
    vars(policy).pop("peft_config", None)  # the mark of a model that is wrapped by PEFT
    return _Copier(dtype, gather).copy(policy)


def weights_to_copy(model: Any, dtype: torch.dtype) -> set[torch.Tensor]:
    """The parameters of an unsharded model that its copy cannot share."""
    weights: set[torch.Tensor] = set()
    for module in without_peft(model).modules():
        if _can_merge(module):
            weights.update(module.base_layer.parameters())
        weights.update(weight for weight in module.parameters(recurse=False) if _needs_cast(module, weight, dtype))
    return weights


def _can_merge(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer) and type(module.base_layer) in _LINEAR


def _needs_cast(module: nn.Module, weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """Other weights in fp32 are so for their own reasons, such as a quantizer's scales or an adapter's vectors."""
    if weight.dtype != torch.float32 or dtype == torch.float32 or isinstance(module, nn.ParameterDict):
        return False
    return weight.requires_grad or type(module) in (*_LINEAR, nn.Embedding)


class _Copier:
    def __init__(self, dtype: torch.dtype, gather: Gather | None) -> None:
        self._dtype = dtype
        self._gather = gather
        self._copies: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights are copied once

    def copy(self, module: nn.Module) -> nn.Module:
        if _can_merge(module):
            return self._merged(module)
        return _rebuilt(module, self.copy, lambda weight: self._working_weight(module, weight))

    def _working_weight(self, module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
        if weight not in self._copies:
            whole = self._whole(weight)
            if _needs_cast(module, weight, self._dtype):
                whole = whole.to(self._dtype)
            self._copies[weight] = weight if whole is weight else nn.Parameter(whole, requires_grad=False)
        return self._copies[weight]

    def _merged(self, layer: nn.Module) -> nn.Module:
        """The sum is taken in fp32, and rounded once."""
        exact: Any = self._in_fp32(layer)
        with torch.autocast(exact.base_layer.weight.device.type, enabled=False):
            exact.merge()
        return exact.base_layer.to(self._dtype)

    def _in_fp32(self, module: nn.Module) -> nn.Module:
        def own_copy(weight: torch.Tensor) -> torch.Tensor:
            return nn.Parameter(self._whole(weight).to(torch.float32, copy=True), requires_grad=False)

        return _rebuilt(module, self._in_fp32, own_copy)

    def _whole(self, weight: torch.Tensor) -> torch.Tensor:
        return self._gather(weight) if self._gather else weight


def _rebuilt(
    module: nn.Module, new_child: Callable[[nn.Module], nn.Module], new_weight: Callable[[torch.Tensor], torch.Tensor]
) -> nn.Module:
    """The module with other children and weights, uncompiled, and without the hooks by which ZeRO-3 fetches."""
    twin: Any = copy.copy(module)
    for name, value in vars(module).items():
        if type(value) in (list, dict):  # buffers, and what an adapter notes down when it is merged
            vars(twin)[name] = value.copy()
        elif isinstance(value, FunctionType | MethodType):
            # Liger and compiling replace `forward` on the instance, by something that would call the original module.
            method = inspect.unwrap(value, stop=inspect.ismethod)
            if inspect.ismethod(method) and method.__self__ is module:
                vars(twin)[name] = MethodType(method.__func__, twin)
    twin._forward_hooks = OrderedDict()
    twin._forward_pre_hooks = OrderedDict()
    twin._modules = {name: None if child is None else new_child(child) for name, child in module._modules.items()}
    twin._parameters = {name: None if own is None else new_weight(own) for name, own in module._parameters.items()}
    return twin
