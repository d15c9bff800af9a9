"""A vocoder in a model's folder: `hift.pt`, and `hift.json` unless the official YAML describes it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from modeling import exported
from modeling.hift.config import HiftConfig
from modeling.hift.generator import Hift
from modeling.torch_files import read_state_dict

WEIGHTS = "hift.pt"
SETTINGS = "hift.json"
FORMAT_VERSION = 1
_OLDER_NAMES = {".weight_g": ".parametrizations.weight.original0", ".weight_v": ".parametrizations.weight.original1"}


def read_settings(folder: Path) -> HiftConfig | None:
    if not (folder / SETTINGS).is_file():
        return None
    return exported.read_settings(folder / SETTINGS, HiftConfig, FORMAT_VERSION)


def write_settings(config: HiftConfig, folder: Path) -> None:
    exported.write_settings(folder / SETTINGS, config, FORMAT_VERSION)


def generator_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The generator's part of a training's weights, under the names that the official loader wants."""
    renamed = {}
    for name, tensor in weights.items():
        if name.startswith("discriminator."):
            continue
        for older, newer in _OLDER_NAMES.items():
            name = name.replace(older, newer)
        renamed[name.removeprefix("generator.")] = tensor
    return renamed


def load_vocoder(config: HiftConfig, folder: Path) -> Hift:
    weights = generator_weights(read_state_dict(folder / WEIGHTS))
    return exported.with_weights(lambda: Hift(config), weights, folder / WEIGHTS)


def for_inference(model: Hift) -> Hift:
    """Folds the weight norm into the weights, which would otherwise be worked out anew in every call."""
    for module in list(model.modules()):
        if parametrize.is_parametrized(module):
            parametrize.remove_parametrizations(module, "weight")
    return model.eval()
