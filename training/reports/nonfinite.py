"""Finds the first module that produces NaN or Inf, in the forward or the backward pass."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from training.engines.engine import Caller


class NonFiniteDetector:
    """Watches one forward and backward pass. It waits for the device at every module, so it is for replays only."""

    def __init__(self, wrapped: nn.Module, model: nn.Module | None = None) -> None:
        """`model` is the whole model, where `wrapped` holds only one of its networks."""
        self._caller = next(module for module in wrapped.modules() if isinstance(module, Caller))
        self._model = self._caller.model if model is None else model
        self._handles: list[Any] = []
        self._running: list[str] = []
        self._owned_nodes: set[Any] = set()
        self.forward_finding: str | None = None
        self.backward_finding: str | None = None

    def __enter__(self) -> "NonFiniteDetector":
        labels: dict[nn.Module, str] = {self._caller: "the loss function"}
        for name, module in self._model.named_modules():
            labels[module] = f"{name or 'the model'} ({type(module).__name__})"
        for module, label in labels.items():
            self._handles.append(module.register_forward_pre_hook(partial(self._enter, label), with_kwargs=True))
            self._handles.append(module.register_forward_hook(partial(self._leave, label)))
        return self

    def __exit__(self, *_exception: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._owned_nodes.clear()

    def _enter(self, label: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._running:
            self._watch_backward((args, kwargs), self._running[-1])
        self._running.append(label)

    def _leave(self, label: str, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()
        self._watch_backward(output, label)
        if self.forward_finding or module is self._caller:
            return
        kind = _nonfinite_kind(output)
        if kind:
            where = "input" if _nonfinite_kind(args) else "output"
            self.forward_finding = f"{kind} in the {where} of {label}, forward"

    def _watch_backward(self, value: Any, label: str) -> None:
        """Gives `label` the graph nodes behind `value` that no inner or earlier module owns."""
        pending = [tensor.grad_fn for tensor in _tensors(value)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._owned_nodes:
                self._owned_nodes.add(node)
                self._handles.append(node.register_hook(partial(self._check_gradients, label, node.name())))
                pending.extend(parent for parent, _ in node.next_functions)

    def _check_gradients(self, label: str, operation: str, produced: Any, _received: Any) -> None:
        if self.backward_finding:
            return
        kind = _nonfinite_kind(produced)
        if kind:
            self.backward_finding = f"{kind} in the gradient of {label}, backward ({operation})"


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _nonfinite_kind(value: Any) -> str | None:
    for tensor in _tensors(value):
        if tensor.is_floating_point() and not tensor.isfinite().all():
            return "NaN" if tensor.isnan().any() else "Inf"
    return None
