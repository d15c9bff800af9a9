"""Takes this machine's paths out of what may be published. They tell of users, projects and customers."""

import json
import os
import re
from pathlib import Path
from typing import Any

HIDDEN = "<local>/"
"""It stands for a path's folders. No hub id or relative path looks like this, so no other model loads by mistake."""
_KEY_OF_A_PATH = re.compile(r"(path|file|dir|folder)$")
_YAML_SETTING = re.compile(r"""^(?P<head>\s*(?P<key>\w+): +['"]?)(?P<value>[/~][^\s'"]+)""", re.MULTILINE)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")  # whose tokens may look like paths


def without_folders(value: Any, key: str = "") -> Any:
    """Cuts each local path in a JSON value down to its last part. `key` is the name that the value stands under."""
    if isinstance(value, dict):
        return {name: without_folders(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item, key) for item in value]
    if isinstance(value, str) and _is_local_path(value, key):
        return HIDDEN + Path(value).name
    return value


def _is_local_path(text: str, key: str) -> bool:
    """Text that merely starts with a slash, like `/no_think`, is none."""
    if "\n" in text or key.endswith(("token", "tokens", "content")):
        return False
    if text.startswith(("~/", "../")):
        return True
    parts = Path(text).parts
    if not text.startswith("/") or len(parts) < 2:
        return False
    if _KEY_OF_A_PATH.search(key):  # a base model's files may name the folders of the machine that made them
        return True
    return os.path.isdir(Path(*parts[:2]))  # noqa: PTH112 (pathlib raises on long text)


def cleaned_settings(path: Path) -> bytes | None:
    """The content of a JSON or YAML file without its local paths, or None if it has none."""
    if path.suffix not in (".json", ".yaml") or path.name in _VOCABULARIES:
        return None
    text = path.read_bytes().decode(errors="surrogateescape")
    cleaned = _cleaned_json(text) if path.suffix == ".json" else _YAML_SETTING.sub(_cleaned_setting, text)
    return None if cleaned == text else cleaned.encode(errors="surrogateescape")


def _cleaned_json(text: str) -> str:
    try:
        content = json.loads(text.removeprefix("\ufeff"))
    except ValueError:
        return text
    cleaned = without_folders(content)
    return text if cleaned == content else json.dumps(cleaned, indent=2) + "\n"


def _cleaned_setting(match: re.Match[str]) -> str:
    return match["head"] + without_folders(match["value"], match["key"])
