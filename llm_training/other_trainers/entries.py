"""The keys and values of a command line and its config files, before anything is known about what they mean."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from trainyard.errors import UserError
from trainyard.shipped import find_file
from trainyard.text_files import read_text

Value = str | list[str] | dict[str, Any] | None
Layer = dict[str, Value]
_NOTHING = ("", "~", "null", "none")


def read_layers(arguments: Sequence[str]) -> list[Layer] | None:
    """Gives each config file and then the flags. None leaves it to our own parser to say what is wrong."""
    flags: dict[str, list[str]] = {}
    configs: list[str] = []
    values: list[str] | None = None
    for argument in arguments:
        name, has_value, value = argument.partition("=")
        if name.startswith("--") and " " not in name:
            values = configs if name == "--config" else []
            if name != "--config":
                flags[name[2:].replace("-", "_")] = values
            values += [value] if has_value else []
        elif values is None:
            return None
        else:
            values.append(argument)
    paths = [find_file(name, "recipes", ".yaml") for name in configs]
    files = [_read_file(path) for path in paths if path]
    if len(files) < len(paths) or None in files or "help" in flags:
        return None
    # A flag without a value switches its option on, as it does for transformers.
    typed: Layer = {name: items if items[1:] else (items or ["true"])[0] for name, items in flags.items()}
    return [*filter(None, files), {name: None if value == "null" else value for name, value in typed.items()}]


def _read_file(path: Path) -> Layer | None:
    text = read_text(path)
    with suppress(ValueError, yaml.YAMLError, RecursionError):
        if path.suffix.lower() == ".json":
            content = json.loads(text, object_pairs_hook=partial(_without_repeated_keys, path))
        else:  # Everything stays text, since YAML alone would read a folder 007 as a number.
            node = yaml.compose(text, Loader=yaml.SafeLoader)
            if isinstance(node, yaml.MappingNode):
                _check_keys(path, node)
            content = yaml.load(text, Loader=yaml.BaseLoader) or {}
        if isinstance(content, dict):
            return {key: _as_value(key, value) for key, value in content.items()}
    return None


def _check_keys(path: Path, mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{path}:{line}: a key must be an option's name, not a list or a mapping")
        if key.value in lines:
            raise UserError(f"{path}:{line}: {key.value} is set twice, here and on line {lines[key.value]}. Keep one")
        lines[key.value] = line


def _without_repeated_keys(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise UserError(f"{path}: {key} is set twice. Keep one")
        content[key] = value
    return content


def _as_value(key: str, value: Any) -> Value:
    if isinstance(value, dict):
        return value or None
    if isinstance(value, list):
        return [_as_text(item) for item in value if item is not None] or None
    text = _as_text(value)
    return (
        None
        if text.lower() in _NOTHING and (key, value) not in (("report_to", "none"), ("lora_bias", "none"))
        else text
    )


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return "..."  # No option takes a nested value, and spelling out YAML's aliases could take for ever.
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_true(value: Value) -> bool:
    return isinstance(value, str) and value.lower() in ("true", "yes", "1")


def is_off(value: Value) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("false", "no", "none", "0", "0.0", "-1"))


def as_items(value: Value) -> list[str]:
    """LLaMA-Factory writes a list with commas."""
    items = value if isinstance(value, list) else str(value).split(",")
    return [item.strip() for item in items if item.strip()]
