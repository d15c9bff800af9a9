"""Audio to CosyVoice2's own speech tokens, through the official ONNX graph."""

import importlib.util
from pathlib import Path

import numpy as np
import torch

from modeling.mel import MelScale
from trainyard.errors import UserError

_WHISPER = MelScale(sample_rate=16000, fft_size=400, hop=160, bins=128)


def whisper_features(samples: torch.Tensor) -> torch.Tensor:
    """[128, frames] of 16 kHz audio, without Whisper's padding to 30 seconds."""
    decibels = _WHISPER.spectrogram(samples, power=2)[:, :-1].clamp_min(1e-10).log10()
    return (decibels.clamp_min(decibels.max() - 8) + 4) / 4


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class OfficialSpeechTokenizer:
    sample_rate = _WHISPER.sample_rate
    max_seconds = 30.0

    def __init__(self, path: Path) -> None:
        if not has_onnxruntime():
            raise UserError(f"{path.name} needs onnxruntime (the `onnx` extra): pip install onnxruntime")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1  # clips run side by side instead
        available = onnxruntime.get_available_providers()
        providers = [name for name in ("CUDAExecutionProvider", "CPUExecutionProvider") if name in available]
        try:
            self._graph = onnxruntime.InferenceSession(str(path), settings, providers=providers)
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(f"{path} is not a usable ONNX model: {error}") from None

    def encode(self, samples: torch.Tensor) -> list[int]:
        features = whisper_features(torch.nn.functional.pad(samples, (0, max(0, _WHISPER.hop - len(samples)))))
        values = (features[None].numpy(), np.array([features.shape[1]], dtype=np.int32))
        inputs = {entry.name: value for entry, value in zip(self._graph.get_inputs(), values, strict=True)}
        try:
            return self._graph.run(None, inputs)[0].flatten().tolist()
        except Exception as error:
            raise ValueError(f"the speech tokenizer failed: {error}") from None
