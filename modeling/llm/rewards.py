"""The built-in reward functions. They are called like a user's: with lists that have an entry for each completion."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from modeling.llm.answer_checking import is_right

SOLUTION_COLUMNS = (
    "answer", "solution", "ground_truth", "target", "response", "output", "completion", "answers", "targets",
    "reward_model",
)  # fmt: skip
"""The first of these that a row has is its solution. verl's `reward_model` is an object with a `ground_truth`."""
_KEYS_OF_A_SOLUTION = ("ground_truth", "answer", "solution", "target", "text", "content", "value")
_THOUGHT_THEN_ANSWER = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def accuracy(completions: Sequence[str], **columns: Any) -> list[float]:
    """1 if the final answer is that of the row's solution."""
    scores = []
    for index, completion in enumerate(completions):
        row = {name: columns[name][index] for name in SOLUTION_COLUMNS if name in columns}
        is_correct = any(is_right(completion, solution) for solution in solutions_of(row))
        scores.append(1.0 if is_correct else 0.0)
    return scores


def format(completions: Sequence[str]) -> list[float]:
    """1 for one <think>...</think> and then one <answer>...</answer>."""
    scores = []
    for text in completions:
        has_each_tag_once = all(text.count(tag) == 1 for tag in _TAGS)
        scores.append(1.0 if has_each_tag_once and _THOUGHT_THEN_ANSWER.fullmatch(text) else 0.0)
    return scores


def length(completion_ids: Sequence[Sequence[int]], max_completion_length: int) -> list[float]:
    """From 0 down to -1, for a completion that takes all the room."""
    return [-len(tokens) / max_completion_length for tokens in completion_ids]


def repetition(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """Minus the share of token trigrams that came before."""
    scores = []
    for tokens in completion_ids:
        trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
        scores.append(len(set(trigrams)) / len(trigrams) - 1 if trigrams else 0.0)
    return scores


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
