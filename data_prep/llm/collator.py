"""Joins prepared token rows into one packed batch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep.llm.image_processor import ImageProcessor
from modeling.llm.forward import pack
from trainyard.errors import UserError

Row = dict[str, Any]


def trained_mask(row: Row) -> np.ndarray:
    mask = np.zeros(len(row["tokens"]), dtype=bool)
    for start, end in np.reshape(row["trained"], (-1, 2)):
        mask[start:end] = True
    return mask


def sides(row: Row) -> list[Row]:
    """The row, and its rejected side if it has one."""
    if not row.get("rival_tokens"):
        return [row]
    return [row, {"tokens": row["rival_tokens"], "trained": row["rival_trained"], "images": row.get("images")}]


def extra(row: Row) -> dict[str, Any]:
    return json.loads(row["extra"] or "{}")


def collate(rows: Sequence[Row], images: ImageProcessor | None = None, needs_an_image: bool = False) -> dict[str, Any]:
    """The sides of a pair become neighbouring rows. With `needs_an_image`, every batch runs the vision tower."""
    rows = [side for row in rows for side in sides(row)]
    tokens = [np.asarray(row["tokens"]) for row in rows]
    batch = pack(tokens, [trained_mask(row) for row in rows])
    contents = [row.get("images") or [] for row in rows]
    if needs_an_image or any(contents):
        if images is None:
            raise UserError("the rows have images, which this script would not pass on. Collate with Policy.collate")
        batch["images"] = images.batch_inputs(tokens, contents)
    return batch


@dataclass
class WithMismatch:
    """Gives each row a "mismatch": its prompt with another row's answer, always the same one. KTO needs that."""

    rows: Any
    seed: int
    max_length: int

    def __post_init__(self) -> None:
        ring = np.random.RandomState(self.seed).permutation(len(self.rows))
        self._partners = np.roll(ring, 1)[ring.argsort()]

    def __getitem__(self, position: int) -> Row:
        row, partner = self.rows[position], self.rows[int(self._partners[position])]
        start = row["trained"][0]
        tokens = (row["tokens"][:start] + partner["tokens"][partner["trained"][0] :])[: self.max_length]
        return {**row, "mismatch": {"tokens": tokens, "trained": [start, len(tokens)], "images": row.get("images")}}
