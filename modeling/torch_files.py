"""Reads and writes the `.pt` files of other projects. No code in them is ever run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainyard.errors import UserError


def read_dict(path: Path) -> dict[str, Any]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        raise UserError(f"--model: {path} is damaged, or holds more than tensors") from None
    if not isinstance(stored, dict):
        raise UserError(f"--model: {path} is not a state dict")
    return stored


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """The weights alone, also from a checkpoint of CosyVoice's DDP or DeepSpeed training."""
    stored = read_dict(path)
    return {name: tensor for name, tensor in stored.get("module", stored).items() if name not in ("epoch", "step")}


def write_state_dict(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    # torch would save the whole buffer that a tensor is a view of.
    write_dict({name: tensor.clone() for name, tensor in weights.items()}, path)


def write_dict(content: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(dict(content), file)
