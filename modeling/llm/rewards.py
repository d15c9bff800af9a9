"""The built-in reward functions. They are called like a user's: with lists that have an entry for each completion."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

SOLUTION_COLUMNS = ("answer", "solution", "ground_truth", "target", "response", "output", "completion")
_NUMBER = re.compile(r"(?<![\d.])(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+")
_THOUGHT_THEN_ANSWER = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def accuracy(completions: Sequence[str], **columns: Any) -> list[float]:
    """1 if the final answer is that of the row's solution."""
    candidates = zip(*(columns[name] for name in SOLUTION_COLUMNS if name in columns), strict=True)
    solutions = [next(value for value in values if value not in (None, "")) for values in candidates]
    return [
        float(
            any(_is_right(completion, str(each)) for each in (solution if isinstance(solution, list) else [solution]))
        )
        for completion, solution in zip(completions, solutions, strict=True)
    ]


def format(completions: Sequence[str]) -> list[float]:
    """1 for one <think>...</think> and then one <answer>...</answer>."""
    return [
        float(all(text.count(tag) == 1 for tag in _TAGS) and bool(_THOUGHT_THEN_ANSWER.fullmatch(text)))
        for text in completions
    ]


def length(completion_ids: Sequence[Sequence[int]], max_completion_length: int) -> list[float]:
    """From 0 down to -1, for a completion that takes all the room."""
    return [-len(tokens) / max_completion_length for tokens in completion_ids]


def repetition(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """Minus the share of token trigrams that came before."""
    trigrams = (list(zip(tokens, tokens[1:], tokens[2:], strict=False)) for tokens in completion_ids)
    return [len(set(own)) / len(own) - 1 if own else 0.0 for own in trigrams]


def final_answer(text: str) -> str:
    """What stands in the last <answer>, \\boxed{} or after ####; else all that follows the reasoning."""
    text = text.rpartition("</think>")[2].rpartition("<answer>")[2].partition("</answer>")[0].rpartition("####")[2]
    _, is_boxed, inside = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(inside if is_boxed else ""):
        if (depth := depth + (character == "{") - (character == "}")) == 0:
            return inside[:index].strip()
    return text.strip()


def _is_right(completion: str, solution: str) -> bool:
    given, wanted = (final_answer(text).rstrip("$. ").lstrip("$ ") for text in (completion, solution))
    if not _NUMBER.fullmatch(wanted):
        return given.casefold().split() == wanted.casefold().split()
    numbers = list(_NUMBER.finditer(given))
    is_marked = any(mark in completion.rpartition("</think>")[2] for mark in ("<answer>", "\\boxed{", "####"))
    if not numbers or (is_marked and len(numbers) > 1) or given.endswith(("/", "^", "{"), 0, numbers[-1].start()):
        return False  # no number, or only part of an expression
    return Decimal(numbers[-1][0].replace(",", "")) == Decimal(wanted.replace(",", ""))
