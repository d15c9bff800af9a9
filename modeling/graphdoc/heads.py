"""The encoder with the heads of a task, and their losses as sums."""

import math
from typing import Any

import torch
from torch import nn

from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.model import Encoder

IGNORED = -100
_CELLS = 4
_VARIANCE_EPSILON = 1e-5
Sums = dict[str, torch.Tensor]


def regression_loss(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return nn.functional.smooth_l1_loss(predicted.float(), target, reduction="sum") / target.shape[1]


def standardised_by_page(features: torch.Tensor, page_of_node: torch.Tensor, pages: int) -> torch.Tensor:
    """[nodes, channels], with a mean of 0 and a variance of 1 in each channel over each page's nodes.

    The backbone that makes the `mvm` target is being trained, and no loss holds its scale. A vector that all regions
    share soon grows to ten times their differences. Raw features run away from the head, and features that are
    normalised one by one are all alike. This leaves what sets a region apart, and does not depend on the batch.
    """

    def page_sums(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(pages, values.shape[1]).index_add_(0, page_of_node, values)[page_of_node]

    page_sizes = page_sums(torch.ones_like(features[:, :1]))
    centred = features - page_sums(features) / page_sizes
    variance = page_sums(centred.square()) / page_sizes
    return centred * (variance + _VARIANCE_EPSILON).rsqrt()


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")


class GraphDoc(nn.Module):
    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        self.task, self.encoder, self.dropout = config.task, Encoder(config), nn.Dropout(config.dropout)
        width, classes = config.hidden_size, len(config.classes)
        sizes = {
            "mlm": config.sentence_size,
            "mvm": config.backbone.channels if config.backbone else 0,
            "lcl": config.sentence_size,
            "bdp": _CELLS**2,
            "label": classes,
        }
        self.heads = nn.ModuleDict()
        for name in config.terms if config.task == "pretrain" else [config.task]:
            if name in sizes:
                self.heads[name] = nn.Linear(width, sizes[name])
            else:  # dtc and classify, from the pooled global node
                pooler = (nn.Linear(width, width), nn.Tanh(), nn.Dropout(config.dropout))
                self.heads[name] = nn.Sequential(*pooler, nn.Linear(width, classes))

    def blocks(self) -> list[nn.Module]:
        """The repeated modules, which are worth compiling."""
        backbone = self.encoder.backbone
        return [*self.encoder.layers, *(backbone.blocks() if backbone else [])]

    def recompute_layers(self) -> None:
        self.encoder.recompute = True
        if self.encoder.backbone:
            self.encoder.backbone.recompute = True

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """Logits for each node (`label`; a global node's mean nothing) or page (`classify`)."""
        states, _ = self.encoder(batch)
        return self.heads[self.task](self.dropout(states) if self.task == "label" else states[batch["global_nodes"]])

    def losses(self, batch: dict[str, Any]) -> Sums:
        return self._pretraining_losses(batch) if self.task == "pretrain" else self.losses_and_choices(batch)[0]

    def losses_and_choices(self, batch: dict[str, Any]) -> tuple[Sums, torch.Tensor]:
        logits, targets = self(batch), batch["targets"]
        choices = logits.argmax(1)
        return {"loss": _cross_entropy(logits, targets), "accuracy": (choices == targets).sum()}, choices

    def _pretraining_losses(self, batch: dict[str, Any]) -> Sums:
        heads = self.heads
        masked = batch["hidden_nodes"]
        sums = {}
        if "mvm" in heads:
            with torch.no_grad():
                features = self.encoder.region_features(batch["uncovered_images"], batch).float()
                features = standardised_by_page(features, batch["page_of_node"], len(batch["sizes"]))
                seen = features[batch["covered_nodes"]]
        states, layout = self.encoder(batch)
        states = self.dropout(states)
        if "mlm" in heads:
            sums["mlm_loss"] = regression_loss(heads["mlm"](states[masked]), batch["sentences"][masked])
        if "mvm" in heads:
            sums["mvm_loss"] = regression_loss(heads["mvm"](states[batch["covered_nodes"]]), seen)
        if "lcl" in heads:
            pages, sentences = batch["page_of_node"], batch["sentences"]
            scores = heads["lcl"](states[masked]) @ sentences.T / math.sqrt(sentences.shape[1])
            elsewhere = (pages[masked, None] != pages).index_fill(1, batch["global_nodes"], True)
            sums["lcl_loss"] = _cross_entropy(scores.float().masked_fill(elsewhere, -math.inf), masked)
        if "dtc" in heads:
            sums["dtc_loss"] = _cross_entropy(heads["dtc"](states[batch["global_nodes"]]), batch["targets"])
        if "bdp" in heads:
            boxes = batch.get("moved_boxes", batch["boxes"])
            column, row = ((boxes[:, :2] + boxes[:, 2:]) * _CELLS // (2 * FRAME)).clamp_max(_CELLS - 1).T
            cells = (row * _CELLS + column).index_fill(0, batch["global_nodes"], IGNORED)
            sums["bdp_loss"] = _cross_entropy(heads["bdp"](layout), cells)
        return sums
