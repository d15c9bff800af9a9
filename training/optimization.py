"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Iterable

import torch

from training.options import TrainingOptions


def build_optimizer(parameters: Iterable[torch.nn.Parameter], options: TrainingOptions) -> torch.optim.Optimizer:
    by_decay: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        by_decay.setdefault(options.weight_decay if parameter.ndim >= 2 else 0.0, []).append(parameter)
    optimizer_class = torch.optim.Adam if options.optim == "adam" else torch.optim.AdamW
    return optimizer_class(
        [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()],
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        amsgrad=options.amsgrad,
        fused=True,
    )


def moment_names(options: TrainingOptions) -> list[str]:
    """The optimizer's tensors per parameter."""
    return ["exp_avg", "exp_avg_sq"] + (["max_exp_avg_sq"] if options.amsgrad else [])


def learning_rate_at(step: int, total_steps: int, options: TrainingOptions) -> float:
    """The rate of a step, counted from 1. No step gets a rate of zero, which would waste it."""
    warmup = options.warmup_steps if options.warmup_ratio is None else math.ceil(options.warmup_ratio * total_steps)
    if step <= warmup:
        return options.learning_rate * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    drops = options.lr_decay_steps or [math.ceil(total_steps / 2), math.ceil(total_steps * 3 / 4)]
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "noam": math.sqrt(warmup / step),
        "step": options.lr_decay_factor ** sum(step > drop for drop in drops),
    }
    return options.learning_rate * factors[options.lr_scheduler_type]
