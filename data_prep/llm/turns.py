"""Brings the many spellings of turns, tool calls and tools into the one that chat templates read."""

import ast
import json
import warnings
from typing import Any

from data_prep.rows import BadRow
from modeling.llm.template import Message
from trainyard.text_files import NOT_UTF8, is_unicode

MAX_TURNS = 1000
_CALL = "a tool call"
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "bot": "assistant", "model": "assistant",
    "tool": "tool", "tool_response": "tool", "observation": "tool", "function": "tool",
    "tool_call": _CALL, "function_call": _CALL,
}  # fmt: skip
_MAY_FOLLOW = {
    None: ("system", "user"),
    "system": ("user",),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant", "user"),
}


def parse_cell(value: Any, what: str) -> Any:
    """Lists and objects may come as JSON text, or as the Python literals that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(f"{what} is neither JSON nor a Python literal: {value[:60]!r}") from None


def as_list(value: Any, what: str) -> list[Any]:
    value = [] if value is None or value == "" else parse_cell(value, what)
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} must be a list")
    return value if isinstance(value, list) else [value]


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        if others := [part.get("type") for part in value if not isinstance(part.get("text"), str)]:
            raise BadRow(f"{what} has a part of the type {others[0]}; only text is trained on")
        value = "".join(part["text"] for part in value)
    if value is None or value != value:  # pandas writes NaN for nothing
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{what} must be text, not {type(value).__name__}")
    if not is_unicode(str(value)):
        raise BadRow(NOT_UTF8)
    return str(value)


def read_turns(value: Any, what: str) -> list[Message]:
    messages: list[Message] = []
    for item in as_list(value, what):
        if not isinstance(item, dict):
            raise BadRow(f"a turn in {what} is not an object with a role and content")
        fields = {name.lower(): content for name, content in item.items() if content is not None}
        if "role" in fields or "from" in fields:
            _append(messages, fields)
        elif fields and all(name in _ROLES for name in fields):  # {"human": ..., "assistant": ...}
            for name in sorted(fields, key=lambda name: list(_ROLES).index(name)):
                _append(messages, {"role": name, "content": fields[name]})
        else:
            raise BadRow(f"a turn in {what} has no `role` or `from`, only: {', '.join(item)}")
    return messages


def _append(messages: list[Message], fields: dict[str, Any]) -> None:
    spelled, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if (role := _ROLES.get(str(spelled).strip().lower())) is None:
        raise BadRow(f"unknown role {spelled!r}")
    if role == _CALL:  # a turn of its own in some data sets, but part of the assistant's in templates
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].setdefault("tool_calls", []).extend(map(_tool_call, as_list(content, _CALL)))
        return
    if role == "tool" and isinstance(content, dict | list) and not _is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": as_text(content, f"the {role}'s turn")}
    if role == "tool":
        message.update({name: as_text(fields[name], name) for name in ("name", "tool_call_id") if name in fields})
    if role == "assistant":
        if calls := as_list(fields.get("tool_calls") or fields.get("function_call"), "tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in calls]
        if reasoning := as_text(_first(fields, "reasoning_content", "reasoning", "thinking"), "the reasoning"):
            message["reasoning_content"] = reasoning
        if fields.get("weight") == 0 or fields.get("loss") == 0:
            message["weight"] = 0
    messages.append(message)


def _first(fields: dict[str, Any], *spellings: str) -> Any:
    return next(filter(None, map(fields.get, spellings)), None)


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and "type" not in first


def _is_text_parts(content: Any) -> bool:
    return bool(content) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _function(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} needs a `name`")
    as_text(json.dumps(value, ensure_ascii=False, default=str), what)
    return function


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function(call, _CALL)
    spellings = ("arguments", "parameters", "args", "input")
    if not (keys := set(function)) & set(spellings) and (unknown := sorted(keys - {"name", "id", "type", "index"})):
        raise BadRow(f"the call of {function['name']} has `{unknown[0]}` instead of `arguments`")
    arguments = parse_cell(_first(function, *spellings) or {}, "`arguments`")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} must be an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **identity, "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = (parse_cell(tool, "a tool") for tool in as_list(value, "tools"))
    functions = (_function(tool, "a tool") for tool in tools)
    return [
        {"type": "function", "function": {name: item for name, item in function.items() if name != "type"}}
        for function in functions
    ]


def check_order(messages: list[Message]) -> None:
    if len(messages) > MAX_TURNS:
        raise BadRow(f"{len(messages)} turns, over the limit of {MAX_TURNS}")
    before = None
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if role not in _MAY_FOLLOW[before]:
            place = f"follows the {before}'s" if before else "comes first"
            raise BadRow(f"turn {number}, the {role}'s, {place}; user and assistant must alternate")
        if role in ("user", "assistant") and not (message["content"].strip() or message.get("tool_calls")):
            raise BadRow(f"turn {number}, the {role}'s, is empty")
        before = role
