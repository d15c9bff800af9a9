"""Finds the last answer in a rendered conversation without rendering its prompt too, where the template is plain."""

import re
from collections.abc import Callable

from data_prep.llm.chat.traits import Message

_CONSTANT = r"""\{\{-?\s*('[^']*'|"[^"]*"|opening\.assistant)\s*-?\}\}"""
_ENDS_IN_CONSTANT_HEADER = re.compile(
    rf"\{{%-?\s*if add_generation_prompt\s*-?%\}}(\s*{_CONSTANT})+\s*\{{%-?\s*endif\s*-?%\}}\s*\Z"
)
_PLAIN_KEYS = {"role", "content", "weight"}
_MOST_FRAMES = 256


class AnswerFrames:
    """What stands between the last question and its answer, and after the answer, for each sequence of roles."""

    def __init__(self, source: str, try_render: Callable[..., str | None]) -> None:
        self._try_render = try_render
        self._has_constant_header = source.count("add_generation_prompt") == 1 and bool(
            _ENDS_IN_CONSTANT_HEADER.search(source)
        )
        self._frames: dict[tuple[str, ...], tuple[str, str] | None] = {}

    def answer_start(self, text: str, messages: list[Message]) -> int | None:
        """The length of the prompt with which `text` starts. None if only rendering that prompt can tell."""
        if not self._has_constant_header or not all(turn.keys() <= _PLAIN_KEYS for turn in messages):
            return None
        roles = tuple(turn["role"] for turn in messages)
        if roles not in self._frames and len(self._frames) < _MOST_FRAMES:
            self._frames[roles] = self._find_frame(roles)
        frame = self._frames.get(roles)
        if frame is None:
            return None
        header, closing = frame
        answer = messages[-1]["content"] + closing
        return len(text) - len(answer) if text.endswith(messages[-2]["content"] + header + answer) else None

    def _find_frame(self, roles: tuple[str, ...]) -> tuple[str, str] | None:
        """None unless the answer is simply appended to its prompt."""
        if roles[-2:] != ("user", "assistant"):
            return None
        *history, answer = ({"role": role, "content": f"probeTurn{number}."} for number, role in enumerate(roles))
        prompt = self._try_render(history, as_prompt=True) or ""
        text = self._try_render([*history, answer]) or ""
        _, question, header = prompt.rpartition(history[-1]["content"])
        if not question or not text.startswith(prompt + answer["content"]):
            return None
        return header, text.removeprefix(prompt + answer["content"])
