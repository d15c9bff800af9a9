"""Makes an example of a row, whatever its shape. `parts` holds its values under the names from `find_columns`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from data_prep.holdout import content_key
from data_prep.llm.turns import as_list, as_text, check_order, holds_turns, read_tools, read_turns
from data_prep.rows import BadRow
from modeling.llm.template import Message

_LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "bad", "undesirable"), False),
}


class Unwanted(BadRow):
    """A sound row that there is nothing to learn from."""


@dataclass
class Example:
    """Plain `text`, which gets no template, or `messages`. With `answers`, those are only the prompt."""

    text: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    answers: list[list[Message]] = field(default_factory=list)
    """The turns of each answer, the chosen one first."""
    extra: dict[str, Any] = field(default_factory=dict)
    """A label, a margin, or the columns for reward functions."""

    @property
    def characters(self) -> int:
        return len(self.text) + sum(len(turn["content"]) for turns in (self.messages, *self.answers) for turn in turns)

    @property
    def content(self) -> object:
        """The same for two rows that differ only in their system prompt, tools, `answers` or outer white space."""
        turns = (message for message in self.messages if message["role"] != "system")
        return self.text.strip() or [(turn["content"].strip(), turn.get("tool_calls")) for turn in turns]


def text_example(parts: Mapping[str, Any], seed: int) -> Example:
    if "text" in parts or _is_plain_text(parts):
        return _document(as_text(parts.get("text", parts.get("chosen")), "the text"))
    messages = _conversation(parts, seed)
    if [message["role"] for message in messages] == ["assistant"]:
        return _document(messages[0]["content"])
    messages = _checked(messages, parts)
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no answer to train on")
    if _LABELS.get(str(parts.get("label")).strip().lower()) is False:
        raise Unwanted("its label marks the answer as bad. If it means something else, add --columns label=_")
    return Example(messages=messages, tools=read_tools(parts.get("tools")))


def preference_example(parts: Mapping[str, Any], seed: int) -> Example:
    """A pair, or one answer with a label."""
    if _is_plain_text(parts):
        example = _plain_pair(as_text(parts["chosen"], "chosen"), as_text(parts.get("rejected"), "rejected"))
    else:
        chosen = _conversation(parts, seed)
        if "chosen" in parts and "messages" in parts:  # `messages` may end with an answer of its own
            chosen = _answered(_without_answer(chosen), parts["chosen"], seed)
        sides = [
            chosen,
            *([_answered(_without_answer(chosen), parts["rejected"], seed)] if "rejected" in parts else []),
        ]
        example = Example(tools=read_tools(parts.get("tools")))
        example.messages, example.answers = _split([_checked(side, parts) for side in sides])
    if "label" in parts:
        if (label := _LABELS.get(str(parts["label"]).strip().lower())) is None:
            raise BadRow(f"the label must be true or false, not {str(parts['label'])[:40]!r}")
        example.extra["label"] = label
    if parts.get("margin", "") != "":
        example.extra["margin"] = _number(parts["margin"], "the margin")
    return example


def prompt_example(parts: Mapping[str, Any], others: Mapping[str, Any]) -> Example:
    """An answer at the conversation's end becomes its `solution`."""
    messages = _checked(_prompt(parts), parts)
    prompt = _without_answer(messages)
    if not prompt or prompt[-1]["role"] == "system":
        raise BadRow("the prompt has no turn to answer")
    solution = {"solution": messages[-1]["content"]} if len(prompt) < len(messages) else {}
    return Example(messages=prompt, tools=read_tools(parts.get("tools")), extra={**solution, **others})


def _is_plain_text(parts: Mapping[str, Any]) -> bool:
    return not parts.keys() & {"messages", "query"} and isinstance(parts["chosen"], str)


def _document(text: str) -> Example:
    if not text.strip():
        raise BadRow("the text is empty")
    return Example(text=text)


def _number(value: Any, what: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{what} must be a number such as 0.5, not {str(value)[:40]!r}")


def _plain_pair(*texts: str) -> Example:
    if texts[0].strip() == texts[1].strip():
        raise Unwanted("the chosen and the rejected answer are the same")
    prompt = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
    if len(prompt.split(maxsplit=3)) < 3:
        raise BadRow("there is no prompt column, and chosen and rejected do not open alike")
    return Example(text=prompt, answers=[[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts])


def _split(sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """The prompt is what the sides have in common before an answer."""
    if any(not side or side[-1]["role"] != "assistant" for side in sides):
        raise BadRow("the conversation does not end with an answer")
    trimmed = [[{**turn, "content": turn["content"].strip()} for turn in side] for side in sides]
    if len(sides) == 2 and trimmed[0] == trimmed[1]:
        raise Unwanted("the chosen and the rejected answer are the same")
    last = min(map(len, sides)) - 1
    start = next((index for index in range(last) if trimmed[0][index] != trimmed[-1][index]), last)
    if any(side[start]["role"] != "assistant" for side in sides):
        raise BadRow(f"the two sides have different prompts, from turn {start + 1} on")
    return sides[0][:start], [side[start:] for side in sides]


def _without_answer(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def _checked(messages: list[Message], parts: Mapping[str, Any]) -> list[Message]:
    if messages and messages[0]["role"] != "system" and (system := as_text(parts.get("system"), "system")).strip():
        messages = [{"role": "system", "content": system}, *messages]
    check_order(messages)
    return messages


def _conversation(parts: Mapping[str, Any], seed: int) -> list[Message]:
    messages = _prompt(parts)
    if "response" in parts or ("chosen" in parts and ("query" in parts or _without_answer(messages) is messages)):
        return _answered(messages, parts.get("response", parts.get("chosen")), seed)
    return messages


def _prompt(parts: Mapping[str, Any]) -> list[Message]:
    if "query" not in parts or holds_turns(parts["query"]):
        if beside := [name for name in ("input", "history") if parts.get(name)]:
            raise BadRow(f"the prompt is a list of turns, so there is no place for its {beside[0]}")
        return read_turns(parts.get("messages", parts.get("query")), "messages")
    history = as_list(parts.get("history"), "history")
    if not holds_turns(history):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("history must be a list of [query, response] pairs")
        history = [{"user": query or "", "assistant": response or ""} for query, response in history]
    lines = (as_text(parts.get(name), name) for name in ("query", "input"))
    return [*read_turns(history, "history"), {"role": "user", "content": "\n".join(filter(str.strip, lines))}]


def _answered(prompt: list[Message], answer: Any, seed: int) -> list[Message]:
    if holds_turns(answer):
        turns = read_turns(answer, "the response")
        if turns[0]["role"] == "assistant":
            return prompt + turns
        system = [turn for turn in prompt[:1] if turn["role"] == "system" != turns[0]["role"]]
        return system + turns  # it repeats the prompt
    if answer and isinstance(answer, list) and not isinstance(answer[0], dict):  # several right answers
        answer = answer[content_key(seed, answer) % len(answer)]
    return [*prompt, {"role": "assistant", "content": as_text(answer, "the response")}]
