"""Brings the weights that a model starts from to its device, one tensor at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from training.launch.world import World


class StartingWeights:
    """Only rank 0's values count: DDP and ZeRO send them to the other ranks.

    `stored_weight` reads the parameters that are on the meta device. If the run `resumes`, a checkpoint replaces
    the trainable ones, so those are not read.
    """

    def __init__(
        self, world: World, stored_weight: Callable[[str], torch.Tensor] | None = None, resumes: bool = False
    ) -> None:
        self._world = world
        self._stored_weight = stored_weight
        self._resumes = resumes
        self._rounded: dict[str, torch.Tensor | None] = {}
        """The trainable tensors that lost digits in `place`: a copy on the CPU, or None if they can be read again."""

    def place(self, name: str, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        """Moves a parameter to the device, in place, so that tied weights stay tied."""
        is_replaced = self._resumes and parameter.requires_grad
        if is_replaced or (parameter.is_meta and not self._world.is_main):
            working = torch.zeros(parameter.shape, dtype=dtype, device=self._world.device)
        else:
            value = self._read(name) if parameter.is_meta else parameter.data
            if parameter.requires_grad and self._world.is_main and dtype not in (value.dtype, torch.float32):
                self._rounded[name] = None if parameter.is_meta else value.cpu()
            working = value.to(self._world.device, dtype, copy=parameter.is_meta).contiguous()
        torch.utils.swap_tensors(parameter, nn.Parameter(working, parameter.requires_grad))

    def unrounded(self, shapes: dict[str, torch.Size]) -> Iterator[tuple[str, torch.Tensor]]:
        """Gives all ranks the fp32 value of each tensor that `place` has rounded."""
        world = self._world
        for name in world.on_main(lambda: list(self._rounded)):
            value = torch.empty(shapes[name], dtype=torch.float32, device=world.device)
            if world.is_main:
                kept = self._rounded.pop(name)
                value.copy_(self._read(name) if kept is None else kept)
            world.copy_from_main(value)
            yield name, value

    def _read(self, name: str) -> torch.Tensor:
        if self._stored_weight is None:
            raise ValueError(f"{name} is on the meta device on rank 0, but the task has no `stored_weight`")
        return self._stored_weight(name)
