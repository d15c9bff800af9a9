"""LISA (arXiv 2403.17919): all but a few decoder blocks rest, and the few are drawn anew every so often."""

from typing import Any

import numpy as np
import torch

from modeling.llm.blocks import find_blocks


class Lisa(torch.optim.AdamW):
    """Knows every block from the start, so that those drawn later move too. Resting blocks have no Adam state."""

    def __init__(self, model: Any, groups: Any, *, active: int, interval: int, seed: int, **adam: Any) -> None:
        super().__init__(groups, **adam)
        blocks = ([weight for weight in block.parameters() if weight.requires_grad] for block in find_blocks(model)[1])
        self._blocks = [block for block in blocks if block]
        self._active = active
        self._interval = interval
        self._seed = seed

    def start_step(self, step: int) -> None:
        """The draw follows from the step alone, so that ranks and resumed runs agree."""
        chance = np.random.RandomState([self._seed, (step - 1) // self._interval])
        drawn = chance.permutation(len(self._blocks))[: self._active]
        for index, block in enumerate(self._blocks):
            for parameter in block:
                parameter.requires_grad_(index in drawn)
                if index not in drawn:
                    self.state.pop(parameter, None)
