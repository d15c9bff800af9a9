"""Decides how often each row of each source is used, and for which split."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from data_prep.holdout import hold_out


@dataclass
class Draw:
    """The rows of one source. Copies of a row share a key, wherever they stand."""

    keys: np.ndarray
    is_usable: np.ndarray
    count: int | None
    may_hold_out: bool = True
    copies: np.ndarray = field(init=False)
    is_held_out: np.ndarray = field(init=False)


def draw_rows(draws: Sequence[Draw], eval_ratio: float, seed: int) -> None:
    """Fills in `copies` and `is_held_out`. Rows are held out before any is repeated, and count towards `#N`."""
    orders = []
    for draw in draws:
        usable = np.flatnonzero(draw.is_usable)
        orders.append(usable[np.random.RandomState([seed, len(usable)]).permutation(len(usable))][: draw.count])
    held_keys = [np.empty(0, dtype=np.uint64)]
    for draw, order in zip(draws, orders, strict=True):
        if draw.may_hold_out:
            held_keys.append(draw.keys[order][hold_out(draw.keys[order], eval_ratio)])

    for draw, order in zip(draws, orders, strict=True):
        draw.is_held_out = np.isin(draw.keys, np.concatenate(held_keys))
        draw.copies = np.zeros(len(draw.keys), dtype=np.int64)
        draw.copies[order] = 1
        training = order[~draw.is_held_out[order]]
        if draw.count and len(training):
            rounds, rest = divmod(draw.count - len(order), len(training))
            draw.copies[training] += rounds
            draw.copies[training[:rest]] += 1
