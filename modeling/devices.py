"""Where a trained model runs outside a training, and how its input gets there."""

from typing import Any

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_device(value: Any, device: torch.device) -> Any:
    """With all its tensors moved, also those inside dicts and lists."""
    if isinstance(value, dict):
        return {name: on_device(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [on_device(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
