"""AdaLoRA (arXiv 2303.10512) around peft's allocator: its loss term, and pruning that survives a resume."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.adalora import AdaLoraLayer, RankAllocator
from torch import nn

ADAPTER = "default"
_AVERAGES = ("exp_avg_ipt", "exp_avg_unc")  # the allocator's running importance and its uncertainty


def orthogonality_loss(model: Any) -> torch.Tensor:
    """The mean distance of the Gram matrices of all factors from the identity."""
    distances = []
    for layer in model.get_base_model().modules():
        if isinstance(layer, AdaLoraLayer):
            for factor in (layer.lora_A[ADAPTER], layer.lora_B[ADAPTER].T):
                gram = (factor @ factor.T).float()
                distances.append(torch.linalg.matrix_norm(gram - torch.eye(len(gram), device=gram.device)))
    return torch.stack(distances).mean()


class Pruner:
    """Keeps the running averages as buffers of the model, which puts them into its checkpoints."""

    def __init__(self, model: Any) -> None:
        self._config = model.peft_config[ADAPTER]
        self._shapes = {name: value.shape for name, value in model.named_parameters() if ".lora_" in name}
        size = sum(shape.numel() for shape in self._shapes.values())
        self._store = nn.Module()
        model.importance = self._store
        for kind in _AVERAGES:
            self._store.register_buffer(kind, torch.zeros(size))

    def __call__(
        self, step: int, weights: Mapping[str, torch.Tensor], gradients: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Gives a mask of the singular values to keep, as [rank, 1], for each layer that is pruned in this step."""
        for name in self._shapes:
            weights[name].grad = gradients[name]
        whole = SimpleNamespace(named_parameters=lambda: [(name, weights[name]) for name in self._shapes])
        allocator = RankAllocator(whole, self._config, ADAPTER)
        allocator.ipt = dict.fromkeys(self._shapes)
        for kind in _AVERAGES:
            parts = self._store.get_buffer(kind).split([shape.numel() for shape in self._shapes.values()])
            views = {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}
            setattr(allocator, kind, views)
        # The scores stand still in the last `tfinal` steps, so pruning again keeps the same ranks.
        is_final = step >= self._config.total_step - self._config.tfinal
        _, pattern = allocator.update_and_allocate(whole, step, force_mask=is_final)
        for kind in _AVERAGES:
            self._store.get_buffer(kind).copy_(
                torch.cat([part.flatten() for part in getattr(allocator, kind).values()])
            )
        return {name: weights[name].new_tensor(kept)[:, None] for name, kept in (pattern or {}).items()}


def rank_pattern(weights: Mapping[str, torch.Tensor]) -> dict[str, list[bool]]:
    """For peft's export, which cuts the pruned ranks out."""
    return {
        name.removeprefix("base_model.model."): (values[:, 0] != 0).tolist()
        for name, values in weights.items()
        if ".lora_E." in name
    }
