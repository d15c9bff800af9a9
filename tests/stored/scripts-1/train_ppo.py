"""PPO: samples completions, and trains the policy and a value head on them for a few passes. That is one step.

accelerate launch scripts/train_ppo.py        # a small model on the built-in sample
accelerate launch scripts/train_ppo.py --model sft/final --train_data prompts.jsonl --reward_model rm/final
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import trainyard.quick_imports

import torch
from torch import nn

from modeling.llm.forward import by_row, plain_head, scalar_outputs
from modeling.llm.policy_losses import clipped_policy_loss, clipped_value_loss, generalized_advantages, kl_estimate
from scripts.llm.online_options import OnlineOptions
from scripts.llm.rollouts import Rollouts
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, Sums
from training.train import train
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
DEMO = {
    "num_generations": 32,
    "global_batch_size": 8,
    "num_train_epochs": 20.0,
    "learning_rate": 1e-3,
    "num_ppo_epochs": 2,
}


@dataclass
class Options(OnlineOptions):
    demo: ClassVar = DEMO

    num_generations: int = option(1, "Completions for each prompt; batch sizes count prompts", at_least=1)
    num_ppo_epochs: int = option(4, "Passes over each step's completions", at_least=1)
    num_mini_batches: int = option(1, "Updates in each pass", at_least=1)
    kl_coef: float = option(0.05, "Each token's penalty for log p - log p_ref; 0 needs no reference", at_least=0)
    cliprange: float = option(0.2, "How far the ratio to the sampling policy may move", at_least=0, at_most=1)
    cliprange_value: float = option(0.2, "How far a value may move", at_least=0)
    vf_coef: float = option(0.1, "Weight of the value loss", at_least=0)
    gamma: float = option(1.0, "Discount", at_least=0, at_most=1)
    lam: float = option(0.95, "GAE's lambda", at_least=0, at_most=1)
    missing_eos_penalty: float = option(0.0, "Taken from the reward of a completion that is cut off", at_least=0)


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


def main(run: Run[Options]) -> None:
    options = run.options
    if (options.global_batch_size or math.inf) < options.num_mini_batches * run.world.size > run.world.size:
        logger.warning("--num_mini_batches is cut to the number of prompts that a process has in a step")
    rollouts = Rollouts(run, copies=options.num_generations, needs_reference=options.kl_coef > 0)
    objective = Objective(options, rollouts)
    task = rollouts.task(
        loss_weights={"policy_loss": 1.0, "value_loss": options.vf_coef},
        build_model=objective.build,
        before_step=objective.roll_out,
        pools=True,
        compute_loss=objective.loss,
        passes_per_step=options.num_ppo_epochs,
        updates_per_pass=options.num_mini_batches,
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
