"""PPO's critic: a linear layer on the policy's last hidden states. It trains, but is not exported."""

from typing import Any

import torch
from torch import nn

from modeling.llm.forward import plain_head, scalar_outputs
from modeling.llm.language_model import LanguageModel
from training.task import Batch
from trainyard.errors import UserError


def add_value_head(module: Any, has_plain_head: bool = True) -> nn.Module:
    """Gives the policy a value head that starts at 0. Only a loaded model can show that its head is not plain."""
    head = plain_head(module)
    if head is None or not has_plain_head:
        raise UserError("PPO needs a model whose head is a plain linear layer, without an adapter on it")
    value_head = nn.Linear(head.in_features, 1)
    nn.init.zeros_(value_head.weight)
    nn.init.zeros_(value_head.bias)
    module.companions["value"] = value_head
    return module


def log_probs_and_values(model: LanguageModel, batch: Batch, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Both are [targets], and come from one pass."""
    states = model.states(batch)
    return model.log_probs(batch, temperature, states), scalar_outputs(model.module.companions["value"], states)
