"""The built-in reward functions. They are called like a user's: with lists that have an entry for each completion."""

import re
from collections.abc import Sequence
from typing import Any

from data_prep.llm.answer_checking import is_right
from data_prep.llm.solutions import SOLUTION_COLUMNS, solutions_of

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
