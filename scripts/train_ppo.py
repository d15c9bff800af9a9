"""PPO: samples completions, and trains the policy and a value head on them for a few passes. That is one step.

accelerate launch scripts/train_ppo.py        # a small model on the built-in sample
accelerate launch scripts/train_ppo.py --model sft/final --train_data prompts.jsonl --reward_model rm/final
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import trainyard.quick_imports

import torch
from torch import nn

from data_prep.llm.chat.template import ChatTemplate
from llm_training.export import export_fields
from llm_training.generation.options import OnlineOptions
from llm_training.generation.rollouts import Rollouts, collate_prompts, load_prompts, metric_counts, metric_sums
from llm_training.generation.scoring import RewardScorer
from llm_training.loading import open_source
from llm_training.model import TunedModel
from modeling.llm.forward import by_row, plain_head, scalar_outputs
from modeling.llm.policy_losses import clipped_policy_loss, clipped_value_loss, generalized_advantages, kl_estimate
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, MicroBatch, Sums, Task
from training.train import train
from training.trainer import Trainer, split_into
from trainyard import data_rules
from trainyard.errors import UserError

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
class PPO:
    options: Options
    tuned: TunedModel
    rollouts: Rollouts

    def build_model(self, template: ChatTemplate | None) -> Any:
        """Gives the policy a value head, which reads its last hidden states."""
        model = self.rollouts.build_policy(template)
        head = plain_head(model)
        if head is None or self.tuned.forward.logit_shape is None:
            raise UserError("PPO needs a model whose head is a plain linear layer, without an adapter on it")
        value_head = nn.Linear(head.in_features, 1)
        nn.init.zeros_(value_head.weight)
        nn.init.zeros_(value_head.bias)
        model.companions["value"] = value_head
        return model

    def step(self, trainer: Trainer, prompts: list[MicroBatch]) -> None:
        rollouts = self.collect(trainer, prompts)
        for _ in range(self.options.num_ppo_epochs):
            for minibatch in split_into(rollouts, self.options.num_mini_batches):
                trainer.update(self.loss, minibatch)

    def collect(self, trainer: Trainer, prompts: Iterable[MicroBatch]) -> list[MicroBatch]:
        rollouts = [trainer.map(partial(self.roll_out, trainer=trainer), micro_batch) for micro_batch in prompts]
        whiten_advantages(trainer, rollouts)
        return rollouts

    def roll_out(self, model: Any, prompts: Batch, trainer: Trainer) -> Batch:
        options = self.options
        batch = self.rollouts.generate(model, prompts, trainer)
        batch["old_logps"], batch["old_values"], _ = self.logps_and_values(model, batch)
        batch["advantages"] = self.advantages(batch)
        batch["returns"] = batch["advantages"] + batch["old_values"]

        num_targets = len(batch["targets"])
        counts = {"policy_loss": num_targets, "value_loss": num_targets}
        if options.kl_coef:
            counts["kl"] = num_targets
        batch["counts"] = {**counts, **metric_counts(batch), **self.tuned.side_counts(batch)}
        return batch

    def advantages(self, batch: Batch) -> torch.Tensor:
        """Gives [targets]. Each token pays for its KL, and the last one of a completion gets the reward."""
        options = self.options
        lengths = batch["completion_lengths"]
        if options.kl_coef:
            rewards = -options.kl_coef * (batch["old_logps"] - batch["ref_logps"])
        else:
            rewards = torch.zeros_like(batch["old_logps"])
        last_tokens = lengths.cumsum(0) - 1
        penalties = torch.where(batch["has_ended"], 0.0, options.missing_eos_penalty)
        rewards[last_tokens] += batch["rewards"] - penalties

        values = by_row(batch["old_values"], batch)  # [completions, longest]
        advantages = generalized_advantages(by_row(rewards, batch), values, options.gamma, options.lam)
        is_token = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        return advantages[is_token]

    def logps_and_values(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Both are [targets]. The third result is the experts' balance loss."""
        logps, states, router_loss = self.rollouts.log_probs(model, batch)
        return logps, scalar_outputs(model.companions["value"], states), router_loss

    def loss(self, model: Any, batch: Batch) -> Sums:
        options = self.options
        logps, values, router_loss = self.logps_and_values(model, batch)
        clip = options.cliprange
        policy_losses = clipped_policy_loss(logps, batch["old_logps"], batch["advantages"], clip, clip)
        value_losses = clipped_value_loss(values, batch["old_values"], batch["returns"], options.cliprange_value)

        sums = {"policy_loss": policy_losses.sum(), "value_loss": value_losses.sum()}
        if options.kl_coef:
            sums["kl"] = kl_estimate(batch["old_logps"], batch["ref_logps"]).sum()
        return {**sums, **metric_sums(batch), **self.tuned.side_losses(model, batch, router_loss)}


def whiten_advantages(trainer: Trainer, rollouts: list[MicroBatch]) -> None:
    """Gives the advantages a mean of 0 and a variance of 1, over the micro-batches of all ranks."""

    def moments(rollout: MicroBatch) -> dict[str, Any]:
        advantages = rollout.batch["advantages"].double()
        return {"count": len(advantages), "sum": advantages.sum(), "squares": advantages.square().sum()}

    totals = trainer.sum(moments, rollouts)
    mean = totals["sum"] / totals["count"]
    variance = max(0.0, totals["squares"] / totals["count"] - mean**2)
    for rollout in rollouts:
        rollout.batch["advantages"] = (rollout.batch["advantages"] - mean) / math.sqrt(variance + 1e-8)


def check_mini_batches(options: Options, processes: int) -> None:
    """A step would otherwise make fewer updates than were asked for, and the layout would decide how many."""
    if options.num_mini_batches == 1 or not options.global_batch_size or data_rules.is_earlier_run():
        return
    if math.ceil(options.global_batch_size / processes) < options.num_mini_batches:
        raise UserError(
            f"--num_mini_batches {options.num_mini_batches} needs as many prompts on each of {processes} process(es), "
            f"but --global_batch_size is {options.global_batch_size}. Raise that, or use fewer of either"
        )


def main(run: Run[Options]) -> None:
    options = run.options
    check_mini_batches(options, run.world.size)
    scorer = RewardScorer(run)
    source = open_source(run)
    tuned = TunedModel(run, source, without_dropout=True)
    rollouts = Rollouts(run, tuned, scorer, options.num_generations, with_reference=options.kl_coef > 0)
    data = load_prompts(run, source, scorer, options.num_generations)
    ppo = PPO(options, tuned, rollouts)

    task = Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        show_example=data.show_example,
        collate=collate_prompts,
        step=ppo.step,
        minibatches=options.num_mini_batches,
        prepare_evaluation=ppo.collect,
        compute_loss=ppo.loss,
        loss_weights={"policy_loss": 1.0, "value_loss": options.vf_coef, **tuned.side_loss_weights},
        throughput_unit="samples",
        **tuned.building_fields(data, partial(ppo.build_model, data.template), options.num_generations),
        **export_fields(tuned, data.template),
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
