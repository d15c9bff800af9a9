"""Varies pages for training, hides what pre-training predicts, and joins them into a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep import images
from modeling.graphdoc.config import FRAME, GraphDocConfig
from modeling.graphdoc.graph import PageInputs, pack, with_global_nodes
from modeling.graphdoc.heads import IGNORED


def boxes_of(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["boxes"], "<i2").reshape(-1, 4).astype(np.int64)


@dataclass
class Augmentation:
    layout_jitter: float = 0.0
    sentence_dropout: float = 0.0

    def __call__(self, row: dict[str, Any], generator: np.random.Generator) -> dict[str, Any]:
        """Only the embedded boxes move. Pixels are still read where the text is."""
        boxes, amount = boxes_of(row), self.layout_jitter
        scale, shift = 1 + generator.uniform(-amount, amount, 2), FRAME * generator.uniform(-amount, amount, 2) / 2
        corners = (boxes.reshape(-1, 2, 2) - FRAME / 2) * scale + FRAME / 2 + shift
        corners += generator.normal(0, 10 * amount, corners.shape)
        moved = np.sort(corners, axis=1).round().clip(0, FRAME).astype(np.int64).reshape(-1, 4)
        return {**row, "moved_boxes": moved, "hidden": generator.random(len(boxes)) < self.sentence_dropout}


@dataclass
class Collator:
    config: GraphDocConfig
    mlm_probability: float = 0.15
    mvm_probability: float = 0.075

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        config, pages = self.config, [self._inputs(row) for row in rows]
        batch = pack(pages, config.neighbours)
        if "moved_boxes" in rows[0]:
            moved = [torch.from_numpy(row["moved_boxes"]) for row in rows]
            batch["moved_boxes"] = with_global_nodes(moved, batch["boxes"][0])
            batch["hidden"] = with_global_nodes([torch.from_numpy(row["hidden"]) for row in rows], 0)
        index_of = {name: index for index, name in enumerate(config.classes)}
        targets = [
            torch.tensor([index_of.get(name, IGNORED) for name in row["classes"]], dtype=torch.long) for row in rows
        ]
        batch["targets"] = with_global_nodes(targets, IGNORED) if config.task == "label" else torch.cat(targets)
        batch["classes"] = [row["classes"] for row in rows]
        known, regions = int((batch["targets"] != IGNORED).sum()), len(batch["boxes"]) - len(rows)
        # A class that the model lacks has no loss, and is never right.
        batch["counts"] = {"loss": known, "accuracy": sum(map(len, targets)), "dtc_loss": known, "bdp_loss": regions}
        if config.task == "pretrain":
            self._mask(batch, generators)
        return batch

    def _inputs(self, row: dict[str, Any]) -> PageInputs:
        sentences = np.frombuffer(row["sentences"], "<f2").reshape(-1, self.config.sentence_size).astype(np.float32)
        image = torch.from_numpy(np.array(images.decode(row["image"]))) if row["image"] else None
        return PageInputs(torch.from_numpy(boxes_of(row)), torch.from_numpy(sentences), image)

    def _mask(self, batch: dict[str, Any], generators: list[np.random.Generator]) -> None:
        chances = [self.mlm_probability, self.mvm_probability if "mvm" in self.config.terms else 0]
        picks = [
            generator.random((size - 1, 2)) < chances
            for generator, size in zip(generators, batch["sizes"], strict=True)
        ]
        hidden, covered = with_global_nodes([*map(torch.from_numpy, picks)], 0).T
        batch.update(hidden=hidden, hidden_nodes=hidden.nonzero()[:, 0], covered_nodes=covered.nonzero()[:, 0])
        batch["counts"].update(mlm_loss=int(hidden.sum()), lcl_loss=int(hidden.sum()), mvm_loss=int(covered.sum()))
        if "mvm" in self.config.terms:
            batch["uncovered_images"] = batch["images"].clone()
        if "images" in batch:  # or the model could read the hidden text there
            blanked, scale = hidden | covered, self.config.image_size / FRAME
            boxes = (
                (batch["boxes"][blanked] + torch.tensor([0, 0, 1, 1])) * scale + torch.tensor([0, 0, 0.99, 0.99])
            ).long()
            for page, (x1, y1, x2, y2) in zip(batch["page_of_node"][blanked].tolist(), boxes.tolist(), strict=True):
                batch["images"][page, y1:y2, x1:x2] = 255
