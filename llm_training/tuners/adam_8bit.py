"""AdamW whose two moments take a byte each for every weight, through bitsandbytes."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit


class Adam8Bit(AdamW8bit):
    """bitsandbytes counts steps in a plain number. Between steps it is a tensor here, so that checkpoints keep it."""

    def __init__(
        self, _model: Any, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float, **_: Any
    ) -> None:
        super().__init__(groups, lr=lr, betas=betas, eps=eps)

    def init_state(self, group: Any, parameter: torch.Tensor, *indices: int) -> None:
        super().init_state(group, parameter, *indices)
        state = self.state[parameter]
        for name in state.keys() & {"qmap1", "qmap2"}:  # A checkpoint's file cannot hold one tensor under two names.
            state[name] = state[name].clone()

    def step(self, closure: Any = None) -> Any:
        for state in self.state.values():
            state["step"] = int(state["step"])
        super().step(closure)
        for state in self.state.values():
            state["step"] = torch.tensor(state["step"])
