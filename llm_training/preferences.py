"""The data of train_preference.py: its batches, the reference model's answers, and the metrics of pairs."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from data_prep.llm.collator import Row, WithMismatch, extra, sides
from llm_training.data import TextData, load_data
from llm_training.loading import load_frozen
from llm_training.policy import Policy
from llm_training.sources import Sources
from modeling.llm.forward import pack_for_rewards
from modeling.llm.language_model import LanguageModel
from training.run import Run
from training.setup import Setup
from training.task import Batch, Split, Sums

logger = logging.getLogger(__name__)
# Rounding can move a reward by this share of its size. A smaller lead counts as wrong, so that all layouts agree.
_TIE = 1e-5


def load_labelled(run: Run[Any], sources: Sources, desirable_weight: float, undesirable_weight: float) -> TextData:
    """Loads answers that are labelled good or bad. Each row gets a "mismatch": its prompt with another row's answer."""
    data = load_data(run, sources, "labelled")
    if data.train:
        num_good = data.report["train"]["good_answers"]
        num_bad = len(data.train.lengths) - num_good
        weight_of_bad = undesirable_weight * num_bad
        if not 0.9 * weight_of_bad <= desirable_weight * num_good <= 1.5 * weight_of_bad:
            advice = "The paper advises weights that make the good ones count 1 to 4/3 as much as the bad"
            logger.info("There are %d good and %d bad answers. %s", num_good, num_bad, advice)

    def with_mismatches(split: Split | None) -> Split | None:
        return replace(split, rows=WithMismatch(split.rows, run.options.seed, data.max_length)) if split else None

    return replace(data, train=with_mismatches(data.train), eval=with_mismatches(data.eval))


def collate_pairs(policy: Policy, rows: list[Row]) -> Batch:
    """Each chosen answer is followed by its rejected one. `answer_lengths` and `ref_logps` are [pairs, 2]."""
    batch = policy.collate(rows)
    batch["answer_lengths"] = torch.tensor(batch["targets_per_row"]).view(-1, 2)
    batch["ref_logps"] = _stack_references(rows)
    return batch


def collate_labelled(policy: Policy, rows: list[Row]) -> Batch:
    """`is_desirable` and `ref_logps` are [rows]. `mismatch` is a batch itself, with `ref_logps` of its own."""
    batch = policy.collate(rows)
    batch["mismatch"] = policy.collate([row["mismatch"] for row in rows])
    batch["is_desirable"] = torch.tensor([extra(row)["label"] for row in rows])
    batch["ref_logps"], batch["mismatch"]["ref_logps"] = _stack_references(rows).unbind(1)
    return batch


def collate_for_rewards(policy: Policy, rows: list[Row]) -> Batch:
    """Each chosen conversation is followed by its rejected one. `margins` is [pairs]."""
    tokens = [np.asarray(side["tokens"]) for row in rows for side in sides(row)]
    batch = pack_for_rewards(tokens, policy.sources.model.setting("pad_token_id"))
    batch["margins"] = torch.tensor([extra(row).get("margin", 0.0) for row in rows])
    return batch


def _stack_references(rows: list[Row]) -> torch.Tensor:
    """[rows, 2]. They are zeros without a reference, and during its pass."""
    if "reference" not in rows[0]:
        return torch.zeros(len(rows), 2)
    return torch.from_numpy(np.stack([row["reference"] for row in rows]))


def reference_pass(policy: Policy, setup: Setup) -> None:
    """For `Task.before_training`. Asks the reference model about each example once, and then lets go of it."""
    run = policy.run
    option = policy.sources.reference_option
    assert option is not None
    source = policy.sources.by_option[option]
    is_policy = option == "model"

    @cache
    def load_other() -> LanguageModel:
        return load_frozen(run, source, policy.data.images, sharded=False)

    def log_probs(module: Any, batch: Batch) -> torch.Tensor:
        reference = policy.bind(module) if is_policy else load_other()
        logps = reference.answer_log_probs(batch)
        if "mismatch" in batch:
            return torch.stack([logps, reference.answer_log_probs(batch["mismatch"])], dim=1)
        return logps.view(-1, 2)

    identity = run.prepare(lambda: source.signature)
    setup.add_column("reference", log_probs, 2, identity, None if is_policy else lambda: load_other().module)


def count_right(margins: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Counts the margins above 0. `sizes` says how large the numbers are from which each was computed."""
    return (margins > _TIE * sizes).sum()


def pair_metrics(chosen_rewards: torch.Tensor, rejected_rewards: torch.Tensor, sizes: torch.Tensor) -> Sums:
    """The sums that are logged for pairs. Each argument is [pairs], and `sizes` is for `count_right`."""
    margins = chosen_rewards - rejected_rewards
    return {
        "accuracy": count_right(margins, sizes),
        "margin": margins.sum(),
        "chosen_reward": chosen_rewards.sum(),
        "rejected_reward": rejected_rewards.sum(),
    }
