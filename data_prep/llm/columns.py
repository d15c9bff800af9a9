"""Works out which column of a row holds which part of an example."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Literal

from data_prep.rows import BadRow
from data_prep.tables import plain_name
from trainyard.errors import UserError

Purpose = Literal["text", "pairs", "rewards", "labelled", "prompts"]
"""What the rows are for. Pairs for "rewards" are whole conversations; "labelled" answers are good or bad."""
IGNORED = "_"
ALIASES = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "query": ("query", "prompt", "instruction", "question", "problem", "input"),
    "input": ("input", "context"),
    "response": (
        "response", "answer", "output", "targets", "target", "answer_key", "answers", "solution", "completion",
        "text", "content",
    ),
    "text": ("text", "content"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "margin": ("margin",),
    "label": ("label", "kto_tag"),
}  # fmt: skip
KNOWN_COLUMNS = frozenset(name for names in ALIASES.values() for name in names)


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
        if new not in (*KNOWN_COLUMNS, IGNORED) and purpose != "prompts":  # whose reward functions take any name
            raise UserError(f"--columns: {new} is none of {', '.join(ALIASES)}, or {IGNORED} to ignore a column")
    return renames


def find_columns(names: Sequence[str], renames: Mapping[str, str], purpose: Purpose) -> dict[str, str]:
    """By part. A column that the user renamed wins over those that merely have a fitting name."""
    finder = _Finder(names, renames)
    found = finder.found
    finder.find_prompt()
    has_prompt = "messages" in found or "query" in found
    if purpose == "prompts":
        finder.require(has_prompt, "prompt", "query")
    elif purpose == "text":
        if not ("query" in found and finder.find("response")):
            finder.find("chosen")
        if has_prompt:
            finder.find("label")
            finder.require(bool(found.keys() & {"messages", "response", "chosen"}), "answer", "response")
        else:
            finder.require("chosen" in found or finder.find("text"), "conversation or text", "query", "response")
    else:
        if not finder.find("chosen") and "query" in found:
            finder.find("response")
        finder.require(bool(found.keys() & {"messages", "response", "chosen"}), "chosen answer", "chosen")
        if purpose != "labelled":
            finder.require(finder.find("rejected"), "rejected answer", "rejected")
        elif not finder.find("rejected"):
            finder.require(finder.find("label"), "label, nor a rejected answer,", "label")
        if purpose == "rewards":
            finder.find("margin")
    return found


class _Finder:
    def __init__(self, names: Sequence[str], renames: Mapping[str, str]) -> None:
        self._spelled, self._renames = {name: renames.get(name, name) for name in names}, renames
        self.found: dict[str, str] = {}

    def _unused(self) -> list[str]:
        return [name for name in self._spelled if name not in self.found.values()]

    def find(self, part: str, with_input: bool = True) -> bool:
        aliases = [alias for alias in ALIASES[part] if with_input or alias != "input"]
        fitting = [name for name in self._unused() if self._spelled[name] in aliases]
        fitting = [name for name in fitting if name in self._renames] or fitting
        if len(fitting) > 1:
            choices = " or ".join(f"--columns {shlex.quote(f'{name}={part}')}" for name in fitting)
            if part == "query" and "input" in fitting:
                other = next(name for name in fitting if name != "input")
                choices += f", or --columns {shlex.quote(f'{other}=instruction')} to join the two"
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
        has_query = any(name in ALIASES["query"] and name != "input" for name in self._spelled.values())
        completes = "instruction" in self._spelled.values() or (has_query and "input" in self._renames.values())
        if self.find("query", with_input=not completes):
            self.find("input", with_input=completes)
            self.find("history")

    def require(self, is_there: bool, what: str, *parts: str) -> None:
        if not is_there:
            unused = [*self._unused(), "COLUMN", "COLUMN"]
            pairs = shlex.join(f"{name}={part}" for name, part in zip(unused, parts, strict=False))
            raise UnclearColumns(
                f"no {what} among the columns {', '.join(self._spelled)}. Name yours, as in --columns {pairs}"
                + (f", or {shlex.quote(f'{unused[0]}=text')}" if len(parts) > 1 else "")
            )
