"""The official model folder: its YAML, its `llm.pt`, and the files that its runtime needs."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml

from modeling import torch_files
from modeling.cosyvoice.config import OFFICIAL_CODES, OFFICIAL_TOKENIZERS, CosyVoiceConfig, Sampling
from trainyard.errors import UserError
from trainyard.text_files import read_text

WEIGHTS = "llm.pt"
SETTINGS = "cosyvoice2.yaml"
SETTINGS_OF_VERSION = {2: SETTINGS, 3: "cosyvoice3.yaml"}
BACKBONE = "CosyVoice-BlankEN"
FLOW_FILES = ("flow.pt", "flow.json")
VOCODER_FILES = ("hift.pt", "hift.json")
RUNTIME_FILES = (
    *SETTINGS_OF_VERSION.values(), f"{BACKBONE}/*", *(f"{kind}.onnx" for kind in OFFICIAL_TOKENIZERS.values()),
    *FLOW_FILES, *VOCODER_FILES, "campplus.onnx", "spk2info.pt", "configuration.json",
)  # fmt: skip
"""What upstream's runtime or Trainyard opens. Upstream's batch tokenizer and its compiled flows are not among them."""
_REFERENCE = re.compile(r"<(\w+)>")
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


def version_of(folder: Path) -> int:
    """The name of the YAML tells it."""
    found = [version for version, name in SETTINGS_OF_VERSION.items() if (folder / name).exists()]
    if len(found) > 1:
        names = " and ".join(SETTINGS_OF_VERSION.values())
        raise UserError(f"--model: {folder} has both {names}. Remove the one that does not belong to its weights")
    if not found and (folder / "cosyvoice.yaml").exists():
        raise UserError(
            f"--model: {folder} has cosyvoice.yaml instead of {SETTINGS}. Only CosyVoice2 and CosyVoice3 are "
            "supported; if this is an early download of CosyVoice2, download it again"
        )
    return found[0] if found else 2


def read_settings(folder: Path) -> dict[str, Any] | None:
    """The YAML with its references resolved, or None if the folder has none."""
    path = folder / SETTINGS_OF_VERSION[version_of(folder)]
    if not path.exists():
        return None
    try:
        settings = dict(yaml.load(read_text(path), _TagsAsText))
        return _resolved(settings, settings)
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"--model: cannot read {path}: {error}") from None


def _resolved(value: Any, settings: Mapping[str, Any]) -> Any:
    """A reference is `<name>`, or a product of several. One to a whole section is of no use here, and stays text."""
    if isinstance(value, dict):
        return {name: _resolved(item, settings) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, settings) for item in value]
    if not isinstance(value, str):
        return value
    references = [_REFERENCE.fullmatch(factor.strip()) for factor in value.split("*")]
    names = [reference[1] for reference in references if reference]
    if len(names) < len(references) or any(isinstance(settings.get(name, {}), dict) for name in names):
        return value
    factors = [_resolved(settings[name], settings) for name in names]
    return factors[0] if len(factors) == 1 else math.prod(factors)


def read_config(folder: Path) -> CosyVoiceConfig:
    settings = read_settings(folder) or {"llm": {}}
    try:
        backbone = json.loads(read_text(folder / BACKBONE / "config.json"))
        model = dict(settings["llm"])
    except (ValueError, KeyError, TypeError) as error:
        name = SETTINGS_OF_VERSION[version_of(folder)]
        raise UserError(f"--model: cannot read {name} or {BACKBONE}/config.json in {folder}: {error}") from None
    if backbone.get("use_sliding_window"):
        raise UserError(f"--model: {folder / BACKBONE} uses a sliding window, which CosyVoice does not have")

    sampling = model.get("sampling") or {}
    text_block, speech_block = model.get("mix_ratio", (5, 15))
    return CosyVoiceConfig(
        backbone=backbone,
        speech_token_size=model.get("speech_token_size", OFFICIAL_CODES),
        speech_tokenizer=speech_tokenizer_identity(folder),
        mix_ratio=(text_block, speech_block),
        sampling=Sampling(**{key.name: sampling[key.name] for key in fields(Sampling) if key.name in sampling}),
    )


def speech_tokenizer_identity(folder: Path) -> str:
    kind = OFFICIAL_TOKENIZERS[version_of(folder)]
    path = folder / f"{kind}.onnx"
    if not path.is_file():
        return kind
    with path.open("rb") as file:
        return f"{kind}:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def to_their_names(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {_swap_prefix(name, _OUR_BACKBONE, _THEIR_BACKBONE): tensor for name, tensor in weights.items()}


def to_our_names(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    kept = {name: tensor for name, tensor in weights.items() if name not in (_TEXT_HEAD, "epoch", "step")}
    return {_swap_prefix(name, _THEIR_BACKBONE, _OUR_BACKBONE): tensor for name, tensor in kept.items()}


def _swap_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """A released `llm.pt`, or a checkpoint of upstream's DDP or DeepSpeed training."""
    weights = to_our_names(torch_files.read_state_dict(path))
    for name, tensor in weights.items():
        weights[name] = tensor.clone()  # The file's tensors may overlap in memory, and training changes them in place.
    return weights


def write_weights(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    """Exactly the keys that the official loader demands, with the unused text head tied to the embedding."""
    theirs = to_their_names(weights)
    torch_files.write_dict({**theirs, _TEXT_HEAD: theirs[f"{_THEIR_BACKBONE}embed_tokens.weight"]}, path)
