"""The official model folder: its YAML, its `llm.pt`, and the files that its runtime needs."""

import hashlib
import json
import pickle
import re
import shutil
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml

from modeling.cosyvoice.config import OFFICIAL_CODES, OFFICIAL_TOKENIZER, CosyVoiceConfig, Sampling
from trainyard.errors import UserError
from trainyard.text_files import read_text

WEIGHTS = "llm.pt"
SETTINGS = "cosyvoice2.yaml"
BACKBONE = "CosyVoice-BlankEN"
SPEECH_TOKENIZER = "speech_tokenizer_v2.onnx"
RUNTIME_FILES = (
    SETTINGS, f"{BACKBONE}/*", "speech_tokenizer_v2*.onnx", "flow.*", "hift.pt", "campplus.onnx", "spk2info.pt",
    "configuration.json",
)  # fmt: skip
_THEIR_BACKBONE = "llm.model.model."
_OUR_BACKBONE = "backbone."
_TEXT_HEAD = "llm.model.lm_head.weight"


class _TagsAsText(yaml.SafeLoader):
    """HyperPyYAML's tags name code to run. Here they only mark plain mappings, lists and text."""

    def construct_untagged(self, _tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_TagsAsText.add_multi_constructor("!", _TagsAsText.construct_untagged)


def read_config(folder: Path) -> CosyVoiceConfig:
    try:
        backbone = json.loads(read_text(folder / BACKBONE / "config.json"))
        settings = yaml.load(read_text(folder / SETTINGS), _TagsAsText) if (folder / SETTINGS).exists() else {"llm": {}}
        model = dict(settings["llm"])
    except (ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"--model: cannot read {SETTINGS} or {BACKBONE}/config.json in {folder}: {error}") from None
    if backbone.get("use_sliding_window"):
        raise UserError(f"--model: {folder / BACKBONE} uses a sliding window, which CosyVoice2 does not have")

    def resolved(value: Any) -> Any:
        reference = re.fullmatch(r"<(\w+)>", value) if isinstance(value, str) else None
        return settings[reference[1]] if reference else value

    sampling = model.get("sampling") or {}
    text_block, speech_block = resolved(model.get("mix_ratio", (5, 15)))
    return CosyVoiceConfig(
        backbone=backbone,
        speech_token_size=resolved(model.get("speech_token_size", OFFICIAL_CODES)),
        speech_tokenizer=speech_tokenizer_identity(folder),
        mix_ratio=(text_block, speech_block),
        sampling=Sampling(
            **{key.name: resolved(sampling[key.name]) for key in fields(Sampling) if key.name in sampling}
        ),
    )


def speech_tokenizer_identity(folder: Path) -> str:
    if not (folder / SPEECH_TOKENIZER).is_file():
        return OFFICIAL_TOKENIZER
    with (folder / SPEECH_TOKENIZER).open("rb") as file:
        return f"{OFFICIAL_TOKENIZER}:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def to_their_names(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {_swap_prefix(name, _OUR_BACKBONE, _THEIR_BACKBONE): tensor for name, tensor in weights.items()}


def to_our_names(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    kept = {name: tensor for name, tensor in weights.items() if name not in (_TEXT_HEAD, "epoch", "step")}
    return {_swap_prefix(name, _THEIR_BACKBONE, _OUR_BACKBONE): tensor for name, tensor in kept.items()}


def _swap_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """A released `llm.pt`, or a checkpoint of upstream's DDP or DeepSpeed training."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        raise UserError(f"--model: {path} is damaged, or holds more than tensors") from None
    if not isinstance(stored, dict):
        raise UserError(f"--model: {path} is not a state dict")
    return to_our_names(stored.get("module", stored))


def write_weights(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    """Exactly the keys that the official loader demands, with the unused text head tied to the embedding."""
    theirs = to_their_names(weights)
    with path.open("wb") as file:
        torch.save({**theirs, _TEXT_HEAD: theirs[f"{_THEIR_BACKBONE}embed_tokens.weight"]}, file)


def copy_runtime_files(source: Path, target: Path) -> None:
    for pattern in RUNTIME_FILES:
        for path in source.glob(pattern):
            if path.is_file():
                copy = target / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
