"""The small files of a base model, which an export keeps, so that it opens wherever its base does.

transformers 5 would write them in its own spelling. transformers 4 misreads that, and in part silently.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
SIDE_FILES = (
    "tokenizer*", "vocab*", "merges.txt", "added_tokens.json", _SPECIAL_TOKENS, "*.model", "*.tiktoken",
    "tekken.json", "chat_template.*", "additional_chat_templates/*", "*processor_config.json",
    "tokenization_*.py", "*processing_*.py",
)  # fmt: skip
"""The files of the tokenizer, and of the processors for images and audio."""
_DTYPE_KEYS = ("torch_dtype", "dtype")
_BOOKKEEPING = ("transformers_version", "_name_or_path", *_DTYPE_KEYS)


@dataclass(frozen=True)
class BaseFiles:
    """They are held in memory, since a run may outlive its base's folder. A new model has none."""

    stored_config: dict[str, Any] = field(default_factory=dict)
    parsed_config: Any = None
    """What transformers made of `stored_config`."""
    side_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, base: Path, parsed_config: Any, tokenizer_folder: Path) -> "BaseFiles":
        """An adapter's own tokenizer replaces the base's, but the base may still have processors."""
        side_files = read_side_files(tokenizer_folder)
        if tokenizer_folder != base:
            processors = {name: content for name, content in read_side_files(base).items() if "process" in name}
            side_files = processors | side_files
        return cls(json.loads((base / CONFIG).read_bytes()), copy.deepcopy(parsed_config), side_files)

    @property
    def processor_template(self) -> str | None:
        """Older processors keep their chat template in a file that the tokenizer does not read."""
        if _TEMPLATE in self.side_files or _PROCESSOR_TEMPLATE not in self.side_files:
            return None
        return json.loads(self.side_files[_PROCESSOR_TEMPLATE])["chat_template"]

    def config_for(self, config: Any, dtype_name: str) -> dict[str, Any]:
        """The stored config, with only the settings changed in which `config` differs from it."""
        stored = copy.deepcopy(self.stored_config)
        before = self.parsed_config
        if type(config) is type(before):
            _apply_changes(stored, before.to_dict(), config.to_dict())
        else:  # The model is only the text part of its base.
            after = {**config.to_dict(), "architectures": before.get_text_config().architectures}
            _apply_changes(stored.setdefault("text_config", {}), before.get_text_config().to_dict(), after)
            if not config.tie_word_embeddings and getattr(before, "tie_word_embeddings", False):
                stored["tie_word_embeddings"] = False
        stored.setdefault("dtype" if "dtype" in stored else "torch_dtype", dtype_name)
        set_dtype(stored, dtype_name)
        return stored

    def write_tokenizer(self, tokenizer: Any, template: str | None, pad_token: str | None, folder: Path) -> None:
        """`template` and `pad_token` replace the tokenizer's own."""
        if TOKENIZER_CONFIG in self.side_files:
            write_files(self.side_files, folder)
        else:
            tokenizer.save_pretrained(folder)
            if json.loads((folder / TOKENIZER_CONFIG).read_bytes())["tokenizer_class"] == "TokenizersBackend":
                _update(folder / TOKENIZER_CONFIG, tokenizer_class="PreTrainedTokenizerFast")  # its name in version 4
        if pad_token is not None and pad_token != tokenizer.pad_token:
            for name in (TOKENIZER_CONFIG, _SPECIAL_TOKENS):
                _update(folder / name, pad_token=pad_token)
        if template is not None:
            (folder / _TEMPLATE).write_text(template, encoding="utf-8")
        if template is not None and template != tokenizer.chat_template:
            # Each tool looks in another of these places first.
            for name in (TOKENIZER_CONFIG, _PROCESSOR_TEMPLATE):
                _update(folder / name, chat_template=template)
            for named_template in folder.glob("additional_chat_templates/*"):
                named_template.unlink()


def update_image_processor(folder: Path, settings: Mapping[str, Any]) -> None:
    """Stores the settings of a training, so that the model later sees images as it did then."""
    _update(folder / "preprocessor_config.json", **settings)
    path = folder / "processor_config.json"
    stored = json.loads(path.read_bytes()) if path.is_file() else {}
    if "image_processor" in stored:
        _update(path, image_processor={**stored["image_processor"], **settings})


def read_side_files(folder: Path) -> dict[str, bytes]:
    paths = (path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def set_dtype(stored_config: dict[str, Any], dtype_name: str) -> None:
    """Changes the dtype wherever the config or one of its parts names it."""
    for key, value in stored_config.items():
        if key in _DTYPE_KEYS:
            stored_config[key] = dtype_name
        elif isinstance(value, dict) and key != "quantization_config":
            set_dtype(value, dtype_name)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _apply_changes(stored: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for key, value in after.items():
        if key in _BOOKKEEPING or value == before.get(key):
            continue
        is_part = isinstance(value, dict) and "model_type" in value and isinstance(before.get(key), dict)
        if is_part:
            # An older config keeps the settings of its text model at the top.
            _apply_changes(stored.get(key, stored), before[key], value)
        elif key == "rope_parameters" and key not in stored:
            rope = value.get("full_attention", value)
            stored["rope_scaling"] = {name: setting for name, setting in rope.items() if name != "rope_theta"}
        else:
            stored[key] = value


def _update(path: Path, **settings: Any) -> None:
    if path.is_file():
        write_json(path, {**json.loads(path.read_bytes()), **settings})
