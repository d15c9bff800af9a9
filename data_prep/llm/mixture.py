"""Repeats the examples of rows that a mixture of sources uses more than once."""

from collections.abc import Iterator

import numpy as np

_EXAMPLES_AT_A_TIME = 2048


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
