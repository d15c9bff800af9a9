"""Brings the many spellings of a conversation's turns into the one that chat templates read."""

from typing import Any

from data_prep.llm.chat.template import Message
from data_prep.llm.tool_calls import read_calls, read_tools
from data_prep.llm.values import MEDIA_NAME, TEXT_PART_TYPES, as_list, as_text, is_empty, part_type, text_of_part
from data_prep.rows import BadRow
from data_prep.tables.json_files import json_text

MAX_TURNS = 1000
_CALL = "tool call"
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "tool": "tool", "tool_response": "tool", "observation": "tool", "function": "tool", "ipython": "tool",
    "tool_call": _CALL, "function_call": _CALL,
}  # fmt: skip
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_RARE_CONTENT_KEYS = ("text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_TOOLS_KEYS = ("tools", "functions")
_MARKS_TO_TRAIN = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training", "trainable")
_MARKS_NOT_TO_TRAIN = ("masked",)
_MARK_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_KEYS_THAT_MATTER = (*_REASONING_KEYS, *_CALL_KEYS, "train_detail", "training_detail", "thought", "thoughts")
"""Passing over one of these would change what is trained."""


class TurnReader:
    """Reads the turns of one row. It takes each key that it uses out of a turn, so what is left can be reported."""

    def __init__(self) -> None:
        self.tools: list[dict[str, Any]] = []
        """Those that a turn lists, rather than the row."""
        self.doubts: list[str] = []

    def read(self, value: Any, what: str) -> list[Message]:
        messages: list[Message] = []
        for item in as_list(value, what):
            if not isinstance(item, dict):
                raise BadRow(f"a turn in {what} is not an object with a role and content")
            keys = {name.lower(): content for name, content in item.items() if content is not None}
            if "role" in keys or "from" in keys:
                self._read_turn(keys, messages)
            elif keys and all(name in _ROLES for name in keys):  # {"human": ..., "assistant": ...}
                for role in _ROLES:
                    if role in keys:
                        self._read_turn({"role": role, "content": keys[role]}, messages)
            else:
                raise BadRow(f"a turn in {what} has no `role` or `from`, only: {', '.join(item)[:200]}")
        return messages

    def _read_turn(self, keys: dict[str, Any], messages: list[Message]) -> None:
        """Adds it to the `messages`, which may make none, one or several more."""
        spelled_role = _take_first(keys, _ROLE_KEYS)
        role = _ROLES.get(str(spelled_role).strip().lower())
        if role is None:
            raise BadRow(f"unknown role {str(spelled_role)[:40]!r}")
        content = _take_one(keys, _CONTENT_KEYS)
        if content is None:
            content = _take_first(keys, _RARE_CONTENT_KEYS)

        if role == "assistant":
            messages.append(self._answer(content, keys))
        elif role == _CALL:
            self._add_calls(content, keys, messages)
        elif role == "tool":
            messages.append(_tool_result(content, keys))
        elif isinstance(content, list):
            messages += _with_tool_results_apart(role, content)
        else:
            messages.append({"role": role, "content": as_text(content, f"the {role}'s turn")})
        if keys:
            self._account_for(keys, role)

    def _answer(self, content: Any, keys: dict[str, Any]) -> Message:
        reasoning = ""
        calls: list[Any] = []
        if isinstance(content, list):
            content, reasoning, calls = _sort_parts(content)
        message: Message = {"role": "assistant", "content": as_text(content, "the assistant's turn")}
        is_trained = None
        if keys:
            calls += read_calls(_take_first(keys, _CALL_KEYS))
            reasoning = reasoning or as_text(_take_one(keys, _REASONING_KEYS), "the reasoning")
            is_trained = _take_mark(keys)
        if calls:
            message["tool_calls"] = calls
        if reasoning:
            message["reasoning_content"] = reasoning
        if is_trained is False:
            message["weight"] = 0
        return message

    def _add_calls(self, content: Any, keys: dict[str, Any], messages: list[Message]) -> None:
        """A call is a turn of its own in some data sets, but part of the assistant's turn in templates."""
        is_trained = _take_mark(keys)
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
            if is_trained is False:
                messages[-1]["weight"] = 0
        elif is_trained is not None and is_trained == ("weight" in messages[-1]):
            raise BadRow("a tool call and the text before it make one turn, but only one is marked not to be trained")
        messages[-1].setdefault("tool_calls", []).extend(read_calls(content))

    def _account_for(self, keys: dict[str, Any], role: str) -> None:
        """For the keys that the role itself has no use for."""
        tools = read_tools(_take_first(keys, _TOOLS_KEYS))
        if tools and self.tools and tools != self.tools:
            raise BadRow("two turns list different tools, but a chat template takes one list")
        self.tools = tools or self.tools
        if _take_mark(keys):
            self.doubts.append(f"the {role}'s turn is marked to be trained, but marks count only on the assistant's")
        for key, value in keys.items():
            if is_empty(value):
                continue
            if MEDIA_NAME.fullmatch(key):
                raise BadRow(f"the {role}'s turn has `{key}`; only text is trained on")
            if key in _KEYS_THAT_MATTER:
                raise BadRow(f"`{key}` in the {role}'s turn cannot be honoured. Remove it, or put it into the content")
            self.doubts.append(f"the key `{key[:100]}` of the {role}'s turn is not used")


def _take_first(keys: dict[str, Any], spellings: tuple[str, ...]) -> Any:
    """The first that is not empty. Others stay, to be reported."""
    for spelling in spellings:
        if spelling in keys and not is_empty(keys[spelling]):
            return keys.pop(spelling)
    return None


def _take_one(keys: dict[str, Any], spellings: tuple[str, ...]) -> Any:
    """For spellings that must not contradict each other."""
    found = None
    for spelling in spellings:
        if spelling not in keys:
            continue
        value = keys.pop(spelling)
        if found is None or is_empty(found):
            found = value
        elif value != found and not is_empty(value):
            raise BadRow(f"a turn has different texts under two of the keys {', '.join(spellings)}")
    return found


def _take_mark(keys: dict[str, Any]) -> bool | None:
    """Whether the turn is marked to be trained, or None without a mark."""
    marks = []
    for key in (*_MARKS_TO_TRAIN, *_MARKS_NOT_TO_TRAIN):
        value = keys.pop(key, None)
        if is_empty(value):
            continue
        spelled = repr(value) if isinstance(value, float) else str(value).strip().lower()
        if spelled not in _MARK_VALUES:
            raise BadRow(f"a turn's `{key}` is {spelled[:40]}, but only 1 or true, and 0 or false, can be honoured")
        is_set = _MARK_VALUES[spelled]
        marks.append(is_set if key in _MARKS_TO_TRAIN else not is_set)
    return all(marks) if marks else None


def _objects(parts: list[Any], what: str) -> list[dict[str, Any]]:
    if not all(isinstance(part, dict) for part in parts):
        raise BadRow(f"{what} must be text, not list")
    return parts


def _sort_parts(parts: list[Any]) -> tuple[str, str, list[dict[str, Any]]]:
    """The text, the reasoning and the calls among the typed parts of an answer."""
    texts = []
    thoughts = []
    calls = []
    for part in _objects(parts, "the assistant's turn"):
        kind = part_type(part)
        if kind in _REASONING_KEYS:
            thought = _take_first(dict(part), ("text", "value", *_REASONING_KEYS))
            if thought is None and not all(is_empty(value) for key, value in part.items() if key != "type"):
                raise BadRow(f"the assistant's turn has a part of the type {kind} with no `text` or `value`")
            thoughts.append(as_text(thought, "the reasoning"))
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += read_calls(part.get("value", part))
        else:
            texts.append(text_of_part(part, "the assistant's turn"))
    return "".join(texts), "".join(thoughts), calls


def _with_tool_results_apart(role: str, parts: list[Any]) -> list[Message]:
    """Anthropic's format puts the results of tools among the parts of the user's turn."""
    what = f"the {role}'s turn"
    messages = []
    others = []
    for part in _objects(parts, what):
        if part.get("type") == "tool_result":
            identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            messages.append(_tool_result(part.get("content"), identity))
        else:
            others.append(part)
    if others or not messages:
        messages.append({"role": role, "content": as_text(others, what)})
    return messages


def _tool_result(content: Any, keys: dict[str, Any]) -> Message:
    if isinstance(content, dict | list | bool) and not holds_parts(content):
        content = json_text(content)
    message: Message = {"role": "tool", "content": as_text(content, "the tool's turn")}
    for key in ("name", "tool_call_id"):
        if key in keys:
            message[key] = as_text(keys.pop(key), key)
    return message


def holds_parts(value: Any) -> bool:
    """Whether it is a list of typed parts, as opposed to JSON that the user wants as text."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any(item.get("type") in TEXT_PART_TYPES for item in value)


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    keys = {name.lower() for name, content in first.items() if content is not None}
    if not keys.isdisjoint(_ROLE_KEYS):
        # `from` and `role` are common in other JSON too.
        return not keys.isdisjoint((*_CONTENT_KEYS, *_RARE_CONTENT_KEYS, *_CALL_KEYS))
    return len(keys) > 1 and keys <= _ROLES.keys()


def ends_with_answer(value: Any) -> bool:
    messages = TurnReader().read(value, "messages")
    return bool(messages) and messages[-1]["role"] == "assistant"


def check_order(messages: list[Message]) -> None:
    """User and assistant need not alternate. Whether the chat template can show that is checked with the template."""
    if len(messages) > MAX_TURNS:
        raise BadRow(f"{len(messages)} turns, over the limit of {MAX_TURNS}")
    previous_role = None
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if role == "tool" and previous_role not in ("assistant", "tool"):
            raise BadRow(f"turn {number} is the result of a tool, but no turn of the assistant comes before it")
        if role in ("user", "assistant") and is_empty(message["content"]) and not message.get("tool_calls"):
            raise BadRow(f"turn {number}, the {role}'s, is empty")
        previous_role = role
