"""Opens users' ONNX files with onnxruntime, which is an extra."""

import importlib.util
from pathlib import Path
from typing import Any

from trainyard.errors import UserError


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_graph(path: Path, threads: int = 0) -> Any:
    """0 threads means all."""
    if not has_onnxruntime():
        raise UserError(f"{path.name} needs onnxruntime (the `onnx` extra): pip install onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    available = onnxruntime.get_available_providers()
    providers = [name for name in ("CUDAExecutionProvider", "CPUExecutionProvider") if name in available]
    try:
        return onnxruntime.InferenceSession(str(path), settings, providers=providers)
    except Exception as error:  # onnxruntime's errors share no base class
        raise UserError(f"{path} is not a usable ONNX model: {error}") from None
