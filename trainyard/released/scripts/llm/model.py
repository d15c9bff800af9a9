from collections.abc import Mapping
from typing import Any

import torch

from llm_training import model
from llm_training.data import TextData
from llm_training.export import export_fields
from llm_training.model import logger
from training.task import Batch, Sums, Task


class TunedModel(model.TunedModel):
    def counts(self, batch: Batch, **counts: float) -> dict[str, float]:
        return {**counts, **self.side_counts(batch)}

    def sums(self, model: Any, batch: Batch, router_loss: torch.Tensor, **sums: torch.Tensor) -> Sums:
        return {**sums, **self.side_losses(model, batch, router_loss)}

    def task(self, data: TextData, loss_weights: Mapping[str, float], **script_parts: Any) -> Task:
        build_model = script_parts.pop("build_model", None)
        return Task(
            train=data.train,
            eval=data.eval,
            data_report=data.report,
            show_example=data.show_example,
            loss_weights={**loss_weights, **self.side_loss_weights},
            **self.building_fields(data, build_model),
            **export_fields(self, data.template),
            **script_parts,
        )
