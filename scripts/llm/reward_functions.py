"""Finds the functions that `--reward_funcs` names, and calls them with what they ask for."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modeling.llm import rewards
from trainyard.errors import UserError

BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (rewards.accuracy, rewards.format, rewards.length, rewards.repetition)
}
ALWAYS_GIVEN = ("completions", "completion_ids", "prompts", "messages", "max_completion_length")


@dataclass
class RewardFunction:
    name: str
    function: Callable[..., Any]

    @classmethod
    def find(cls, spelled: str) -> "RewardFunction":
        if spelled in BUILT_IN:
            return cls(spelled, BUILT_IN[spelled])
        file, _, name = spelled.rpartition(":")
        if not file.endswith(".py"):
            raise UserError(f"--reward_funcs {spelled} is neither file.py:function nor one of {', '.join(BUILT_IN)}")
        if not callable(function := getattr(_import(Path(file)), name, None)):
            raise UserError(f"--reward_funcs: {file} has no function {name}")
        return cls(name, function)

    @property
    def _needed(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]

    def check_columns(self, columns: Sequence[str]) -> None:
        given = (*ALWAYS_GIVEN, *columns)
        for name in self._needed:
            if name not in given:
                raise UserError(f"the reward function {self.name} takes {name}, which is none of: {', '.join(given)}")

    def __call__(self, arguments: Mapping[str, Any]) -> list[float]:
        """None, for a completion that the function has no opinion on, counts as 0."""
        parameters, count = inspect.signature(self.function).parameters, len(arguments["completions"])
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        absent = {name: [None] * count for name in self._needed}
        result = self.function(
            **absent | {name: value for name, value in arguments.items() if takes_all or name in parameters}
        )
        try:
            values = [0.0 if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != count or not all(map(math.isfinite, values)):
            raise UserError(
                f"the reward function {self.name} must give {count} finite numbers, not {str(result)[:200]}"
            )
        return values


def with_absolute_file(spelled: str) -> str:
    file, mark, name = spelled.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if mark else spelled


def _import(path: Path) -> Any:
    name = f"reward_file:{path}"
    if name not in sys.modules:
        specification = importlib.util.spec_from_file_location(name, path)
        if not (path.is_file() and specification and specification.loader):
            raise UserError(f"--reward_funcs: {path} does not exist")
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(specification)
        try:
            specification.loader.exec_module(sys.modules[name])
        except Exception as error:
            raise UserError(f"--reward_funcs: {path} fails to import: {type(error).__name__}: {error}") from None
    return sys.modules[name]
