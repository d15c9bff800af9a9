"""GaLore (arXiv 2403.03507): every weight trains, but Adam sees a low-rank projection of each matrix's gradient."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainyard.errors import UserError

Projection = Literal["std", "reverse_std", "left", "right", "full"]


def projected_weights(model: Any, targets: Sequence[str], with_embedding: bool) -> list[torch.Tensor]:
    """Finds the linear layers whose names end in a target. Without targets, it takes all but the head."""
    ends = [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]
    layers = {
        f".{name}": module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in ends
    }
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            raise UserError(f"--galore_target_modules {target} matches no linear layer")
    suffixes = tuple(f".{target}" for target in targets)
    chosen = [module for name, module in layers.items() if not targets or name.endswith(suffixes)]
    if with_embedding:
        chosen += ends
    return list(dict.fromkeys(module.weight for module in chosen))


class GaLore(torch.optim.AdamW):
    def __init__(
        self,
        model: Any,
        groups: Any,
        *,
        rank: int,
        gap: int,
        scale: float,
        projection: Projection,
        targets: Sequence[str] = (),
        with_embedding: bool = False,
        **adam: Any,
    ) -> None:
        super().__init__(groups, **adam)
        self._projected = set(projected_weights(model, targets, with_embedding))
        self._rank = rank
        self._gap = gap
        self._scale = scale
        self._projection = projection

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._projected and weight.grad is not None:
                    self._update(weight, weight.grad, group)
                    weight.grad = None  # which keeps AdamW away from it
        super().step()

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        beta1, beta2 = group["betas"]
        done = int(state.get("step", 0))
        if done % self._gap == 0:
            state.update(self._bases(gradient))
        small = state["left"].T @ gradient if "left" in state else gradient
        small = small @ state["right"] if "right" in state else small
        if done == 0:
            state.update(exp_avg=torch.zeros_like(small), exp_avg_sq=torch.zeros_like(small))
        state["step"] = torch.tensor(done + 1)
        mean = state["exp_avg"].lerp_(small, 1 - beta1) / (1 - beta1 ** (done + 1))
        square = state["exp_avg_sq"].lerp_(small.square(), 1 - beta2) / (1 - beta2 ** (done + 1))
        direction = mean / (square.sqrt() + group["eps"])
        direction = state["left"] @ direction if "left" in state else direction
        direction = direction @ state["right"].T if "right" in state else direction
        weight.sub_(direction, alpha=group["lr"] * self._scale).mul_(1 - group["lr"] * group["weight_decay"])

    def _bases(self, gradient: torch.Tensor) -> dict[str, torch.Tensor]:
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        smaller, larger = ("right", "left") if len(gradient) >= gradient.shape[1] else ("left", "right")
        sides = {"std": [smaller], "reverse_std": [larger], "full": [smaller, larger]}
        bases = {}
        for side in sides.get(self._projection, [self._projection]):
            basis = (left if side == "left" else right.T)[:, : self._rank]
            # The moments carry over, so a vector's sign must not be left to rounding.
            bases[side] = (basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()).contiguous()
        return bases
