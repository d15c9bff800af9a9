"""Finds ImageNet weights under timm's or torchvision's names, and checks that they are for the backbone."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from modeling import exported
from modeling.model_source import find_model
from trainyard.errors import UserError
from trainyard.text_files import read_text

_FLAG = "--backbone_weights"
_TIMM_ARCHITECTURES = {"swin_t": "swin_tiny_patch4_window7_224"}
_NOT_FEATURES = re.compile(r"^(fc|head|norm)\.|(num_batches_tracked|relative_position_index|attn_mask)$")


def locate_weights(name: str) -> Path:
    """A safetensors file, or a folder or hub id that has one, with timm's or torchvision's names."""
    path = find_model(name, [exported.WEIGHTS], _FLAG)
    file = path / exported.WEIGHTS if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{_FLAG}: {name} has no {exported.WEIGHTS}")
    # The config only serves a check, so an offline cache that holds the weights alone must keep working.
    with suppress(UserError):
        find_model(name, [exported.CONFIG], _FLAG)
    return file


def check_architecture(file: Path, kind: str) -> None:
    """By timm's config beside the weights. Variants such as resnetblur50 have the very same tensors as resnet50."""
    config_file = file.with_name(exported.CONFIG)
    if file.name != exported.WEIGHTS or not config_file.is_file():
        return
    try:
        config = json.loads(read_text(config_file))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{_FLAG}: {config_file} is not JSON: {error}") from None
    architecture = config.get("architecture") if isinstance(config, dict) else None
    if architecture not in (None, _TIMM_ARCHITECTURES.get(kind, kind)):
        raise UserError(f"{_FLAG}: {config_file} says that these weights are for {architecture!r}, not for {kind}")


def check_all_used(file: Path, kind: str, known_names: Collection[str]) -> None:
    """A deeper network, such as resnet34 for resnet18, has all the tensors that are needed, and more."""
    try:
        with safe_open(file, "pt") as stored:
            names = sorted(stored.keys())
    except SafetensorError as error:
        raise UserError(f"{_FLAG}: {file} is damaged: {error}") from None
    for name in names:
        if torchvision_name(name) not in known_names and not _NOT_FEATURES.search(name):
            raise UserError(f"{_FLAG}: {file} is not for this --backbone: {kind} has no {name}")


def torchvision_name(name: str) -> str:
    """From timm's. Only Swin's names differ."""
    name = name.replace("patch_embed.proj", "features.0.0").replace("patch_embed.norm", "features.0.2")
    name = re.sub(r"^layers\.(\d)\.blocks", lambda found: f"features.{2 * int(found[1]) + 1}", name)
    name = re.sub(r"^layers\.(\d)\.downsample", lambda found: f"features.{2 * int(found[1])}", name)
    return name.replace("mlp.fc1", "mlp.0").replace("mlp.fc2", "mlp.3")
