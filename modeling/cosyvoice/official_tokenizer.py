"""Audio to CosyVoice2's own speech tokens, through the official ONNX graph."""

from pathlib import Path

import numpy as np
import torch

from modeling.mel import MelScale
from modeling.onnx_graph import open_graph

_WHISPER = MelScale(sample_rate=16000, fft_size=400, hop=160, bins=128)


def whisper_features(samples: torch.Tensor) -> torch.Tensor:
    """[128, frames] of 16 kHz audio, without Whisper's padding to 30 seconds."""
    decibels = _WHISPER.spectrogram(samples, power=2)[:, :-1].clamp_min(1e-10).log10()
    return (decibels.clamp_min(decibels.max() - 8) + 4) / 4


class OfficialSpeechTokenizer:
    sample_rate = _WHISPER.sample_rate
    max_seconds = 30.0

    def __init__(self, path: Path) -> None:
        self._graph = open_graph(path, threads=1)  # clips run side by side instead

    def encode(self, samples: torch.Tensor) -> list[int]:
        features = whisper_features(torch.nn.functional.pad(samples, (0, max(0, _WHISPER.hop - len(samples)))))
        values = (features[None].numpy(), np.array([features.shape[1]], dtype=np.int32))
        inputs = {entry.name: value for entry, value in zip(self._graph.get_inputs(), values, strict=True)}
        try:
            return self._graph.run(None, inputs)[0].flatten().tolist()
        except Exception as error:
            raise ValueError(f"the speech tokenizer failed: {error}") from None
