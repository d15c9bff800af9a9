"""Decides how often each row of each source is used, and for which split."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from data_prep.holdout import hold_out

_EXAMPLES_AT_A_TIME = 2048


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
        np.random.RandomState([seed, len(usable)]).shuffle(usable)
        orders.append(usable[: draw.count])
    held_keys = [np.empty(0, dtype=np.uint64)]
    for draw, order in zip(draws, orders, strict=True):
        if draw.may_hold_out:
            keys = draw.keys[order]
            held_keys.append(keys[hold_out(keys, eval_ratio)])

    for draw, order in zip(draws, orders, strict=True):
        draw.is_held_out = is_among(draw.keys, np.concatenate(held_keys))
        draw.copies = np.zeros(len(draw.keys), dtype=np.int32)
        draw.copies[order] = 1
        training = order[~draw.is_held_out[order]]
        if draw.count and len(training):
            rounds, rest = divmod(draw.count - len(order), len(training))
            draw.copies[training] += rounds
            draw.copies[training[:rest]] += 1


def is_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which would take several times the memory."""
    if len(others) == 0:
        return np.zeros(len(keys), dtype=bool)
    others = np.sort(others)
    return others.take(others.searchsorted(keys), mode="clip") == keys


def with_repeats(row_of_example: np.ndarray, copies: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of the examples to write, in pieces of a bounded size.

    `row_of_example` is sorted, and `copies` has a number for each row. A row with the examples a and b, and two
    copies, gives a, b, a, b.
    """
    examples_in_row = np.bincount(row_of_example, minlength=len(copies))
    first_example = np.cumsum(examples_in_row) - examples_in_row
    slots_in_row = examples_in_row * copies
    slots_through_row = np.cumsum(slots_in_row)
    first_slot = slots_through_row - slots_in_row
    slot_count = int(slots_in_row.sum())
    for start in range(0, slot_count, _EXAMPLES_AT_A_TIME):
        slots = np.arange(start, min(start + _EXAMPLES_AT_A_TIME, slot_count))
        rows = slots_through_row.searchsorted(slots, side="right")
        yield first_example[rows] + (slots - first_slot[rows]) % examples_in_row[rows]
