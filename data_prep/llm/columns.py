"""Works out which column of a row holds which part of an example."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Literal

from data_prep.llm.answers import JSON_ANSWER
from data_prep.llm.values import MEDIA_NAME
from data_prep.rows import BadRow
from data_prep.tables import plain_name
from trainyard.errors import UserError

Purpose = Literal["text", "pairs", "rewards", "labelled", "prompts"]
"""What the rows are for. Pairs for "rewards" are whole conversations; "labelled" answers are good or bad."""
IGNORED = "_"
IMAGES = "images"
SPLIT = "split"
ALIASES = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "query": ("query", "prompt", "instruction", "question", "problem", "input"),
    "input": ("input", "context"),
    "response": (
        "response", "answer", "output", "targets", "target", "answer_key", "answers", "solution", "completion",
        JSON_ANSWER, "text", "content",
    ),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "text": ("text", "content"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "margin": ("margin",),
    "label": ("label", "kto_tag"),
}  # fmt: skip
KNOWN_COLUMNS = frozenset(name for names in ALIASES.values() for name in names)
ANSWER_NAMES = tuple(name for name in ALIASES["response"] if name not in ALIASES["text"])
"""Those that can only mean an answer. `text` and `content` mean one only for want of these."""
_MAYBE_REASONING = ("thought", "thoughts", "think", "cot", "complex_cot", "chain_of_thought", "reasoning_trace")
_NAMES_IN_MESSAGES = 50


class UnclearColumns(BadRow):
    """The row may be sound, but its columns do not say what is what."""


def parse_renames(pairs: Sequence[str], purpose: Purpose = "text") -> dict[str, str]:
    """`--columns old=new ...`, or one JSON object."""
    try:
        is_json = len(pairs) == 1 and pairs[0].lstrip().startswith("{")
        renames = json.loads(pairs[0]) if is_json else dict(pair.rsplit("=", 1) for pair in pairs)
        renames = {plain_name(old): plain_name(new) or IGNORED for old, new in renames.items()}
    except (ValueError, AttributeError):
        raise UserError(f"--columns takes pairs such as question=query, not {shlex.join(pairs)}") from None
    for new in renames.values():
        # Reward functions take any name.
        if new not in (*KNOWN_COLUMNS, IMAGES, SPLIT, IGNORED) and purpose != "prompts":
            raise UserError(
                f"--columns: {new} is none of {', '.join(ALIASES)}, {IMAGES}, {SPLIT}, or {IGNORED} to ignore a column"
            )
    return renames


def find_columns(
    names: Sequence[str], renames: Mapping[str, str], purpose: Purpose, awaits_answer: bool = False
) -> dict[str, str]:
    """The column of each part. One that the user renamed wins over those that merely have a fitting name.

    `awaits_answer` says that the row's `messages` end without an answer, so another column may hold it.
    """
    finder = _Finder(names, renames)
    finder.find_prompt()
    takes_response = "query" in finder.found or awaits_answer
    if purpose == "prompts":
        finder.require(("messages", "query"), "prompt", "query")
    elif purpose == "text":
        _find_text_or_answer(finder, takes_response)
    else:
        _find_preference(finder, takes_response, purpose)
    return finder.found


def media_columns(names: Sequence[str], renames: Mapping[str, str]) -> list[str]:
    return [
        name for name in names if renames.get(name) == IMAGES or (name not in renames and MEDIA_NAME.fullmatch(name))
    ]


def columns_flag(name: str, part: str) -> str:
    return f"--columns {shlex.quote(f'{name}={part}')}"


def _find_text_or_answer(finder: "_Finder", takes_response: bool) -> None:
    if not (takes_response and finder.find("response")):
        finder.find("chosen")
    if "messages" in finder.found or "query" in finder.found:
        finder.find("label")
        finder.require(("messages", "response", "chosen"), "answer", "response")
        finder.find_reasoning()
    elif "chosen" not in finder.found:
        finder.find("text")
        finder.require(("text",), "conversation or text", "query", "response")
        finder.refuse_answer_beside_document()


def _find_preference(finder: "_Finder", takes_response: bool, purpose: Purpose) -> None:
    if not finder.find("chosen") and takes_response:
        finder.find("response")
    finder.require(("messages", "response", "chosen"), "chosen answer", "chosen")
    if finder.find("rejected"):
        if purpose == "rewards":
            finder.find("margin")
    elif purpose == "labelled":
        finder.find("label")
        finder.require(("label",), "label, nor a rejected answer,", "label")
        finder.find_reasoning()
    else:
        finder.require(("rejected",), "rejected answer", "rejected")


class _Finder:
    def __init__(self, names: Sequence[str], renames: Mapping[str, str]) -> None:
        self._renames = renames
        self._meaning = {name: renames.get(name, name) for name in names}
        self.found: dict[str, str] = {}

    def find(self, part: str, with_input: bool = True) -> bool:
        aliases = [alias for alias in ALIASES[part] if with_input or alias != "input"]
        fitting = self._unused_among(aliases)
        renamed = [name for name in fitting if name in self._renames]
        if renamed:
            fitting = renamed
        elif part == "response":
            fitting = self._unused_among(ANSWER_NAMES) or fitting
        if len(fitting) > 1:
            choices = " or ".join(columns_flag(name, part) for name in fitting)
            if part == "query" and "input" in fitting:
                other = next(name for name in fitting if name != "input")
                choices += f", or {columns_flag(other, 'instruction')} to join the two"
            raise UnclearColumns(f"{' and '.join(fitting)} could each be the {part}. Add {choices}")
        if fitting:
            self.found[part] = fitting[0]
        return bool(fitting)

    def find_prompt(self) -> None:
        self.find("system")
        self.find("tools")
        if self.find("messages"):
            return
        # Alpaca's `input` completes an instruction, and so does one that the user named. Alone it is the query.
        meanings = set(self._meaning.values())
        has_other_query = not meanings.isdisjoint(set(ALIASES["query"]) - {"input"})
        input_completes = "instruction" in meanings or (has_other_query and "input" in self._renames.values())
        if self.find("query", with_input=not input_completes):
            self.find("input", with_input=input_completes)
            self.find("history")

    def find_reasoning(self) -> None:
        doubtful = self._unused_among(_MAYBE_REASONING)
        if not self.find("reasoning") and doubtful:
            raise UnclearColumns(
                f"{doubtful[0]} may be the answer's reasoning. Add {columns_flag(doubtful[0], 'reasoning')} "
                f"to train on it, or {columns_flag(doubtful[0], IGNORED)} to ignore it"
            )

    def refuse_answer_beside_document(self) -> None:
        text = self.found["text"]
        answers = self._unused_among(ANSWER_NAMES)
        if answers and text not in self._renames:
            raise UnclearColumns(
                f"{answers[0]} looks like an answer, but no column is a prompt. Add {columns_flag(text, 'query')} "
                f"to train on the answer, or {columns_flag(answers[0], IGNORED)} to train on {text} as a document"
            )

    def require(self, one_of: Sequence[str], what: str, *suggested_parts: str) -> None:
        if any(part in self.found for part in one_of):
            return
        candidates = [*self._unused(), "COLUMN", "COLUMN"]
        pairs = [f"{name}={part}" for name, part in zip(candidates, suggested_parts, strict=False)]
        advice = f"Name yours, as in --columns {shlex.join(pairs)}"
        if len(suggested_parts) > 1:
            advice += f", or {shlex.quote(f'{candidates[0]}=text')}"
        names = [name[:100] for name in list(self._meaning)[:_NAMES_IN_MESSAGES]]
        raise UnclearColumns(f"no {what} among the columns {', '.join(names)}. {advice}")

    def _unused(self) -> list[str]:
        used = set(self.found.values())
        return [name for name in self._meaning if name not in used]

    def _unused_among(self, aliases: Sequence[str]) -> list[str]:
        return [name for name in self._unused() if self._meaning[name] in aliases]
