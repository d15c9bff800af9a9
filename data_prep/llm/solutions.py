"""Finds the right answers in a row, for the accuracy reward."""

from collections.abc import Mapping
from typing import Any

SOLUTION_COLUMNS = (
    "answer", "solution", "ground_truth", "target", "response", "output", "completion", "answers", "targets",
    "reward_model",
)  # fmt: skip
"""The first of these that a row has is its solution. verl's `reward_model` is an object with a `ground_truth`."""
_KEYS_OF_A_SOLUTION = ("ground_truth", "answer", "solution", "target", "text", "content", "value")


def solutions_of(row: Mapping[str, Any]) -> list[str]:
    """The right answers of a row, of which a completion must match one."""
    for name in SOLUTION_COLUMNS:
        value = row.get(name)
        if name == "reward_model" and not isinstance(value, dict):
            continue
        solutions = _as_solutions(value)
        if solutions:
            return solutions
    return []


def _as_solutions(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _as_solutions(next((value[key] for key in _KEYS_OF_A_SOLUTION if key in value), None))
    if isinstance(value, list):
        return [solution for item in value for solution in _as_solutions(item)]
    is_missing = value is None or value != value or not str(value).strip()  # pandas writes NaN for nothing
    return [] if is_missing else [str(value)]
