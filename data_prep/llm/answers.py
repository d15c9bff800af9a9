"""Decides what an answer means that is not text: turns, several right answers, or JSON to be trained as it is."""

import shlex
from typing import Any

from data_prep.llm.turns import holds_parts, holds_turns
from data_prep.llm.values import is_empty
from data_prep.rows import BadRow
from data_prep.tables.json_files import json_text

SEVERAL_ANSWERS = ("answers", "targets")
"""Under these names, a list holds several right answers."""
JSON_ANSWER = "json_answer"
"""Under this name, any value is trained as its JSON text."""


def read_answer(value: Any, column: str, name: str, doubts: list[str]) -> Any:
    """Text, turns, typed parts, or a list of answers to draw from. `name` is the `column`'s after `--columns`."""
    if not isinstance(value, list | dict | bool):
        return value
    if name == JSON_ANSWER:
        return json_text(value)
    if is_empty(value):
        return ""
    if holds_turns(value) or holds_parts(value):
        return value
    if name in SEVERAL_ANSWERS:
        return _right_answers(value, column, doubts)
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        if len(value) > 1:
            raise BadRow(f"`{column}` is a list. {_advice(column)}")
        doubts.append(f"`{column}` is a list of one answer, which is trained without brackets. {_advice(column)}")
        return value
    doubts.append(f"`{column}` is not text, so its JSON is trained as the answer")
    return json_text(value)


def _right_answers(value: Any, column: str, doubts: list[str]) -> list[Any]:
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in SQuAD, beside `answer_start`
        value = value["text"]
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value = [item["text"] for item in value]
    if not isinstance(value, list) or any(isinstance(item, dict | list) for item in value):
        as_json = shlex.quote(f"{column}={JSON_ANSWER}")
        raise BadRow(f"`{column}` is not a list of texts. To train on its JSON, add --columns {as_json}")
    if len(set(map(str, value))) > 1:
        doubts.append(f"`{column}` holds several right answers, of which one is drawn and the others are not used")
    return value


def _advice(column: str) -> str:
    as_json = shlex.quote(f"{column}={JSON_ANSWER}")
    to_draw = shlex.quote(f"{column}={SEVERAL_ANSWERS[0]}")
    return f"Add --columns {as_json} to train on its JSON, or --columns {to_draw} to draw one of several right answers"
