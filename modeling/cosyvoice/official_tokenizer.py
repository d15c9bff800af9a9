"""Audio to CosyVoice2's own speech tokens, through the official ONNX graph."""

import logging
import re
from pathlib import Path

import numpy as np
import torch

from modeling.mel import MelScale
from modeling.onnx_graph import open_graph
from trainyard.errors import ExplainedError

logger = logging.getLogger(__name__)
_WHISPER = MelScale(sample_rate=16000, fft_size=400, hop=160, bins=128)
# onnxruntime has no error classes for these, and they say nothing about the clip.
_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|bad.alloc|out of memory|ALLOC_FAILED|available memory of", re.IGNORECASE
)
_DEVICE_FAILED = re.compile(r"(CUDA|CUDNN|CUBLAS|CUFFT)(_FE)? (failure|error)")


def whisper_features(samples: torch.Tensor) -> torch.Tensor:
    """[128, frames] of 16 kHz audio, without Whisper's padding to 30 seconds."""
    decibels = _WHISPER.spectrogram(samples, power=2)[:, :-1].clamp_min(1e-10).log10()
    return (decibels.clamp_min(decibels.max() - 8) + 4) / 4


class OfficialSpeechTokenizer:
    sample_rate = _WHISPER.sample_rate
    max_seconds = 30.0

    def __init__(self, path: Path) -> None:
        self._graph = open_graph(path, threads=1)  # clips run side by side instead
        if torch.cuda.is_available() and "CUDAExecutionProvider" not in self._graph.get_providers():
            logger.warning("The speech tokenizer runs on the CPU. For the GPU, replace onnxruntime by onnxruntime-gpu")

    def encode(self, samples: torch.Tensor) -> list[int]:
        """Raises ValueError if the clip is at fault."""
        features = whisper_features(torch.nn.functional.pad(samples, (0, max(0, _WHISPER.hop - len(samples)))))
        values = (features[None].numpy(), np.array([features.shape[1]], dtype=np.int32))
        inputs = {entry.name: value for entry, value in zip(self._graph.get_inputs(), values, strict=True)}
        try:
            return self._graph.run(None, inputs)[0].flatten().tolist()
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise ExplainedError(
                    "the speech tokenizer is out of memory. Run the same command with a lower "
                    f"--preprocessing_num_workers; the tokens made so far are kept. ({error})"
                ) from None
            if _DEVICE_FAILED.search(str(error)):
                raise ExplainedError(f"the GPU failed under the speech tokenizer: {error}") from None
            raise ValueError(f"the speech tokenizer failed: {error}") from None
