from dataclasses import dataclass
from typing import Any

import torch

from modeling.llm.policy_losses import clipped_policy_loss, group_advantages, kl_estimate
from scripts.train_grpo import Options
from training.task import Batch, Sums
from trainyard.released.scripts.llm.rollouts import Rollouts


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
