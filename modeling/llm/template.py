"""Renders conversations with a chat template, and finds the characters that the assistant wrote."""

import json
import os
import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from trainyard.errors import UserError
from trainyard.text_files import read_text

Message = dict[str, Any]
LossScale = Literal["default", "last_round", "all"]
_ROLES = ("system", "user", "assistant")
_BUILT_IN = {
    "plain": {
        "opening": {role: f"{role.title()}:\n" for role in _ROLES},
        "closing": "\n\n",
    },
    "chatml": {
        "opening": {role: f"<|im_start|>{role}\n" for role in _ROLES},
        "closing": "<|im_end|>\n",
        "answer_closing": "<|im_end|>\n",
    },
}
_QUESTION, _ANSWER = {"role": "user", "content": "probeQuestion"}, {"role": "assistant", "content": "probeAnswer"}
_MARK = "probeMark"


class UnfitConversation(Exception):
    """The template cannot show this conversation."""


@dataclass
class Passage:
    text: str
    trained: list[tuple[int, int]]
    """Ranges of characters."""


class ChatTemplate:
    """`source` is whole: with it alone, plain transformers builds the prompts that the model was trained on."""

    def __init__(self, tokenizer: Any, name: str | None = None, system: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.name = name or ("the tokenizer's own" if tokenizer.chat_template else "plain")
        self.source = _read_source(tokenizer, name)
        try:
            if (bos := added_bos(tokenizer)) and not self.render([_QUESTION]).startswith(bos):
                self.source = "{{- bos_token }}" + self.source
            if system is not None:
                first = json.dumps([{"role": "system", "content": system}], ensure_ascii=False)
                insertion = f"{{%- set messages = {first} + messages %}}"
                self.source = f"{{%- if messages[0].role != 'system' %}}{insertion}{{%- endif %}}{self.source}"
            _, shown, after_answer = self.render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])
        except UnfitConversation as error:
            raise UserError(f"{'--template' if system is None else '--template or --system'}: {error}") from None
        if not shown:
            raise UserError(f"--template: {self.name} does not show the assistant's answer")

        markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        closers = [marker for marker in (*markers, tokenizer.eos_token) if marker and marker in after_answer]
        self._closes_answers = bool(closers)
        self.end_token: str = min(closers, key=after_answer.index, default=tokenizer.eos_token)
        self._trailer = after_answer.partition(self.end_token)[2] if closers else after_answer
        self._dropped = self._find_dropped_parts()
        if system and "system" in self._dropped:
            raise UserError(f"--system: the template ({self.name}) has no place for a system prompt")

    def render(self, messages: list[Message], tools: list[Any] | None = None, as_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=_with_fixed_date(self.source),
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UnfitConversation(f"the chat template ({self.name}) fails: {error}") from None

    def passages(self, messages: list[Message], tools: list[Any] | None, loss_scale: LossScale) -> list[Passage]:
        """Each answer follows exactly the prompt that it would get in a chat.

        That is one passage, unless the template rewrites earlier turns, as those do that drop old reasoning.
        """
        self._check_fit(messages, tools)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [index for index in turns if messages[index].get("weight", 1)]
        passages: list[Passage] = []
        for index in turns if loss_scale == "default" else turns[-1:]:
            text, start = self._up_to_answer(messages[: index + 1], tools)
            earlier = passages.pop().trained if passages and text.startswith(passages[-1].text) else []
            passages.append(Passage(text, [*earlier, (0 if loss_scale == "all" else start, len(text))]))
        return passages

    def whole(self, messages: list[Message], tools: list[Any] | None, as_prompt: bool = False) -> str:
        """As `render`, but nothing may get lost."""
        self._check_fit(messages, tools)
        return self.render(messages, tools, as_prompt)

    def _up_to_answer(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, int]:
        """The text through the last answer's end token, and where that answer starts."""
        *history, answer = messages
        prompt, text = self.render(history, tools, as_prompt=True), self.render(messages, tools)
        content, start = answer["content"].strip(), len(prompt)
        if not text.startswith(prompt):
            # The history or the answer's header changes once there is an answer. Compare what follows the history.
            marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + _MARK}]
            header = self.render(marked, tools, as_prompt=True).rpartition(_MARK)[2]
            _, is_marked, rest = self.render([*marked, answer], tools).partition(_MARK)
            if not (is_marked and prompt.endswith(header)):
                raise UnfitConversation(f"the chat template ({self.name}) hides where the answer starts")
            shared = len(os.path.commonprefix([header, rest]))  # noqa: RUF071 (these are not paths)
            shared -= shared < len(header) and header[shared - 1] == "<"  # not half of a `<think>`
            text, start = prompt.removesuffix(header) + rest, len(prompt) - len(header) + shared
        text = text.removesuffix(self._trailer) + ("" if self._closes_answers else self.end_token)
        if all(part.strip() in text[start:] for part in content.removeprefix("<think>").split("</think>")):
            return text, start
        if answer.get("tool_calls"):
            raise UnfitConversation(f"the chat template ({self.name}) would drop the text beside a tool call")
        # The template strips reasoning even from the last turn, which is where the model must learn it.
        content = content.removeprefix("<think>").lstrip() if prompt.rstrip().endswith("<think>") else content
        return prompt + content + self.end_token, len(prompt)

    def _find_dropped_parts(self) -> set[str]:
        """Many templates skip what they do not know, without a word."""
        call = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "probeCall", "arguments": {}}}
        tool = {"name": "probeTool", "description": "-", "parameters": {"type": "object", "properties": {}}}
        calling = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result = {"role": "tool", "content": "probeResult", "name": "probeCall", "tool_call_id": call["id"]}
        probes: dict[str, tuple[list[Any], list[Any] | None, str]] = {
            "system": ([{"role": "system", "content": "probeSystem"}, _QUESTION], None, "probeSystem"),
            "tools": ([_QUESTION], [{"type": "function", "function": tool}], "probeTool"),
            "tool_calls": (calling, None, "probeCall"),
            "tool": ([*calling, result], None, "probeResult"),
            "reasoning_content": ([_QUESTION, {**_ANSWER, "reasoning_content": "probeThought"}], None, "probeThought"),
        }
        dropped = set()
        for part, (messages, tools, sign) in probes.items():
            try:
                if sign not in self.render(messages, tools):
                    dropped.add(part)
            except UnfitConversation:
                continue  # a row that has this part gets the template's own complaint
        return dropped

    def _check_fit(self, messages: list[Message], tools: list[Any] | None) -> None:
        parts = {part for message in messages for part in (message["role"], *message)} | ({"tools"} if tools else set())
        if lost := sorted(parts & self._dropped):
            raise UnfitConversation(
                f"the chat template ({self.name}) would drop `{lost[0]}`. --template chatml and plain keep it"
            )


@lru_cache(maxsize=16)
def _with_fixed_date(source: str) -> str:
    """Some templates print today's date, which would change the data overnight."""
    call = r"""strftime_now\(\s*["']([^"']*)["']\s*\)"""
    return re.sub(call, lambda match: json.dumps(datetime(2025, 1, 1).strftime(match[1])), source)


def added_bos(tokenizer: Any) -> str | None:
    """The token that the tokenizer puts before every text, if it does."""
    starts_with_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
    return tokenizer.bos_token if starts_with_bos else None


def read_system(system: str | None) -> str | None:
    """A value that ends in .txt names a file."""
    if system and system.lower().endswith(".txt") and (Path(system).expanduser().exists() or " " not in system):
        return read_text(Path(system).expanduser()).strip()
    return system


def _read_source(tokenizer: Any, name: str | None) -> str:
    if name is None and isinstance(own := tokenizer.chat_template, dict):
        default = own.get("default") or next(iter(own.values()))
        with_tools, without = (source.removesuffix("\n") for source in (own.get("tool_use") or default, default))
        return f"{{% if tools %}}{with_tools}{{% else %}}{without}{{% endif %}}"
    if name is None and tokenizer.chat_template:
        return tokenizer.chat_template
    if name and name not in _BUILT_IN:
        if not Path(name).is_file():
            raise UserError(f"--template {name} is neither {', '.join(_BUILT_IN)} nor a Jinja file")
        return read_text(Path(name))
    if name == "chatml" and not {"<|im_start|>", "<|im_end|>"} <= set(tokenizer.get_vocab()):
        raise UserError("--template chatml needs the tokens <|im_start|> and <|im_end|>. Use --template plain")
    settings = {"answer_closing": f"{tokenizer.eos_token}\n\n", **_BUILT_IN[name or "plain"]}
    header = "".join(
        f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for key, value in settings.items()
    )
    return header + Path(__file__).with_name("turns.jinja").read_text(encoding="utf-8")
