from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep.llm.collator import Row, collate, extra, sides
from llm_training.loading import load_frozen
from modeling.llm.forward import Forward, pack_for_rewards
from modeling.llm.source import ModelSource
from scripts.train_preference import PAIR_METRICS, Options, answer_log_probs, reward_metrics
from training.run import Run
from training.task import Batch, Reference, Sums
from trainyard.released.modeling.llm import preference_losses as losses
from trainyard.released.scripts.llm.model import TunedModel


def pair_metrics(rewards: torch.Tensor, size: torch.Tensor) -> Sums:
    return reward_metrics(rewards[:, 0], rewards[:, 1], size.abs().sum(1))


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
