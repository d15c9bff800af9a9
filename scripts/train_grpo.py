"""GRPO: samples a group of completions for each prompt, and moves towards those that beat their group's reward.

accelerate launch scripts/train_grpo.py        # a small model on the built-in sample
accelerate launch scripts/train_grpo.py --model outputs/sft/final --train_data problems.jsonl --reward_funcs accuracy
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import trainyard.quick_imports

from llm_training.export import export_fields
from llm_training.generation.options import OnlineOptions
from llm_training.generation.rollouts import Rollouts, collate_prompts, load_prompts, metric_counts, metric_sums
from llm_training.generation.scoring import RewardScorer
from llm_training.loading import open_source
from llm_training.model import TunedModel
from modeling.llm.policy_losses import clipped_policy_loss, group_advantages, kl_estimate
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, MicroBatch, Sums, Task
from training.train import train
from training.trainer import Trainer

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
class GRPO:
    options: Options
    tuned: TunedModel
    rollouts: Rollouts

    def step(self, trainer: Trainer, prompts: list[MicroBatch]) -> None:
        rollouts = list(self.collect(trainer, prompts))
        for _ in range(self.options.num_iterations):
            trainer.update(self.loss, rollouts)

    def collect(self, trainer: Trainer, prompts: Iterable[MicroBatch]) -> Iterable[MicroBatch]:
        for micro_batch in prompts:
            yield trainer.map(partial(self.roll_out, trainer=trainer), micro_batch)

    def roll_out(self, model: Any, prompts: Batch, trainer: Trainer) -> Batch:
        options = self.options
        batch = self.rollouts.generate(model, prompts, trainer)
        rewards = batch["rewards"].view(-1, options.num_generations)  # [prompts, completions]
        advantages = group_advantages(rewards, options.scale_rewards).flatten()
        batch["advantages"] = advantages.repeat_interleave(batch["completion_lengths"])  # [targets]
        if options.num_iterations > 1:
            batch["old_logps"], _, _ = self.rollouts.log_probs(model, batch)

        # A group whose rewards are all the same has no advantages, so the model learns nothing from it.
        is_tied = (rewards == rewards[:, :1]).all(1)
        batch["metrics"]["tied_groups"] = is_tied.repeat_interleave(options.num_generations)

        num_targets = len(batch["targets"])
        batch["counts"] = {"policy_loss": num_targets, **metric_counts(batch), **self.tuned.side_counts(batch)}
        if options.beta:
            batch["counts"].update(kl_loss=num_targets, kl=num_targets)
        return batch

    def loss(self, model: Any, batch: Batch) -> Sums:
        options = self.options
        logps, _, router_loss = self.rollouts.log_probs(model, batch)  # [targets]
        # With one iteration, the policy that sampled is the one that is being updated.
        old_logps = batch.get("old_logps", logps.detach())
        epsilon_high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        policy_losses = clipped_policy_loss(logps, old_logps, batch["advantages"], options.epsilon, epsilon_high)

        sums = {"policy_loss": policy_losses.sum()}
        if options.beta:
            sums["kl_loss"] = kl_estimate(logps, batch["ref_logps"]).sum()
            sums["kl"] = sums["kl_loss"]  # The log shows a loss term times its weight, and this one as it is.
        return {**sums, **metric_sums(batch), **self.tuned.side_losses(model, batch, router_loss)}


def main(run: Run[Options]) -> None:
    options = run.options
    scorer = RewardScorer(run)
    source = open_source(run)
    tuned = TunedModel(run, source, without_dropout=True)
    rollouts = Rollouts(run, tuned, scorer, options.num_generations, with_reference=options.beta > 0)
    data = load_prompts(run, source, scorer, options.num_generations)
    grpo = GRPO(options, tuned, rollouts)

    loss_weights = {"policy_loss": 1.0}
    if options.beta:
        loss_weights["kl_loss"] = options.beta
    task = Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        show_example=data.show_example,
        collate=collate_prompts,
        step=grpo.step,
        prepare_evaluation=grpo.collect,
        compute_loss=grpo.loss,
        loss_weights={**loss_weights, **tuned.side_loss_weights},
        throughput_unit="samples",
        **tuned.building_fields(data, partial(rollouts.build_policy, data.template), options.num_generations),
        **export_fields(tuned, data.template),
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
