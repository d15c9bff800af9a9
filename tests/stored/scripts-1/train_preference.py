"""Aligns a language model on preferences (DPO, CPO, SimPO, ORPO, KTO), or trains a reward model on them.

accelerate launch scripts/train_preference.py        # DPO of a small model on the built-in sample
accelerate launch scripts/train_preference.py --method dpo --model outputs/sft/final --train_data my_pairs.jsonl
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import trainyard.quick_imports

import numpy as np
import torch

from data_prep.llm.collator import Row, WithMismatch, collate, extra, sides
from data_prep.llm.columns import Purpose
from modeling.llm import preference_losses as losses
from modeling.llm.forward import Forward, by_row, pack_for_rewards
from modeling.llm.source import ModelSource
from scripts.llm.data import TextData, load_data, max_length
from scripts.llm.loading import load_frozen, open_reference, open_source
from scripts.llm.model import TunedModel
from scripts.llm.options import LanguageModelOptions
from training.command_line import option
from training.run import Run, run_script
from training.task import Batch, Reference, Sums
from training.train import train
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
DEMO = {"num_train_epochs": 3.0, "global_batch_size": 8, "learning_rate": 3e-4}
PAIR_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")
_METHODS_OF_OPTION = {
    "beta": ("dpo", "cpo", "simpo", "orpo", "kto"),
    "loss_type": ("dpo", "cpo"),
    "label_smoothing": ("dpo", "cpo", "simpo"),
    "ref_model": ("dpo", "kto"),
    "rpo_alpha": ("dpo",),
    "cpo_alpha": ("cpo", "simpo"),
    "simpo_gamma": ("simpo",),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
    "center_rewards_coefficient": ("rm",),
}


@dataclass
class Options(LanguageModelOptions):
    method: Literal["dpo", "cpo", "simpo", "orpo", "kto", "rm"] = option("dpo", "rm trains a reward model")
    beta: float | None = option(None, "Default: 0.1, or 2 for simpo. For orpo, the paper's lambda", at_least=1e-9)
    loss_type: losses.LossType = option("sigmoid", "For dpo and cpo")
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
        defaults, method = super().defaults_for(given), given.get("method", "dpo")
        if method != "rm":
            defaults["beta"] = 2.0 if method == "simpo" else 0.1
        if method in ("cpo", "simpo"):
            defaults["cpo_alpha"] = float(method == "cpo")
        if method != "rm" and given.get("model") and not given.get("from_scratch"):
            defaults["learning_rate"] = 1e-6 if given.get("train_type") == "full" else 5e-5
        return {**defaults, **({} if given.get("model") or given.get("train_data") else DEMO)}

    @classmethod
    def unused_with(cls, values: Mapping[str, Any]) -> set[str]:
        others = {name for name, methods in _METHODS_OF_OPTION.items() if values["method"] not in methods}
        return super().unused_with(values) | others

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, methods in _METHODS_OF_OPTION.items():
            if self.method not in methods and not self.is_default(name):
                raise UserError(f"--{name} needs --method {' or '.join(methods)}, not {self.method}")
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise UserError("--label_smoothing needs --loss_type sigmoid")

    @property
    def nll_weight(self) -> float:
        return 1.0 if self.method == "orpo" else self.rpo_alpha or self.cpo_alpha or 0.0


def answer_log_probs(model: Any, batch: Batch, forward: Forward) -> tuple[torch.Tensor, torch.Tensor]:
    """S of each row, and the experts' balance loss."""
    states, router_loss = forward.states(model, batch)
    return by_row(forward.log_probs(model, states, batch["targets"]), batch).sum(1), router_loss


def pair_metrics(rewards: torch.Tensor, size: torch.Tensor) -> Sums:
    """A lead within the rounding error of numbers of this `size` is a tie, and counts as wrong in any layout."""
    margins = losses.gap(rewards)
    values = ((margins > 1e-5 * size.abs().sum(1)), margins, rewards[:, 0], rewards[:, 1])
    return {name: value.sum() for name, value in zip(PAIR_METRICS, values, strict=True)}


@dataclass
class Objective:
    options: Options
    tuned: TunedModel
    source: ModelSource

    def collate(self, rows: list[Row], _: list[np.random.Generator]) -> Batch:
        method, pairs = self.options.method, len(rows)
        counts = dict.fromkeys(("preference_loss", *PAIR_METRICS), pairs)
        if method == "rm":
            tokens = [np.asarray(side["tokens"]) for row in rows for side in sides(row)]
            batch = pack_for_rewards(tokens, self.source.setting("pad_token_id"))
            batch["margins"] = torch.tensor([extra(row).get("margin", 0.0) for row in rows])
        else:
            batch = collate(rows)
            batch["sizes"] = torch.tensor(batch["targets_per_row"])
        if "reference" in rows[0]:
            batch["reference"] = torch.from_numpy(np.stack([row["reference"] for row in rows]))
        if method == "kto":
            batch["is_good"] = torch.tensor([extra(row)["label"] for row in rows])
            batch["mismatch"] = collate([row["mismatch"] for row in rows])
            counts.update(chosen_reward=(good := int(batch["is_good"].sum())), rejected_reward=pairs - good, kl=pairs)
        if self.options.nll_weight:
            counts["nll_loss"] = sum(batch["targets_per_row"][::2])
        return {**batch, "counts": self.tuned.counts(batch, **counts)}

    def pair_loss(self, model: Any, batch: Batch) -> Sums:
        options, beta = self.options, self.options.beta or 0.0
        sums, router_loss = answer_log_probs(model, batch, self.tuned.forward)
        sums, sizes = sums.view(-1, 2), batch["sizes"].view(-1, 2)
        per = sizes if options.method in ("simpo", "orpo") or options.loss_type == "ipo" else 1
        scores = sums - batch.get("reference", 0)
        if options.method == "orpo":
            loss = losses.odds_ratio(scores / per, beta)
        else:
            margin = options.simpo_gamma if options.method == "simpo" else 0.0
            loss = losses.contrast(scores / per, beta, options.loss_type, options.label_smoothing, margin)
        nll = {"nll_loss": -sums[:, 0].sum()} if options.nll_weight else {}
        metrics = pair_metrics(beta * scores / per, beta * sums / per)
        return self.tuned.sums(model, batch, router_loss, preference_loss=loss.sum(), **nll, **metrics)

    def reward_loss(self, model: Any, batch: Batch) -> Sums:
        rewards = self.tuned.forward.rewards(model, batch).view(-1, 2)
        loss = losses.bradley_terry(rewards, batch["margins"], self.options.center_rewards_coefficient).sum()
        return self.tuned.sums(model, batch, 0 * loss, preference_loss=loss, **pair_metrics(rewards, rewards))

    def measure_drift(self, model: Any, batch: Batch) -> Batch:
        """KTO's reference point is the mean of S - S_ref over mismatched answers, across the whole step."""
        drift = answer_log_probs(model, batch["mismatch"], self.tuned.forward)[0] - batch["reference"][:, 1]
        return {**batch, "pooled": {"drift": drift.sum(), "rows": len(drift)}}

    def kto_loss(self, model: Any, batch: Batch) -> Sums:
        options, beta, is_good = self.options, self.options.beta or 0.0, batch["is_good"]
        sums, router_loss = answer_log_probs(model, batch, self.tuned.forward)
        ratios, point = sums - batch["reference"][:, 0], max(0.0, batch["pooled"]["drift"] / batch["pooled"]["rows"])
        loss = losses.prospect(ratios, is_good, point, beta, options.desirable_weight, options.undesirable_weight)
        leads = torch.where(is_good, ratios - point, point - ratios)
        metrics = {
            "accuracy": (leads > 1e-5 * sums.abs()).sum(),
            "margin": beta * leads.sum(),
            "chosen_reward": beta * (ratios * is_good).sum(),
            "rejected_reward": beta * (ratios * ~is_good).sum(),
            "kl": ratios.new_tensor(point * len(ratios)),
        }
        return self.tuned.sums(model, batch, router_loss, preference_loss=loss.sum(), **metrics)


def make_reference(run: Run[Options], tuned: TunedModel, source: ModelSource, other: ModelSource | None) -> Reference:
    """S of both sides of a pair; for KTO, of the answer and of the mismatched one."""
    other_forward: list[Forward] = []

    def build_other() -> Any:
        assert other is not None
        model, forward = load_frozen(run, other, sharded=False)
        other_forward.append(forward)
        return model

    def compute(model: Any, batch: Batch) -> torch.Tensor:
        forward, parts = other_forward[0] if other else tuned.forward, filter(None, (batch, batch.get("mismatch")))
        return torch.stack([answer_log_probs(model, part, forward)[0] for part in parts], dim=1).view(-1, 2)

    return Reference(compute, 2, run.prepare(lambda: (other or source).signature), build_other if other else None)


def add_mismatches(run: Run[Options], data: TextData, source: ModelSource) -> None:
    options = run.options
    for split in filter(None, (data.train, data.eval)):
        split.rows = WithMismatch(split.rows, options.seed, max_length(options, source))
    if data.train:
        good = data.report["train"]["good_answers"]
        bad = len(data.train.lengths) - good
        if (
            not 0.9 * options.undesirable_weight * bad
            <= options.desirable_weight * good
            <= 1.5 * options.undesirable_weight * bad
        ):
            advice = "The paper advises weights that make the good ones count 1 to 4/3 as much as the bad"
            logger.info("There are %d good and %d bad answers. %s", good, bad, advice)


def main(run: Run[Options]) -> None:
    options, method = run.options, run.options.method
    source = open_source(run, gives_rewards=method == "rm")
    other = open_reference(run, source) if method in ("dpo", "kto") else None
    tuned = TunedModel(run, source, without_dropout=True)
    purpose: Purpose = "rewards" if method == "rm" else "labelled" if method == "kto" else "pairs"
    data = load_data(run, source, purpose)
    if method == "kto":
        add_mismatches(run, data, source)
    objective = Objective(options, tuned, source)
    task = tuned.task(
        data,
        loss_weights={"preference_loss": 1.0, **({"nll_loss": options.nll_weight} if options.nll_weight else {})},
        collate=objective.collate,
        compute_loss={"kto": objective.kto_loss, "rm": objective.reward_loss}.get(method, objective.pair_loss),
        before_step=objective.measure_drift if method == "kto" else None,
        pools=method == "kto",
        reference=make_reference(run, tuned, source, other) if method in ("dpo", "kto") else None,
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
