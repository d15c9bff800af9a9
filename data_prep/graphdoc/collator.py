"""Varies pages for training, hides what pre-training predicts, and joins them into a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from data_prep.pictures import images
from modeling.graphdoc.config import FRAME, REGION_TASKS, GraphDocConfig
from modeling.graphdoc.graph import PageInputs, link_candidates, pack, with_global_nodes
from modeling.graphdoc.links import CANDIDATES
from modeling.graphdoc.losses import IGNORED


def boxes_of(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["boxes"], "<i2").reshape(-1, 4).astype(np.int64)


@dataclass
class Augmentation:
    """Stretches and shifts a training page's boxes, and hides the text of some of its regions."""

    layout_jitter: float = 0.0
    sentence_dropout: float = 0.0

    def __call__(self, row: dict[str, Any], generator: np.random.Generator) -> dict[str, Any]:
        """Only the embedded boxes move. Pixels are still read where the text is."""
        boxes = boxes_of(row)
        jitter = self.layout_jitter
        scale = 1 + generator.uniform(-jitter, jitter, 2)
        shift = FRAME * generator.uniform(-jitter, jitter, 2) / 2
        corners = (boxes.reshape(-1, 2, 2) - FRAME / 2) * scale + FRAME / 2 + shift
        corners += generator.normal(0, 10 * jitter, corners.shape)
        moved_boxes = np.sort(corners, axis=1).round().clip(0, FRAME).astype(np.int64).reshape(-1, 4)
        is_hidden = generator.random(len(boxes)) < self.sentence_dropout
        return {**row, "moved_boxes": moved_boxes, "hidden": is_hidden}


@dataclass
class Collator:
    """Joins pages into one packed graph with its targets. For pre-training, it chooses what is hidden."""

    config: GraphDocConfig
    mlm_probability: float = 0.15
    mvm_probability: float = 0.075

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        pages = [self._inputs(row) for row in rows]
        batch = pack(pages, self.config.neighbours)
        batch["ids"] = [row.get("id") for row in rows]
        batch["texts"] = [row.get("texts") for row in rows]
        if "moved_boxes" in rows[0]:
            whole_page_box = batch["boxes"][0]
            moved_boxes = [torch.from_numpy(row["moved_boxes"]) for row in rows]
            batch["moved_boxes"] = with_global_nodes(moved_boxes, whole_page_box)
            batch["hidden"] = with_global_nodes([torch.from_numpy(row["hidden"]) for row in rows], 0)
        batch["classes"] = [row["classes"] for row in rows]
        batch["targets"] = self._targets(batch["classes"])

        # A class that the model lacks has no loss, but it counts as a miss in the accuracy.
        known_targets = int((batch["targets"] != IGNORED).sum())
        all_targets = sum(len(names) for names in batch["classes"])
        regions = len(batch["boxes"]) - len(rows)
        batch["counts"] = {
            "loss": known_targets,
            "accuracy": all_targets,
            "dtc_loss": known_targets,
            "bdp_loss": regions,
        }
        if self.config.task == "pretrain":
            self._mask(batch, generators)
        if self.config.task == "link":
            batch["links"] = [[tuple(link) for link in row["links"]] for row in rows]
            batch["link_candidates"] = link_candidates(pages, CANDIDATES)
            batch["is_link"] = _is_link(batch)
            batch["counts"]["label_loss"] = known_targets
            batch["counts"]["link_loss"] = regions
        return batch

    def _inputs(self, row: dict[str, Any]) -> PageInputs:
        sentences = np.frombuffer(row["sentences"], "<f2").reshape(-1, self.config.sentence_size).astype(np.float32)
        image = torch.from_numpy(np.array(images.decode(row["image"]))) if row["image"] else None
        return PageInputs(torch.from_numpy(boxes_of(row)), torch.from_numpy(sentences), image)

    def _targets(self, classes_by_page: list[list[str]]) -> torch.Tensor:
        """Gives class indices: [nodes] if regions have classes, and else one for each page that has a class."""
        index_of = {name: index for index, name in enumerate(self.config.classes)}
        targets = []
        for names in classes_by_page:
            targets.append(torch.tensor([index_of.get(name, IGNORED) for name in names], dtype=torch.long))
        return with_global_nodes(targets, IGNORED) if self.config.task in REGION_TASKS else torch.cat(targets)

    def _mask(self, batch: dict[str, Any], generators: list[np.random.Generator]) -> None:
        """Chooses the regions that pre-training hides whole, and those of which it only covers the pixels."""
        has_mvm = "mvm" in self.config.terms
        probabilities = [self.mlm_probability, self.mvm_probability if has_mvm else 0]
        picks = []
        for generator, nodes in zip(generators, batch["sizes"], strict=True):
            picks.append(torch.from_numpy(generator.random((nodes - 1, 2)) < probabilities))
        is_hidden, is_covered = with_global_nodes(picks, 0).T  # each [nodes]

        batch["hidden"] = is_hidden
        batch["hidden_nodes"] = is_hidden.nonzero()[:, 0]
        batch["covered_nodes"] = is_covered.nonzero()[:, 0]
        batch["counts"]["mlm_loss"] = len(batch["hidden_nodes"])
        batch["counts"]["lcl_loss"] = len(batch["hidden_nodes"])
        batch["counts"]["mvm_loss"] = len(batch["covered_nodes"])
        if has_mvm:
            batch["uncovered_images"] = batch["images"].clone()
        if "images" in batch:
            # A hidden region's pixels go too, or the model could read its text there.
            self._paint_white(batch, is_hidden | is_covered)

    def _paint_white(self, batch: dict[str, Any], is_chosen: torch.Tensor) -> None:
        # The far corner is rounded up, so that no edge of the text is left.
        boxes = batch["boxes"][is_chosen] + torch.tensor([0, 0, 1, 1])
        pixel_boxes = (boxes * (self.config.image_size / FRAME) + torch.tensor([0, 0, 0.99, 0.99])).long()
        pages = batch["page_of_node"][is_chosen]
        for page, (x1, y1, x2, y2) in zip(pages.tolist(), pixel_boxes.tolist(), strict=True):
            batch["images"][page, y1:y2, x1:x2] = 255


def _is_link(batch: dict[str, Any]) -> torch.Tensor:
    """Says which of the `link_candidates` [nodes, k] are keys of their node."""
    candidates = batch["link_candidates"]
    is_link = torch.zeros_like(candidates, dtype=torch.bool)
    for global_node, links in zip(batch["global_nodes"].tolist(), batch["links"], strict=True):
        first_region = global_node + 1
        for key, value in links:
            is_link[first_region + value] |= candidates[first_region + value] == first_region + key
    return is_link
