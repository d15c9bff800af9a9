"""Recognises a row's shape by its columns, and makes an example of it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_prep.holdout import content_key
from data_prep.llm.turns import as_list, as_text, check_order, read_tools, read_turns
from data_prep.rows import BadRow
from data_prep.tables import plain_name
from modeling.llm.template import Message
from trainyard.errors import UserError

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
    "chosen": ("chosen",),
    "label": ("label", "kto_tag"),
}  # fmt: skip
KNOWN_COLUMNS = frozenset(name for names in ALIASES.values() for name in names)


class UnclearColumns(BadRow):
    """The row may be sound, but its columns do not say what is what."""


@dataclass
class Example:
    """A document if it has `text`, else a conversation."""

    text: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    is_desirable: bool = True

    @property
    def characters(self) -> int:
        return len(self.text) + sum(len(message["content"]) for message in self.messages)

    @property
    def content(self) -> object:
        """The same for two rows that differ only in their system prompt, tools or outer white space."""
        turns = (message for message in self.messages if message["role"] != "system")
        return self.text.strip() or [(turn["content"].strip(), turn.get("tool_calls")) for turn in turns]


def parse_renames(pairs: Sequence[str]) -> dict[str, str]:
    """`--columns old=new ...`, or one JSON object."""
    try:
        is_json = len(pairs) == 1 and pairs[0].lstrip().startswith("{")
        renames = json.loads(pairs[0]) if is_json else dict(pair.rsplit("=", 1) for pair in pairs)
        renames = {plain_name(old): plain_name(new) or IGNORED for old, new in renames.items()}
    except (ValueError, AttributeError):
        raise UserError(f"--columns takes pairs such as question=query, not {shlex.join(pairs)}") from None
    for new in renames.values():
        if new not in (*KNOWN_COLUMNS, IGNORED):
            raise UserError(f"--columns: {new} is none of {', '.join(ALIASES)}, or {IGNORED} to ignore a column")
    return renames


def find_columns(names: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Which column holds each part. A column that the user renamed wins over those that merely have a fitting name."""
    spelled = {name: renames.get(name, name) for name in names}
    found: dict[str, str] = {}

    def find(part: str, without: Sequence[str] = ()) -> None:
        fitting = [name for name in names if spelled[name] in ALIASES[part] and spelled[name] not in without]
        fitting = [name for name in fitting if name not in found.values()]
        fitting = [name for name in fitting if name in renames] or fitting
        if len(fitting) > 1:
            choices = " or ".join(f"--columns {shlex.quote(f'{name}={part}')}" for name in fitting)
            if part == "query" and "input" in fitting:
                other = next(name for name in fitting if name != "input")
                choices += f", or --columns {shlex.quote(f'{other}=instruction')} to join the two"
            raise UnclearColumns(f"{' and '.join(fitting)} could each be the {part}. Add {choices}")
        if fitting:
            found[part] = fitting[0]

    for part in ("messages", "system", "tools", "label"):
        find(part)
    if "messages" not in found:
        # Alpaca's `input` completes an instruction, and so does one that the user named. Alone it is the query.
        has_instruction = "instruction" in spelled.values()
        named_input = "input" in renames.values() and any(new in ALIASES["query"][:-1] for new in spelled.values())
        find("query", without=["input"] if has_instruction or named_input else [])
    if "query" in found:
        find("input", without=[] if has_instruction or named_input else ["input"])
        find("response")
        find("history")
    if "response" not in found:
        find("chosen")
    if not found.keys() & {"messages", "query", "chosen"}:
        find("text")
    if not found.keys() & {"messages", "response", "chosen", "text"}:
        unused = [shlex.quote(name) for name in names if name not in found.values()] + ["COLUMN"] * 2
        pairs = f"{unused[0]}=response" if "query" in found else f"{unused[0]}=query {unused[1]}=response"
        raise UnclearColumns(
            f"no {'answer' if 'query' in found else 'conversation or text'} among the columns {', '.join(names)}. "
            f"Name yours, as in --columns {pairs}" + ("" if "query" in found else f", or {unused[0]}=text")
        )
    return found


def make_example(parts: Mapping[str, Any], seed: int) -> Example:
    """`parts` holds a row's values under the names that `find_columns` gave them."""
    has_prompt = "messages" in parts or "query" in parts
    if "text" in parts or (not has_prompt and isinstance(parts["chosen"], str)):
        return _document(as_text(parts.get("text", parts.get("chosen")), "the text"))
    messages = read_turns(parts["messages"], "messages") if "messages" in parts else _prompt(parts)
    if "response" in parts or ("chosen" in parts and (not messages or messages[-1]["role"] != "assistant")):
        answer = _answer(parts.get("response", parts.get("chosen")), seed)
        messages = messages + answer if answer[0]["role"] == "assistant" else answer  # it may repeat the prompt
    if [message["role"] for message in messages] == ["assistant"]:
        return _document(messages[0]["content"])
    if messages and messages[0]["role"] != "system" and (system := as_text(parts.get("system"), "system")).strip():
        messages.insert(0, {"role": "system", "content": system})
    check_order(messages)
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no answer to train on")
    is_desirable = str(parts.get("label")).strip().lower() != "false"
    return Example(messages=messages, tools=read_tools(parts.get("tools")), is_desirable=is_desirable)


def _document(text: str) -> Example:
    if not text.strip():
        raise BadRow("the text is empty")
    return Example(text=text)


def _holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and "type" not in first


def _prompt(parts: Mapping[str, Any]) -> list[Message]:
    if "query" not in parts or _holds_turns(parts["query"]):
        return read_turns(parts.get("query"), "the prompt")
    history = as_list(parts.get("history"), "history")
    if not _holds_turns(history):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("history must be a list of [query, response] pairs")
        history = [{"user": query or "", "assistant": response or ""} for query, response in history]
    lines = (as_text(parts.get(name), name) for name in ("query", "input"))
    return [*read_turns(history, "history"), {"role": "user", "content": "\n".join(filter(str.strip, lines))}]


def _answer(value: Any, seed: int) -> list[Message]:
    if _holds_turns(value):
        return read_turns(value, "the response")
    if value and isinstance(value, list) and not isinstance(value[0], dict):  # several right answers
        value = value[content_key(seed, value) % len(value)]
    return [{"role": "assistant", "content": as_text(value, "the response")}]
