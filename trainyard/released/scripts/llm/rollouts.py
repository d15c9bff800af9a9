from typing import Any

import torch

from llm_training import rollouts
from llm_training.loading import open_source
from llm_training.scoring import RewardScorer
from training.run import Run
from training.task import Batch, Sums, Task
from trainyard.released.scripts.llm.model import TunedModel


class Rollouts(rollouts.Rollouts):
    tuned: TunedModel

    def __init__(self, run: Run[Any], copies: int, needs_reference: bool) -> None:
        scorer = RewardScorer(run)
        source = open_source(run)
        super().__init__(run, TunedModel(run, source, without_dropout=True), scorer, copies, needs_reference)
        self._data = rollouts.load_prompts(run, source, scorer, copies)

    def task(self, loss_weights: dict[str, float], **script_parts: Any) -> Task:
        parts = {"collate": rollouts.collate_prompts, "build_model": self.build, "throughput_unit": "samples"}
        return self.tuned.task(self._data, loss_weights, **{**parts, **script_parts})

    def build(self) -> Any:
        return self.build_policy(self._data.template)

    def roll_out(self, model: Any, prompts: Batch) -> Batch:
        batch = self._generate(model, prompts["rows"], prompts["step"] or 0, is_rehearsal=False)
        if "ref_logps" in batch:
            batch["reference"] = batch["ref_logps"]
        return batch

    def counts(self, batch: Batch, *per_token: str) -> dict[str, float]:
        token_counts = dict.fromkeys(per_token, len(batch["targets"]))
        return self.tuned.counts(batch, **token_counts, **rollouts.metric_counts(batch))

    def sums(self, model: Any, batch: Batch, router_loss: torch.Tensor, **per_token: torch.Tensor) -> Sums:
        token_sums = {name: values.sum() for name, values in per_token.items()}
        return self.tuned.sums(model, batch, router_loss, **token_sums, **rollouts.metric_sums(batch))
