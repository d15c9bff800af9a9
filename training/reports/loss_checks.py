"""Checks that a task's sums, counts and loss weights belong together. Only their names tie them to each other."""

import logging
from collections.abc import Collection
from functools import cache

import torch

from training.task import Sums, Task
from trainyard.errors import UserError

logger = logging.getLogger(__name__)


def check_sums(sums: Sums, counts: Collection[str], task: Task) -> None:
    """Looks at names and shapes only, so it never waits for the device."""
    for name, value in sums.items():
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = f"has the shape {list(value.shape)}" if isinstance(value, torch.Tensor) else "is no tensor"
            raise UserError(f'the loss function\'s "{name}" {found}. Each value must be a sum over the micro-batch')
        if name not in counts:
            raise UserError(
                f'the loss function gives "{name}", but batch["counts"] has only {_listed(counts)}. '
                f'Let the collator add the count that "{name}" is to be divided by'
            )
        is_named_like_a_loss = name == "loss" or name.endswith("_loss")
        if is_named_like_a_loss and name not in task.loss_weights:
            _warn_once(
                f'"{name}" is logged but not optimised, since loss_weights has only {_listed(task.loss_weights)}'
            )

    if task.networks:  # each network's loss gives only its own terms
        return
    for name in task.loss_weights:
        if name not in sums:
            problem = f'loss_weights names "{name}", but the loss function gives only {_listed(sums)}'
            if task.step is None:
                raise UserError(problem)
            _warn_once(problem)  # a script's own step may use several losses in turn


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "nothing"


@cache
def _warn_once(message: str) -> None:
    is_main = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if is_main:
        logger.warning("%s", message)
