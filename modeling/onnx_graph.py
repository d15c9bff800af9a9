"""Opens users' ONNX files with onnxruntime, which is an extra."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from trainyard.errors import UserError


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_graph(path: Path, threads: int = 0, may_use_gpu: bool = True) -> Any:
    """0 threads means all."""
    if not has_onnxruntime():
        raise UserError(f"{path.name} needs onnxruntime (the `onnx` extra): pip install onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    providers: list[Any] = ["CPUExecutionProvider"]
    if may_use_gpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        device = torch.cuda.current_device() if torch.cuda.is_available() else 0  # each rank has its own
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device}))
    try:
        return onnxruntime.InferenceSession(str(path), settings, providers=providers)
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(f"{path} is not a usable ONNX model: {error}") from None
