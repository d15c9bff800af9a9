import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeling.llm.forward import by_row, plain_head, scalar_outputs
from modeling.llm.policy_losses import clipped_policy_loss, clipped_value_loss, generalized_advantages, kl_estimate
from scripts.train_ppo import Options
from training.task import Batch, Sums
from trainyard.errors import UserError
from trainyard.released.scripts.llm.rollouts import Rollouts


@dataclass
class Objective:
    options: Options
    rollouts: Rollouts

    def build(self) -> Any:
        """The value head reads the policy's last hidden states."""
        model = self.rollouts.build()
        if not (self.rollouts.tuned.forward.logit_shape and (head := plain_head(model))):
            raise UserError("PPO needs a model whose head is a plain linear layer, without an adapter on it")
        model.companions["value"] = value_head = nn.Linear(head.in_features, 1)
        for parameter in value_head.parameters():
            nn.init.zeros_(parameter)
        return model

    def _assess(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        log_probs, states, router_loss = self.rollouts.log_probs(model, batch)
        return log_probs, scalar_outputs(model.companions["value"], states), router_loss

    def roll_out(self, model: Any, prompts: Batch) -> Batch:
        options, batch = self.options, self.rollouts.roll_out(model, prompts)
        batch["old"], batch["old_values"], _ = self._assess(model, batch)
        sizes = batch["metrics"]["completion_length"]
        rewards = -options.kl_coef * (batch["old"] - batch.get("reference", 0))
        rewards[sizes.cumsum(0) - 1] += batch["rewards"] - options.missing_eos_penalty * ~batch["has_ended"]
        table = generalized_advantages(
            by_row(rewards, batch), by_row(batch["old_values"], batch), options.gamma, options.lam
        )
        batch["advantages"] = advantages = table[torch.arange(table.shape[1], device=table.device) < sizes[:, None]]
        batch["pooled"] = {
            "sum": advantages.double().sum(),
            "squares": advantages.double().square().sum(),
            "count": len(advantages),
        }
        batch["counts"] = self.rollouts.counts(
            batch, "policy_loss", "value_loss", *(("kl",) if options.kl_coef else ())
        )
        return batch

    def loss(self, model: Any, batch: Batch) -> Sums:
        options, pooled = self.options, batch["pooled"]
        log_probs, values, router_loss = self._assess(model, batch)
        mean = pooled["sum"] / pooled["count"]  # advantages are whitened over the whole step
        whitened = (batch["advantages"] - mean) / math.sqrt(
            max(0, pooled["squares"] / pooled["count"] - mean**2) + 1e-8
        )
        returns = batch["advantages"] + batch["old_values"]
        terms = {
            "policy_loss": clipped_policy_loss(log_probs, batch["old"], whitened, options.cliprange, options.cliprange),
            "value_loss": clipped_value_loss(values, batch["old_values"], returns, options.cliprange_value),
        }
        if options.kl_coef:
            terms["kl"] = kl_estimate(batch["old"], batch["reference"])
        return self.rollouts.sums(model, batch, router_loss, **terms)
