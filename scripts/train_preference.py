"""Aligns a language model on preferences (DPO, CPO, SimPO, ORPO, KTO), or trains a reward model on them.

accelerate launch scripts/train_preference.py        # DPO of a small model on the built-in sample
accelerate launch scripts/train_preference.py --method dpo --model outputs/sft/final --train_data my_pairs.jsonl
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import trainyard.quick_imports

import numpy as np
import torch

from data_prep.llm.collator import Row, WithMismatch, extra, sides
from llm_training.data import TextData, load_data
from llm_training.export import export_fields
from llm_training.loading import open_source
from llm_training.model import TunedModel
from llm_training.options import LanguageModelOptions
from llm_training.reference import ReferenceModel
from llm_training.row_limits import max_length
from modeling.llm.forward import Forward, by_row, pack_for_rewards
from modeling.llm.preference_losses import LossType, dpo_loss, kto_loss, orpo_loss, reward_model_loss
from modeling.llm.source import ModelSource
from training.command_line import option
from training.run import Run, run_script
from training.setup import Setup
from training.task import Batch, MicroBatch, Sums, Task
from training.train import train
from training.trainer import Trainer
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
DEMO = {"num_train_epochs": 3.0, "global_batch_size": 8, "learning_rate": 3e-4}
PAIR_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")
# Rounding can move a reward by this share of its size. A smaller lead counts as wrong, so that all layouts agree.
_TIE = 1e-5

Method = Literal["dpo", "cpo", "simpo", "orpo", "kto", "rm"]
# Each method takes these options, and refuses those of the others. A method that takes `ref_model` has a reference.
OPTIONS_OF_METHOD: dict[Method, tuple[str, ...]] = {
    "dpo": ("beta", "ref_model", "loss_type", "label_smoothing", "rpo_alpha"),
    "cpo": ("beta", "loss_type", "label_smoothing", "cpo_alpha"),
    "simpo": ("beta", "label_smoothing", "cpo_alpha", "simpo_gamma"),
    "orpo": ("beta",),
    "kto": ("beta", "ref_model", "desirable_weight", "undesirable_weight"),
    "rm": ("center_rewards_coefficient",),
}


@dataclass
class Options(LanguageModelOptions):
    method: Method = option("dpo", "rm trains a reward model")
    beta: float | None = option(None, "Default: 0.1, or 2 for simpo. For orpo, the paper's lambda", at_least=1e-9)
    loss_type: LossType = option("sigmoid", "For dpo and cpo")
    label_smoothing: float = option(0.0, "The chance that a pair is the wrong way round", at_least=0, at_most=0.5)
    ref_model: str | None = option(None, "For dpo and kto (default: --model as it starts)", is_path=True)
    rpo_alpha: float = option(0.0, "For dpo: weight of the chosen answers' cross-entropy", at_least=0)
    cpo_alpha: float | None = option(None, "The same for cpo (default: 1) and simpo (default: 0)", at_least=0)
    simpo_gamma: float = option(1.0, "The margin of simpo", at_least=0)
    desirable_weight: float = option(1.0, "For kto: weight of good answers", at_least=0)
    undesirable_weight: float = option(1.0, "For kto: weight of bad answers", at_least=0)
    center_rewards_coefficient: float = option(0.0, "For rm: keeps rewards near zero, often 0.01", at_least=0)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(given)
        method = given.get("method", "dpo")
        if method == "simpo":
            defaults.update(beta=2.0, cpo_alpha=0.0)
        elif method == "cpo":
            defaults.update(beta=0.1, cpo_alpha=1.0)
        elif "beta" in OPTIONS_OF_METHOD.get(method, ()):
            defaults.update(beta=0.1)
        if method != "rm" and given.get("model") and not given.get("from_scratch"):
            defaults["learning_rate"] = 1e-6 if given.get("train_type") == "full" else 5e-5
        if not (given.get("model") or given.get("train_data")):
            defaults.update(DEMO)
        return defaults

    @classmethod
    def unused_with(cls, values: Mapping[str, Any]) -> set[str]:
        return super().unused_with(values) | _options_of_other_methods(values["method"])

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in sorted(_options_of_other_methods(self.method)):
            if not self.is_default(name):
                methods = [method for method, names in OPTIONS_OF_METHOD.items() if name in names]
                raise UserError(f"--{name} needs --method {' or '.join(methods)}, not {self.method}")
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise UserError("--label_smoothing needs --loss_type sigmoid")

    @property
    def nll_weight(self) -> float:
        """The weight of the chosen answers' cross-entropy, which some methods add to their loss."""
        if self.method == "orpo":
            return 1.0
        return self.rpo_alpha or self.cpo_alpha or 0.0


def _options_of_other_methods(method: Method) -> set[str]:
    of_any_method = {name for names in OPTIONS_OF_METHOD.values() for name in names}
    return of_any_method - set(OPTIONS_OF_METHOD.get(method, ()))


@dataclass
class Pairs:
    """Each field is [pairs]. An answer's `logps` is the sum of its tokens' log-probabilities."""

    chosen_logps: torch.Tensor
    rejected_logps: torch.Tensor
    ref_chosen_logps: torch.Tensor
    """These two are zeros for a method without a reference."""
    ref_rejected_logps: torch.Tensor
    chosen_lengths: torch.Tensor
    rejected_lengths: torch.Tensor


class PairLosses(NamedTuple):
    """Each field is [pairs]. The rewards are only logged."""

    losses: torch.Tensor
    chosen_rewards: torch.Tensor
    rejected_rewards: torch.Tensor


def dpo(pairs: Pairs, beta: float, options: Options) -> PairLosses:
    chosen_logratios = pairs.chosen_logps - pairs.ref_chosen_logps
    rejected_logratios = pairs.rejected_logps - pairs.ref_rejected_logps
    if options.loss_type == "ipo":
        chosen_logratios = chosen_logratios / pairs.chosen_lengths
        rejected_logratios = rejected_logratios / pairs.rejected_lengths
    losses = dpo_loss(chosen_logratios, rejected_logratios, beta, options.loss_type, options.label_smoothing)
    return PairLosses(losses, beta * chosen_logratios, beta * rejected_logratios)


def simpo(pairs: Pairs, beta: float, options: Options) -> PairLosses:
    chosen_mean_logps = pairs.chosen_logps / pairs.chosen_lengths
    rejected_mean_logps = pairs.rejected_logps / pairs.rejected_lengths
    losses = dpo_loss(
        chosen_mean_logps,
        rejected_mean_logps,
        beta,
        label_smoothing=options.label_smoothing,
        margin=options.simpo_gamma,
    )
    return PairLosses(losses, beta * chosen_mean_logps, beta * rejected_mean_logps)


def orpo(pairs: Pairs, beta: float, options: Options) -> PairLosses:
    chosen_mean_logps = pairs.chosen_logps / pairs.chosen_lengths
    rejected_mean_logps = pairs.rejected_logps / pairs.rejected_lengths
    losses = orpo_loss(chosen_mean_logps, rejected_mean_logps, beta)
    return PairLosses(losses, beta * chosen_mean_logps, beta * rejected_mean_logps)


PAIR_METHODS: dict[Method, Callable[[Pairs, float, Options], PairLosses]] = {
    "dpo": dpo,
    "cpo": dpo,  # CPO is DPO without a reference, plus the cross-entropy of `nll_weight`.
    "simpo": simpo,
    "orpo": orpo,
}


def answer_log_probs(model: Any, batch: Batch, forward: Forward) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the summed log-probability of each answer as [rows], and the experts' balance loss."""
    states, router_loss = forward.states(model, batch)
    token_logps = forward.log_probs(model, states, batch["targets"])  # [targets]
    return by_row(token_logps, batch).sum(1), router_loss


def reward_metrics(chosen_rewards: torch.Tensor, rejected_rewards: torch.Tensor, sizes: torch.Tensor) -> Sums:
    """`sizes` says how large the numbers are from which each pair's rewards were computed."""
    margins = chosen_rewards - rejected_rewards
    return {
        "accuracy": (margins > _TIE * sizes).sum(),
        "margin": margins.sum(),
        "chosen_reward": chosen_rewards.sum(),
        "rejected_reward": rejected_rewards.sum(),
    }


def stack_references(rows: list[Row]) -> torch.Tensor:
    """Gives [rows, 2], from the column that the reference pass has added."""
    return torch.from_numpy(np.stack([row["reference"] for row in rows]))


@dataclass
class PairTraining:
    """Trains by one of `PAIR_METHODS`. In a batch, each chosen answer is followed by its rejected one."""

    options: Options
    tuned: TunedModel
    reference: ReferenceModel | None

    def reference_pass(self, setup: Setup) -> None:
        reference = self.reference
        assert reference is not None

        def ref_logps(model: Any, batch: Batch) -> torch.Tensor:
            logps, _ = answer_log_probs(model, batch, reference.forward)
            return logps.view(-1, 2)

        setup.add_column("reference", ref_logps, 2, reference.identity, reference.build_model)

    def collate(self, rows: list[Row], _generators: list[np.random.Generator]) -> Batch:
        batch = self.tuned.collate(rows)
        batch["answer_lengths"] = torch.tensor(batch["targets_per_row"]).view(-1, 2)
        batch["ref_logps"] = stack_references(rows) if "reference" in rows[0] else torch.zeros(len(rows), 2)
        counts = dict.fromkeys(("preference_loss", *PAIR_METRICS), len(rows))
        if self.options.nll_weight:
            counts["nll_loss"] = sum(batch["targets_per_row"][::2])
        batch["counts"] = {**counts, **self.tuned.side_counts(batch)}
        return batch

    def loss(self, model: Any, batch: Batch) -> Sums:
        options = self.options
        method = PAIR_METHODS[options.method]
        beta = options.beta or 0.0
        logps, router_loss = answer_log_probs(model, batch, self.tuned.forward)
        pairs = Pairs(*logps.view(-1, 2).unbind(1), *batch["ref_logps"].unbind(1), *batch["answer_lengths"].unbind(1))
        losses, chosen_rewards, rejected_rewards = method(pairs, beta, options)

        sums = {"preference_loss": losses.sum()}
        if options.nll_weight:
            sums["nll_loss"] = -pairs.chosen_logps.sum()

        # A reward that has the reference taken off is small, but it was rounded while it was still large.
        zeros = torch.zeros_like(pairs.ref_chosen_logps)
        whole = method(replace(pairs, ref_chosen_logps=zeros, ref_rejected_logps=zeros), beta, options)
        metrics = reward_metrics(
            chosen_rewards, rejected_rewards, whole.chosen_rewards.abs() + whole.rejected_rewards.abs()
        )
        return {**sums, **metrics, **self.tuned.side_losses(model, batch, router_loss)}


def pair_task(run: Run[Options]) -> Task:
    options = run.options
    source = open_source(run)
    tuned = TunedModel(run, source, without_dropout=True)
    reference = ReferenceModel(run, tuned) if "ref_model" in OPTIONS_OF_METHOD[options.method] else None
    data = load_data(run, source, "pairs")
    training = PairTraining(options, tuned, reference)

    loss_weights = {"preference_loss": 1.0}
    if options.nll_weight:
        loss_weights["nll_loss"] = options.nll_weight
    return Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        show_example=data.show_example,
        before_training=training.reference_pass if reference else None,
        collate=training.collate,
        compute_loss=training.loss,
        loss_weights={**loss_weights, **tuned.side_loss_weights},
        flops=tuned.flops,
        **tuned.building_fields(data),
        **export_fields(tuned, data.template),
    )


@dataclass
class KTO:
    """Trains on single answers that are labelled good or bad. A "mismatch" is a prompt with another row's answer."""

    options: Options
    tuned: TunedModel
    reference: ReferenceModel

    def reference_pass(self, setup: Setup) -> None:
        def ref_logps(model: Any, batch: Batch) -> torch.Tensor:
            of_answers, _ = answer_log_probs(model, batch, self.reference.forward)
            of_mismatches, _ = answer_log_probs(model, batch["mismatch"], self.reference.forward)
            return torch.stack([of_answers, of_mismatches], dim=1)

        setup.add_column("reference", ref_logps, 2, self.reference.identity, self.reference.build_model)

    def collate(self, rows: list[Row], _generators: list[np.random.Generator]) -> Batch:
        batch = self.tuned.collate(rows)
        batch["mismatch"] = self.tuned.collate([row["mismatch"] for row in rows])
        batch["is_desirable"] = torch.tensor([extra(row)["label"] for row in rows])
        if "reference" in rows[0]:
            batch["ref_logps"], batch["mismatch"]["ref_logps"] = stack_references(rows).unbind(1)

        num_desirable = int(batch["is_desirable"].sum())
        batch["counts"] = {
            **dict.fromkeys(("preference_loss", "accuracy", "margin", "kl"), len(rows)),
            "chosen_reward": num_desirable,
            "rejected_reward": len(rows) - num_desirable,
            **self.tuned.side_counts(batch),
        }
        return batch

    def step(self, trainer: Trainer, micro_batches: list[MicroBatch]) -> None:
        trainer.update(self.loss, self.with_reference_point(trainer, micro_batches))

    def with_reference_point(self, trainer: Trainer, micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
        """The reference point estimates KL(policy || reference), from the mismatches of all ranks."""

        def sum_logratios(model: Any, batch: Batch) -> dict[str, Any]:
            logps, _ = answer_log_probs(model, batch["mismatch"], self.tuned.forward)
            logratios = logps - batch["mismatch"]["ref_logps"]
            return {"sum": logratios.sum(), "count": len(logratios)}

        micro_batches = list(micro_batches)
        totals = trainer.sum(lambda micro_batch: trainer.no_grad(sum_logratios, micro_batch), micro_batches)
        for micro_batch in micro_batches:
            micro_batch.batch["kl"] = max(0.0, totals["sum"] / totals["count"])
        return micro_batches

    def loss(self, model: Any, batch: Batch) -> Sums:
        options = self.options
        beta = options.beta or 0.0
        is_desirable = batch["is_desirable"]
        kl = batch["kl"]
        logps, router_loss = answer_log_probs(model, batch, self.tuned.forward)
        logratios = logps - batch["ref_logps"]  # [rows]
        losses = kto_loss(logratios, is_desirable, kl, beta, options.desirable_weight, options.undesirable_weight)

        margins = torch.where(is_desirable, logratios - kl, kl - logratios)
        return {
            "preference_loss": losses.sum(),
            "accuracy": (margins > _TIE * logps.abs()).sum(),
            "margin": beta * margins.sum(),
            "chosen_reward": beta * torch.where(is_desirable, logratios, 0.0).sum(),
            "rejected_reward": beta * torch.where(is_desirable, 0.0, logratios).sum(),
            "kl": logratios.new_full((), kl * len(logratios)),
            **self.tuned.side_losses(model, batch, router_loss),
        }


def add_mismatches(run: Run[Options], data: TextData, source: ModelSource) -> None:
    options = run.options
    for split in (data.train, data.eval):
        if split:
            split.rows = WithMismatch(split.rows, options.seed, max_length(run, source))
    if data.train is None:
        return
    num_good = data.report["train"]["good_answers"]
    num_bad = len(data.train.lengths) - num_good
    weight_of_good = options.desirable_weight * num_good
    weight_of_bad = options.undesirable_weight * num_bad
    if not 0.9 * weight_of_bad <= weight_of_good <= 1.5 * weight_of_bad:
        advice = "The paper advises weights that make the good ones count 1 to 4/3 as much as the bad"
        logger.info("There are %d good and %d bad answers. %s", num_good, num_bad, advice)


def kto_task(run: Run[Options]) -> Task:
    source = open_source(run)
    tuned = TunedModel(run, source, without_dropout=True)
    kto = KTO(run.options, tuned, ReferenceModel(run, tuned))
    data = load_data(run, source, "labelled")
    add_mismatches(run, data, source)
    return Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        show_example=data.show_example,
        before_training=kto.reference_pass,
        collate=kto.collate,
        step=kto.step,
        prepare_evaluation=kto.with_reference_point,
        compute_loss=kto.loss,
        loss_weights={"preference_loss": 1.0, **tuned.side_loss_weights},
        flops=tuned.flops,
        **tuned.building_fields(data),
        **export_fields(tuned, data.template),
    )


@dataclass
class RewardTraining:
    """Trains a model with one output to give the chosen answer a higher reward than the rejected one."""

    options: Options
    tuned: TunedModel

    def collate(self, rows: list[Row], _generators: list[np.random.Generator]) -> Batch:
        tokens = [np.asarray(side["tokens"]) for row in rows for side in sides(row)]
        batch = pack_for_rewards(tokens, self.tuned.source.setting("pad_token_id"))
        batch["margins"] = torch.tensor([extra(row).get("margin", 0.0) for row in rows])
        counts = dict.fromkeys(("preference_loss", *PAIR_METRICS), len(rows))
        batch["counts"] = {**counts, **self.tuned.side_counts(batch)}
        return batch

    def loss(self, model: Any, batch: Batch) -> Sums:
        chosen_rewards, rejected_rewards = self.tuned.forward.rewards(model, batch).view(-1, 2).unbind(1)
        centering = self.options.center_rewards_coefficient
        losses = reward_model_loss(chosen_rewards, rejected_rewards, batch["margins"], centering)
        metrics = reward_metrics(chosen_rewards, rejected_rewards, chosen_rewards.abs() + rejected_rewards.abs())
        side_losses = self.tuned.side_losses(model, batch, router_loss=losses.new_zeros(()))
        return {"preference_loss": losses.sum(), **metrics, **side_losses}


def reward_model_task(run: Run[Options]) -> Task:
    source = open_source(run, gives_rewards=True)
    tuned = TunedModel(run, source, without_dropout=True)
    data = load_data(run, source, "rewards")
    training = RewardTraining(run.options, tuned)
    return Task(
        train=data.train,
        eval=data.eval,
        data_report=data.report,
        show_example=data.show_example,
        collate=training.collate,
        compute_loss=training.loss,
        loss_weights={"preference_loss": 1.0, **tuned.side_loss_weights},
        flops=tuned.flops,
        **tuned.building_fields(data),
        **export_fields(tuned, data.template),
    )


def main(run: Run[Options]) -> None:
    if run.options.method == "kto":
        task = kto_task(run)
    elif run.options.method == "rm":
        task = reward_model_task(run)
    else:
        task = pair_task(run)
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
