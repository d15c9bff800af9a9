"""Looks up LLaMA-Factory's names of data sets in its `dataset_info.json`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.llm.columns import ALIASES, IMAGES
from trainyard.errors import UserError
from trainyard.text_files import read_text

_PART_OF_COLUMN = {
    "prompt": "query", "query": "input", "response": "response", "history": "history", "messages": "messages",
    "system": "system", "tools": "tools", "images": IMAGES, "chosen": "chosen", "rejected": "rejected",
    "kto_tag": "label", "videos": "videos", "audios": "audios",
}  # fmt: skip
_USUAL_TAGS = {
    "role_tag": ("from", "role"), "content_tag": ("value", "content"), "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "bot", "model"), "system_tag": ("system", "developer"),
    "observation_tag": ("observation", "tool", "tool_response"), "function_tag": ("function_call", "tool_call"),
}  # fmt: skip


@dataclass
class DatasetInfo:
    folder: Path
    is_pretraining: bool
    renames: dict[str, str] = field(default_factory=dict)
    """From a column to its part, for all data sets that were looked up."""

    def source_of(self, name: str) -> str:
        """Gives the data set as --train_data spells it."""
        path = self.folder / "dataset_info.json"
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give its folder as dataset_dir, or the files as --train_data")
        try:
            entry = json.loads(read_text(path))[name]
            self._check_tags(name, entry.get("tags") or {})
            self._add_renames(name, entry.get("columns") or {})
            source = self._location(name, entry)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{path} has no usable entry {name}") from None
        return f"{source}#{entry['num_samples']}" if entry.get("num_samples") else source

    def _location(self, name: str, entry: dict[str, Any]) -> str:
        if entry.get("hf_hub_url") and not entry.get("folder"):
            subset = f":{entry['subset']}" if entry.get("subset") else ""
            split = f"@{entry['split']}" if entry.get("split") else ""
            return f"hf::{entry['hf_hub_url']}{subset}{split}"
        if "file_name" not in entry:
            raise UserError(f"{name} is neither a file nor a whole data set on the Hugging Face hub. Download it")
        return str(self.folder / entry["file_name"])

    def _check_tags(self, name: str, tags: dict[str, str]) -> None:
        for tag, value in tags.items():
            if value not in _USUAL_TAGS[tag]:
                raise UserError(f"{name} has the {tag} {value}, but only {' or '.join(_USUAL_TAGS[tag])} can be read")

    def _add_renames(self, name: str, columns: dict[str, str]) -> None:
        for role, column in columns.items():
            part = "text" if self.is_pretraining and role == "prompt" else _PART_OF_COLUMN[role]
            if part in ("videos", "audios"):
                raise UserError(f"{name} has {part}, and only text and images are trained on")
            if (
                column
                and column not in ALIASES.get(part, (part,))[:1]
                and self.renames.setdefault(column, part) != part
            ):
                raise UserError(f"the column {column} means {part} in {name}, but {self.renames[column]} in another")
