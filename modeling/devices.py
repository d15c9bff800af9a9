"""Where a trained model runs outside a training, and how its input gets there."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_guard = threading.Lock()
_settings_before: list[bool] = []  # one for each `without_cudnn_attention` that is open, in any thread


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans its attention anew for each shape, and every new token is one. The caller's setting comes back."""
    with _guard:
        _settings_before.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _guard:
            torch.backends.cuda.enable_cudnn_sdp(_settings_before.pop())


def on_device(value: Any, device: torch.device) -> Any:
    """With all its tensors moved, also those inside dicts and lists."""
    if isinstance(value, dict):
        return {name: on_device(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [on_device(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
