"""Compares a completion with its references. Each score is that of the closest reference."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import LCSseq

# Scripts that are written without spaces, such as Thai and Chinese, count by the character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
THOUGHT_TAGS = ("<think>", "</think>")


def after_thought(text: str) -> str | None:
    """The answer of a model that may think first. One that never finished its thought has given none."""
    opening, closing = THOUGHT_TAGS
    answer = text.rpartition(closing)[2]
    return None if answer.lstrip().startswith(opening) else answer


def exact_match(completion: str, references: Sequence[str]) -> float:
    """Only the white space around a text is ignored."""
    return float(any(completion.strip() == reference.strip() for reference in references))


def rouge_l(completion: str, references: Sequence[str]) -> float:
    """The F1 of the longest common subsequence of words, in lower case and without punctuation or stemming."""
    words = _WORD.findall(completion.lower())
    scores = []
    for reference in references:
        wanted = _WORD.findall(reference.lower())
        scores.append(2 * LCSseq.similarity(words, wanted) / max(len(words) + len(wanted), 1))
    return max(scores)
