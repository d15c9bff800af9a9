"""The encoder with the heads of a task. `graph.pack` describes the batch that they read."""

import math
from typing import Any

import torch
from torch import nn

from modeling.graphdoc.config import FRAME, REGION_TASKS, GraphDocConfig
from modeling.graphdoc.links import LinkHead
from modeling.graphdoc.losses import (
    IGNORED,
    standardised_by_page,
)
from modeling.graphdoc.model import Encoder

_GRID_SIZE = 4  # `bdp` divides the page into this many rows and columns
Sums = dict[str, torch.Tensor]


class GraphDoc(nn.Module):
    """The graph encoder, with the heads of its config's task."""

    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        self.task = config.task
        self.encoder = Encoder(config)
        self.dropout = nn.Dropout(config.dropout)
        head_names = config.terms if config.task == "pretrain" else [config.task]
        if config.task == "link":
            head_names = ["label", "link"]
        self.heads = nn.ModuleDict()
        for name in head_names:
            self.heads[name] = _new_head(name, config)

    def blocks(self) -> list[nn.Module]:
        """Gives the repeated modules, which are worth compiling."""
        blocks = list(self.encoder.layers)
        if self.encoder.backbone:
            blocks += self.encoder.backbone.blocks()
        return blocks

    def recompute_layers(self) -> None:
        """Switches gradient checkpointing on."""
        self.encoder.recompute = True
        if self.encoder.backbone:
            self.encoder.backbone.recompute = True

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """Gives logits: [pages, classes] for `classify`, and [nodes, classes] for `label` and `link`.

        The rows of the global nodes mean nothing for these two.
        """
        states, _ = self.encoder(batch)  # [nodes, width]
        return self.class_logits(states, batch)

    def class_logits(self, states: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
        if self.task in REGION_TASKS:
            return self.heads["label"](self.dropout(states))
        return self.heads[self.task](states[batch["global_nodes"]])

    def classes_and_links(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives logits for the task `link`: [nodes, classes], and [nodes, k] for the batch's `link_candidates`."""
        states, _ = self.encoder(batch)
        class_logits = self.class_logits(states, batch)
        boxes = batch.get("moved_boxes", batch["boxes"])
        return class_logits, self.heads["link"](states, class_logits, boxes, batch["link_candidates"])

    def pretraining_outputs(self, batch: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Gives a prediction and its target for each pre-training term that has a head.

        Both are [rows, channels] for `mlm` and `mvm`. The others have logits [rows, classes] and targets [rows].
        """
        heads = self.heads
        masked_nodes = batch["hidden_nodes"]  # their text and pixels are hidden
        covered_nodes = batch["covered_nodes"]  # only their pixels are
        if "mvm" in heads:
            covered_features = self._uncovered_features(batch)[covered_nodes]
        states, box_embeddings = self.encoder(batch)  # both [nodes, width]
        states = self.dropout(states)

        outputs = {}
        if "mlm" in heads:
            outputs["mlm"] = (heads["mlm"](states[masked_nodes]), batch["sentences"][masked_nodes])
        if "mvm" in heads:
            outputs["mvm"] = (heads["mvm"](states[covered_nodes]), covered_features)
        if "lcl" in heads:
            queries = heads["lcl"](states[masked_nodes])
            outputs["lcl"] = (_sentence_logits(queries, batch), masked_nodes)
        if "dtc" in heads:
            outputs["dtc"] = (heads["dtc"](states[batch["global_nodes"]]), batch["targets"])
        if "bdp" in heads:
            outputs["bdp"] = (heads["bdp"](box_embeddings), _grid_cells(batch))
        return outputs

    @torch.no_grad()
    def _uncovered_features(self, batch: dict[str, Any]) -> torch.Tensor:
        """Gives the image features [nodes, channels] of the pages as they were before anything was hidden."""
        features = self.encoder.region_features(batch["uncovered_images"], batch).float()
        return standardised_by_page(features, batch["page_of_node"], len(batch["sizes"]))


def _new_head(name: str, config: GraphDocConfig) -> nn.Module:
    width = config.hidden_size
    if name in ("mlm", "lcl"):
        return nn.Linear(width, config.sentence_size)
    if name == "mvm":
        return nn.Linear(width, config.backbone.channels if config.backbone else 0)
    if name == "bdp":
        return nn.Linear(width, _GRID_SIZE**2)
    if name == "link":
        return LinkHead(config)
    if name == "label":
        return nn.Linear(width, len(config.classes))
    # `dtc` and `classify` read a page's global node through BERT's pooler.
    return nn.Sequential(
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Dropout(config.dropout),
        nn.Linear(width, len(config.classes)),
    )


def _sentence_logits(queries: torch.Tensor, batch: dict[str, Any]) -> torch.Tensor:
    """Scores each masked node's query against the sentences of the regions on its page, as [masked nodes, nodes]."""
    sentences = batch["sentences"]  # [nodes, sentence size]
    page_of_node = batch["page_of_node"]
    logits = queries @ sentences.T / math.sqrt(sentences.shape[1])
    is_on_another_page = page_of_node[batch["hidden_nodes"], None] != page_of_node
    is_no_choice = is_on_another_page.index_fill(1, batch["global_nodes"], True)
    return logits.float().masked_fill(is_no_choice, -math.inf)


def _grid_cells(batch: dict[str, Any]) -> torch.Tensor:
    """Gives the number of the grid's cell that holds the centre of each node's box, as [nodes]."""
    boxes = batch.get("moved_boxes", batch["boxes"])
    doubled_centres = boxes[:, :2] + boxes[:, 2:]
    column, row = (doubled_centres * _GRID_SIZE // (2 * FRAME)).clamp_max(_GRID_SIZE - 1).T
    return (row * _GRID_SIZE + column).index_fill(0, batch["global_nodes"], IGNORED)
