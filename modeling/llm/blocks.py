"""Finds a decoder's blocks, and chooses which parameters train."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from trainyard.errors import UserError


def find_blocks(model: Any, needed_by: str = "this tuner") -> tuple[str, nn.ModuleList]:
    """The list of decoder blocks, with its name."""
    count = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise UserError(f"{needed_by} needs a list of {count} decoder blocks, and {type(model).__name__} has none")


def per_block_settings(config: Any, blocks: int) -> dict[str, list[Any]]:
    """The config's lists that have an entry for each block, such as `layer_types`."""
    settings = vars(config.get_text_config()).items()
    return {
        name: value for name, value in settings if isinstance(value, list) and len(value) == blocks and "layer" in name
    }


def switch_off_dropout(model: nn.Module, spare_adapter: bool = False) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout) and not (spare_adapter and path.endswith("_dropout.default")):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)


def freeze(model: nn.Module, frozen: Sequence[str], share: float, trainable: Sequence[str]) -> None:
    """Freezes the first `share` of the weights and the `frozen` names; `trainable` names win over both."""
    parameters = list(model.parameters())
    budget = math.floor(share * sum(parameter.numel() for parameter in parameters))
    for parameter in parameters:
        budget -= parameter.numel()
        if budget < 0:
            break
        parameter.requires_grad_(False)
    for flag, prefixes, state in (("freeze_parameters", frozen, False), ("trainable_parameters", trainable, True)):
        for prefix in prefixes:
            for parameter in _under(model, prefix, flag):
                parameter.requires_grad_(state)
    if not any(parameter.requires_grad for parameter in parameters):
        raise UserError("every parameter is frozen, so there is nothing to train")


def _under(model: nn.Module, prefix: str, flag: str) -> list[nn.Parameter]:
    """Matches whole parts of names, so that `layers.2` leaves `layers.20` alone."""
    named = dict(model.named_parameters(remove_duplicate=False))
    part = f".{prefix.strip('.')}."
    matches = [parameter for name, parameter in named.items() if part in f".{name}."]
    if matches:
        return matches
    examples = ", ".join(list(named)[:2] + list(named)[-1:])
    raise UserError(f"--{flag} {prefix} matches no parameter. They have names such as {examples}")
