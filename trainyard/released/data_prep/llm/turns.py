from typing import Any

from data_prep.llm.turns import TurnReader
from data_prep.llm.values import parse_cell
from modeling.llm.template import Message


def read_turns(value: Any, what: str) -> list[Message]:
    return TurnReader().read(value, what)
