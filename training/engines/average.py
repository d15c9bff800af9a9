"""`--ema_decay`: an exponential moving average of the trainable weights."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from training.engines.shards import Shard
from training.engines.stored_tensors import StoredTensors
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_TOLERABLE_SHARE_OF_THE_START = 0.05
_RUINOUS_SHARE_OF_THE_START = 0.5
_MOST_STEPS_OF_A_TRIAL = 20


class WeightAverage:
    """It is kept in fp32 beside the optimizer's weights. Under ZeRO, a rank therefore holds only its own shards."""

    def __init__(self, engines: Iterable[Any], decay: float) -> None:
        """There is an `Engine` for each optimizer."""
        self._decay = decay
        self._engines = list(engines)
        self._weights = {name: weight for each in self._engines for name, weight in each.held_weights().items()}
        self._averages = {name: weight.clone() for name, weight in self._weights.items()}

    def update(self) -> None:
        """average = decay * average + (1 - decay) * weight"""
        if self._averages:  # ZeRO may leave a rank without any part of a tiny model
            torch._foreach_lerp_(list(self._averages.values()), list(self._weights.values()), 1 - self._decay)

    def restart(self) -> None:
        for name, average in self._averages.items():
            average.copy_(self._weights[name])

    def shards(self) -> list[Shard]:
        return [shard for engine in self._engines for shard in engine.shards_like_weights(self._averages)]

    def load(self, stored: StoredTensors) -> None:
        for engine in self._engines:
            engine.load_like_weights(stored, self._averages)

    def swap(self) -> None:
        """Exchanges the average and the weights in place, which needs no memory for a third copy."""
        for name, weight in self._weights.items():
            spare = weight.clone()
            weight.copy_(self._averages[name])
            self._averages[name].copy_(spare)
        for engine in self._engines:
            engine.refresh_working_weights()


def check_average_keeps_up(decay: float, total_steps: int, is_new_run: bool) -> None:
    """Refuses to begin a run whose export would be mostly untrained, unless it only tries out its command."""
    share_of_the_start = decay**total_steps
    if not total_steps or share_of_the_start <= _TOLERABLE_SHARE_OF_THE_START:
        return
    message = (
        f"after {total_steps} steps, --ema_decay {decay} leaves {share_of_the_start:.0%} of the starting weights in "
        f"the exported average. A decay of {max(0.0, 1 - 3 / total_steps):.4g} or less would leave under 5%"
    )
    if is_new_run and total_steps > _MOST_STEPS_OF_A_TRIAL and share_of_the_start > _RUINOUS_SHARE_OF_THE_START:
        raise UserError(message)
    logger.warning("%s", message)
