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

    def step(self, closure: Any = None) -> Any:
        for state in self.state.values():
            state["step"] = int(state["step"])
        super().step(closure)
        for state in self.state.values():
            state["step"] = torch.tensor(state["step"])
