"""Decides whether a completion's final answer is that of a solution.

math-verify compares mathematics. It would read a word as a product of letters, and so take every anagram for the
word, or read a date as a difference. Such answers are compared as text.
"""

import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

TIMEOUT_SECONDS = 3
MAX_ANSWER_CHARACTERS = 2000
"""Of a longer answer, only the end is searched for mathematics."""
_MOST_WORDS_IN_AN_ANSWER = 8
_NUMBER = re.compile(r"((?<!\w)-)?(\d{1,3}(,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(\.\d+)?([eE][-+]?\d{1,3})?")
_DIGITS = re.compile(r"\d[\d.,]*")
_LATEX_WORD = re.compile(
    r"\\(text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|sqrt|sin|cos|tan|log"
)
_WORD = re.compile(r"[A-Za-z]{3}|\b(is|or|no|of|to|it|so)\b|[^\W\d_\x00-\x7f\u0370-\u03ff]{2}", re.IGNORECASE)
_NOT_ARITHMETIC = re.compile(r"[^\W\d_]+|\d+([-./])\d+\1\d+|\d\d?:\d\d(:\d\d)?")  # a word, a date, a time
_SCALE = re.compile(r"\s*(hundred|thousand|million|billion|trillion|dozen|squared|cubed)\b", re.IGNORECASE)
_FORMULA_BEFORE = re.compile(r"([\d)}]\s*[-+*\u00d7\u00f7]|[/^{]|sqrt\(?|\\[a-zA-Z]+\(?)\s*\$?$|[\d)},]$")
_FORMULA_AFTER = re.compile(r"\s*(\\[a-zA-Z]|[/^\u03c0])|[a-zA-Z}\u00b2\u00b3]")
_ANSWER_PHRASE = re.compile(r"\banswer(?: is:?|:)[ \t]*(\S.*)", re.IGNORECASE)
_WRAPPED_TEXT = re.compile(r"\\(?:text\w*|mathrm)\{([^{}]*)\}")
_BARE_LATEX = re.compile(r"(?<!\S)[^\s\\]*\\\S*[^\s.,]")
_SPELLINGS = (
    (re.compile("\u2212"), "-"),
    (re.compile(r"-\\?\$(?=\d)"), "-"),
    (re.compile(r"(?<=\d)[ \u00a0\u202f](?=\d{3}\b)"), ""),  # 1 000
    (re.compile(r"\u221a(\d+)"), r"\\sqrt{\1}"),
)
"""Patterns that math-verify does not know, each with its replacement."""


def is_right(completion: str, solution: str) -> bool:
    wanted = _without_phrase(final_answer(solution))
    marked = marked_answer(completion)
    given = final_answer(completion)
    if _as_words(wanted) in (_as_words(given), _as_words(_without_phrase(given))):
        return True
    if _has_words(wanted) or _NOT_ARITHMETIC.fullmatch(_as_words(wanted)):
        return False
    wanted = _respelled(wanted)
    given = _respelled(given[-MAX_ANSWER_CHARACTERS:])
    is_prose = _has_words(given)
    has_more_numbers = len(_DIGITS.findall(given)) > len(_DIGITS.findall(wanted))
    if is_prose and marked is not None and has_more_numbers:  # as in <answer>3 or 4</answer>
        return False
    if _NUMBER.fullmatch(wanted):
        # Most answers are plain numbers. This is quick, exact, and takes no dollar sign for the start of LaTeX.
        if _NUMBER.fullmatch(given):
            return _as_decimal(given) == _as_decimal(wanted)
        numbers = list(_NUMBER.finditer(given))
        if numbers and _SCALE.match(given, numbers[-1].end()):
            return False
        if numbers and (is_prose or marked is None) and _stands_alone(numbers[-1]):
            return _as_decimal(numbers[-1][0]) == _as_decimal(wanted)
    return _are_equal(_parse_formula(wanted), _parse_prose(given) if is_prose else _parse_formula(given))


def can_be_matched(solution: str) -> bool:
    """False for a worked solution whose final answer is not marked, which only a copy of it would match."""
    wanted = _without_phrase(final_answer(solution))
    if not _as_words(wanted):
        return False
    # Chinese and Japanese have about two characters a word.
    word_count = len(wanted.split()) + len(re.findall("[\u2e80-\u9fff]", wanted)) // 2
    return not _has_words(wanted) or word_count <= _MOST_WORDS_IN_AN_ANSWER


def final_answer(text: str) -> str:
    """The marked answer, or else all that follows the reasoning."""
    marked = marked_answer(text)
    return _after_thought(text).strip() if marked is None else marked


def marked_answer(text: str) -> str | None:
    """What stands in the last <answer> or \\boxed{}, or after #### on the last line."""
    text = _after_thought(text)
    _, tag, after_tag = text.rpartition("<answer>")
    text = after_tag.partition("</answer>")[0].strip()
    _, hashes, after_hashes = text.rpartition("####")
    after_hashes = after_hashes.strip()
    if hashes and "\n" not in after_hashes:  # any other is a Markdown heading
        return _boxed(after_hashes) or after_hashes
    return _boxed(text) or (text if tag else None)


def _after_thought(text: str) -> str:
    """A thought that is cut off gives no answer, whatever it has tried."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _boxed(text: str) -> str | None:
    _, box, inside = text.rpartition("\\boxed{")
    if not box:
        return None
    depth = 1
    for index, character in enumerate(inside):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return inside[:index].strip()
    return None


def _without_phrase(answer: str) -> str:
    """`So the answer is 4.` gives `4.`"""
    match = _ANSWER_PHRASE.search(answer.rpartition("\n")[2])
    return match[1] if match else answer


def _as_words(answer: str) -> str:
    answer = _WRAPPED_TEXT.sub(r"\1", answer).strip("$* ").rstrip("$*. \u3002")
    if re.fullmatch(r"\([A-Za-z]\)", answer):  # the letter of a choice
        answer = answer[1]
    return " ".join(answer.casefold().split())


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_LATEX_WORD.sub(" ", text)))


def _stands_alone(number: re.Match[str]) -> bool:
    """False for a number that is part of a formula, as 2 is of `1/2` and of `2\\pi`."""
    before = number.string[: number.start()][-20:]
    return not _FORMULA_BEFORE.search(before) and not _FORMULA_AFTER.match(number.string, number.end())


def _as_decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _respelled(answer: str) -> str:
    for pattern, replacement in _SPELLINGS:
        answer = pattern.sub(replacement, answer)
    return answer.strip("* ").rstrip("*. ")


@lru_cache(maxsize=4096)
def _parse_formula(formula: str) -> list[Any]:
    import math_verify  # It imports SymPy, which takes a second.

    config = [math_verify.LatexExtractionConfig()]
    return math_verify.parse(f"\\boxed{{{formula}}}", config, "no_fallback", "first_match", _timeout())


def _parse_prose(text: str) -> list[Any]:
    """The mathematics that the text calls its answer, or else its last."""
    import math_verify

    text = re.sub("[\u2e80-\u9fff\uff01-\uff0f]+", r" \g<0> ", text)  # Chinese sets no space around a number
    if not re.search(r"\$|\\[(\[]", text):  # math-verify sees LaTeX only between delimiters
        text = _BARE_LATEX.sub(r"$\g<0>$", text)
    return math_verify.parse(text, fallback_mode="no_fallback", parsing_timeout=_timeout())


def _are_equal(wanted: list[Any], given: list[Any]) -> bool:
    import math_verify

    return math_verify.verify(wanted, given, timeout_seconds=_timeout())


def _timeout() -> Any:
    """math-verify keeps time with a signal, which only the main thread can receive. The training loop runs there."""
    return TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
