"""GRPO: samples a group of completions for each prompt, and moves towards those that beat their group's reward.

accelerate launch scripts/train_grpo.py        # a small model on the built-in sample
accelerate launch scripts/train_grpo.py --model outputs/sft/final --train_data problems.jsonl --reward_funcs accuracy
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import trainyard.quick_imports

import torch

from modeling.llm.policy_losses import clipped_policy_loss, group_advantages, kl_estimate
from scripts.llm.online_options import OnlineOptions
from scripts.llm.rollouts import Rollouts
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, Sums
from training.train import train

DEMO = {"num_generations": 32, "global_batch_size": 8, "num_train_epochs": 25.0, "learning_rate": 1e-3, "beta": 0.01}


@dataclass
class Options(OnlineOptions):
    demo: ClassVar = DEMO

    num_generations: int = option(8, "Completions for each prompt; batch sizes count prompts", at_least=2)
    beta: float = option(0.04, "Weight of the KL from the reference model; 0 needs none", at_least=0)
    epsilon: float = option(0.2, "How far the ratio to the sampling policy may fall", at_least=0, at_most=1)
    epsilon_high: float | None = option(None, "How far it may rise (default: --epsilon)", at_least=0)
    num_iterations: int = option(1, "Updates on each step's completions", at_least=1)
    scale_rewards: bool = option(True, "Divide advantages by their group's standard deviation")


@dataclass
class Objective:
    options: Options
    rollouts: Rollouts

    def roll_out(self, model: Any, prompts: Batch) -> Batch:
        options, batch = self.options, self.rollouts.roll_out(model, prompts)
        groups = batch["rewards"].view(-1, options.num_generations)
        advantages = group_advantages(groups, options.scale_rewards).flatten()
        batch["advantages"] = advantages.repeat_interleave(batch["metrics"]["completion_length"])
        batch["metrics"]["tied_groups"] = (groups == groups[:, :1]).all(1).repeat_interleave(options.num_generations)
        if options.num_iterations > 1:
            batch["old"] = self.rollouts.log_probs(model, batch)[0]
        batch["counts"] = self.rollouts.counts(batch, "policy_loss", *(("kl_loss", "kl") if options.beta else ()))
        return batch

    def loss(self, model: Any, batch: Batch) -> Sums:
        options = self.options
        log_probs, _, router_loss = self.rollouts.log_probs(model, batch)
        old = batch.get("old", log_probs.detach())
        above = options.epsilon if options.epsilon_high is None else options.epsilon_high
        terms: dict[str, torch.Tensor] = {}
        terms["policy_loss"] = clipped_policy_loss(log_probs, old, batch["advantages"], options.epsilon, above)
        if options.beta:
            terms["kl_loss"] = terms["kl"] = kl_estimate(log_probs, batch["reference"])
        return self.rollouts.sums(model, batch, router_loss, **terms)


def main(run: Run[Options]) -> None:
    options = run.options
    rollouts = Rollouts(run, copies=options.num_generations, needs_reference=options.beta > 0)
    objective = Objective(options, rollouts)
    task = rollouts.task(
        loss_weights={"policy_loss": 1.0, **({"kl_loss": options.beta} if options.beta else {})},
        before_step=objective.roll_out,
        compute_loss=objective.loss,
        passes_per_step=options.num_iterations,
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
