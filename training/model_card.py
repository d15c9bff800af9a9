"""The README of an exported model. It may be published, so it holds no local paths."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from training.resume import Course
from trainyard import __version__


def write_model_card(
    folder: Path, script: str, description: str, course: Course, step: int, evaluation: Mapping[str, Any]
) -> None:
    settings = {name: value for name, value in course.options.items() if value not in (None, [])}
    batch = {"global_batch_size": course.global_batch_size, "global_batch_tokens": course.global_batch_tokens}
    settings.update({name: value for name, value in batch.items() if value})
    header: dict[str, Any] = {"tags": ["trainyard"]}
    model = settings.pop("model", None)
    if model and not Path(model).is_absolute():
        header["base_model"] = model
    settings = {name: _without_folders(value) for name, value in settings.items()}

    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A model from `{script}`",
        description,
        f"Trained for {step} steps with Trainyard {__version__}.",
    ]
    if evaluation:
        sections += ["## Evaluation", _as_text_block(evaluation)]
    sections += ["## Settings", _as_text_block(settings)]
    (folder / "README.md").write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")


def _without_folders(value: Any) -> Any:
    """Cuts a local path down to its last part. Text that merely starts with a slash, like `/no_think`, stays."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str) or not value.startswith("/"):
        return value
    top_folder = Path(*Path(value).parts[:2])
    return Path(value).name if os.path.isdir(top_folder) else value  # noqa: PTH112 (pathlib raises on long text)


def _as_text_block(values: Mapping[str, Any]) -> str:
    """An indented block, which no value can close or turn into markup."""
    return textwrap.indent(yaml.safe_dump(dict(values), allow_unicode=True, sort_keys=False).rstrip(), "    ")
