"""Tries a fast path beside its plain twin: both get the same inputs, and must give the same results and gradients.

This happens on copies, in the middle of a pass that the plain path carries. So a fast path that raises leaves DDP and
ZeRO as they were, rounding does not add up over the layers, and only one layer's gradients exist at a time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trainyard import fast_paths

_FOLDED_SIZE = 65521  # a prime, so that a matrix's columns do not fall onto each other
_COTANGENT_SCALE = 2**-4  # small enough that a weight's gradient stays finite in fp16
_SHARE_OF_LARGEST = 0.02  # some gradients are zero but for rounding, such as that of a bias before a batch norm
_ROUNDINGS_ALLOWED = 3
_JITTERED_CALLS = 8  # a ReLU flips in one and not in the next


@dataclass(frozen=True)
class Tolerance:
    """Of the difference between two tensors, as a share of the plain one's norm."""

    results: float
    gradients: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tolerance":
        return cls(0.02, 0.05) if dtype.itemsize == 2 else cls(0.001, 0.01)


largest_differences: dict[str, float] = {}
"""For each path, the largest relative difference so far over all results, or over all gradients, of a call."""


@dataclass
class Call:
    """Tensors inside lists, tuples and dicts are inputs too. Those inside other objects are taken as constants."""

    inputs: tuple[Any, ...]
    parameters: Mapping[str, torch.Tensor]
    """The weights that the function reads by itself."""

    @property
    def floats(self) -> list[torch.Tensor]:
        return _floats_in(self.inputs)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the products have."""
        first = [*self.floats, *self.parameters.values()][0]
        device = first.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else first.dtype

    def jittered(self, seed: int) -> "Call":
        """Each input is moved by about one rounding."""
        share = torch.finfo(self.dtype).eps / 2

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            values = tensor.detach() * (1 + share * _noise_like(tensor, seed))
            return values.to(tensor.dtype).requires_grad_(tensor.requires_grad)

        return Call(tree_map_only(torch.Tensor, moved, self.inputs), self.parameters)

    def outcome(self, function: Callable[..., Any]) -> "Outcome":
        inputs = tree_map_only(torch.Tensor, _own_copy, self.inputs)
        sources = {f"input {number}": each for number, each in enumerate(_floats_in(inputs), 1)}
        sources = {name: each for name, each in {**sources, **self.parameters}.items() if each.requires_grad}
        # The pass around this one keeps nothing for a backward pass.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            results = _floats_in(function(*inputs))
            gradients = _gradients(results, sources)
        return Outcome(
            results={f"result {number}": _folded(each) for number, each in enumerate(results, 1)},
            gradients={f"the gradient of {name}": _folded(each) for name, each in gradients.items()},
        )


@dataclass
class Outcome:
    results: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {**self.results, **self.gradients}

    def distances(self, other: "Outcome") -> dict[str, float]:
        theirs = other.tensors
        return {name: torch.dist(tensor, theirs[name]).item() for name, tensor in self.tensors.items()}


def compare(
    path: str,
    fast: Callable[..., Any],
    plain: Callable[..., Any],
    *inputs: Any,
    parameters: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Switches the path off if `fast(*inputs)` raises, or if it is not `plain(*inputs)`."""
    if not fast_paths.is_examined(path):  # it has just failed
        return
    call = Call(inputs, parameters or {})
    with fast_paths.paused(*fast_paths.examined()):
        expected = call.outcome(plain)
        if all(tensor.isfinite().all() for tensor in expected.tensors.values()):  # or the data is at fault
            fast_paths.prove(path, lambda: _objection(path, call, call.outcome(fast), expected, plain))


def _objection(path: str, call: Call, found: Outcome, expected: Outcome, plain: Callable[..., Any]) -> str | None:
    distances = found.distances(expected)
    norms = {name: tensor.norm().item() for name, tensor in expected.tensors.items()}
    for group in (expected.results, expected.gradients):
        whole_distance = math.hypot(*(distances[name] for name in group))
        whole_norm = math.hypot(*(norms[name] for name in group))
        largest_differences[path] = max(largest_differences.get(path, 0.0), whole_distance / (whole_norm or 1))

    tolerance = Tolerance.of(call.dtype)
    floor = _SHARE_OF_LARGEST * max((norms[name] for name in expected.gradients), default=0.0)
    allowed = {name: tolerance.results * norms[name] for name in expected.results}
    allowed.update({name: tolerance.gradients * max(norms[name], floor) for name in expected.gradients})
    suspects = [name for name in distances if not distances[name] <= allowed[name]]
    if not suspects:
        return None
    for name in suspects:
        if not math.isfinite(distances[name]):
            return f"{name} is not finite"

    # A sharp softmax, a ReLU or a router magnifies rounding. How far rounding moves the plain result shows how much.
    for seed in range(_JITTERED_CALLS):
        moved = call.jittered(seed).outcome(plain).distances(expected)
        limits = {name: allowed[name] + _ROUNDINGS_ALLOWED * moved[name] for name in suspects}
        suspects = [name for name in suspects if not distances[name] <= limits[name]]
        if not suspects:
            return None
    name = suspects[0]
    return f"{name} differs from the plain path's by {distances[name] / (norms[name] or 1):.1%}"


def _floats_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    # A function may write into its input, which autograd allows for a clone only.
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _gradients(results: list[torch.Tensor], sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Of a random weighted sum of the results. A real loss may be flat here, as GRPO's is before any reward."""
    results = [result for result in results if result.requires_grad]
    if not (results and sources):
        return {}
    cotangents = [
        _noise_like(result, seed).mul_(_COTANGENT_SCALE).to(result.dtype) for seed, result in enumerate(results, 1)
    ]
    with torch.autocast(results[0].device.type, enabled=False):
        gradients = torch.autograd.grad(results, list(sources.values()), cotangents, materialize_grads=True)
    return dict(zip(sources, gradients, strict=True))


def _noise_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device)


def _folded(tensor: torch.Tensor) -> torch.Tensor:
    """Adds up stretches of a large tensor. That keeps about the size of any difference, in next to no memory."""
    values = tensor.detach().flatten()
    if len(values) <= _FOLDED_SIZE:
        return values.float()
    whole_stretches = len(values) // _FOLDED_SIZE * _FOLDED_SIZE
    sums = values[:whole_stretches].view(-1, _FOLDED_SIZE).sum(0, dtype=torch.float32)
    return torch.cat([sums, values[whole_stretches:].float()])
