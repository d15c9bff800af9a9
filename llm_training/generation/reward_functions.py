"""Finds the functions that `--reward_funcs` names, and calls them with what they ask for."""

import ast
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_training.generation import rewards
from trainyard.errors import UserError
from trainyard.fingerprints import fingerprint_files
from trainyard.user_code import import_function, names_a_function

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
        if not names_a_function(spelled):
            raise UserError(f"--reward_funcs {spelled} is neither file.py:function nor one of {', '.join(BUILT_IN)}")
        return cls(spelled.rpartition(":")[2], import_function(spelled, "--reward_funcs"))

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
        count = len(arguments["completions"])
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        # A column that other rows have may be missing from all rows of this batch.
        keywords: dict[str, Any] = {name: [None] * count for name in self._needed}
        keywords.update({name: value for name, value in arguments.items() if takes_all or name in parameters})
        result = self.function(**keywords)
        try:
            values = [0.0 if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != count or not all(map(math.isfinite, values)):
            raise UserError(
                f"the reward function {self.name} must give {count} finite numbers, not {str(result)[:200]}"
            )
        return values


def reward_arguments(
    conversations: Sequence[Any],
    columns: Sequence[Mapping[str, Any]],
    texts: list[str],
    tokens: list[list[int]],
    max_completion_length: int,
) -> dict[str, Any]:
    """All that a reward function may ask for. Each sequence has one entry for each completion."""
    names = dict.fromkeys(name for of_row in columns for name in of_row)
    arguments: dict[str, Any] = {name: [of_row.get(name) for of_row in columns] for name in names}
    arguments.update(
        completions=texts,
        completion_ids=tokens,
        prompts=[messages[-1]["content"] for messages in conversations],
        messages=list(conversations),
        max_completion_length=max_completion_length,
    )
    return arguments


def fingerprint_functions(reward_funcs: Sequence[str]) -> str | None:
    """Follows the functions' names, order and code, wherever their files lie. None if all are built in."""
    if set(reward_funcs) <= BUILT_IN.keys():
        return None
    described = []
    for spelled in reward_funcs:
        file, _, name = spelled.rpartition(":")
        described.append((name, file and fingerprint_files(_with_neighbours(Path(file)))))
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _with_neighbours(file: Path) -> list[Path]:
    """The file, and those beside it that it imports, directly or not."""
    files = [file]
    for importer in files:  # The list grows on the way.
        for module in _imported_modules(importer):
            neighbour = file.with_name(f"{module}.py")
            if neighbour not in files and neighbour.is_file():
                files.append(neighbour)
    return files


def _imported_modules(file: Path) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # A neighbour may be imported only in a branch that never runs.
        return []
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return modules + [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]


def with_absolute_file(spelled: str) -> str:
    file, mark, name = spelled.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if mark else spelled
