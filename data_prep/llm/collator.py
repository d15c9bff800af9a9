"""Joins prepared token rows into one packed batch."""

from typing import Any

import numpy as np

from modeling.llm.forward import pack


def trained_mask(row: dict[str, Any]) -> np.ndarray:
    mask = np.zeros(len(row["tokens"]), dtype=bool)
    for start, end in np.reshape(row["trained"], (-1, 2)):
        mask[start:end] = True
    return mask


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return pack([np.asarray(row["tokens"]) for row in rows], [trained_mask(row) for row in rows])
