"""The user's vocoder: an ONNX file, or a Python function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modeling.ernie_sat.config import Features
from modeling.ernie_sat.statistics import Statistics, read_mel_statistics
from modeling.onnx_graph import open_graph
from trainyard.errors import UserError
from trainyard.user_code import import_function, names_a_function

_UPSTREAM_STATISTICS = "feats_stats.npy"


class UserVocoder:
    def __init__(self, spelled: str, statistics_file: str | None, features: Features) -> None:
        self._features = features
        graph_file = None
        if names_a_function(spelled):
            self._function = import_function(spelled, "--vocoder")
        elif Path(spelled).suffix.lower() == ".onnx":
            graph_file = Path(spelled)
            self._function = _onnx_function(graph_file, features.n_mels)
            if statistics_file is None and graph_file.with_name(_UPSTREAM_STATISTICS).is_file():
                statistics_file = str(graph_file.with_name(_UPSTREAM_STATISTICS))
        else:
            raise UserError(f"--vocoder {spelled} is neither an .onnx file nor file.py:function")

        self._scale = None
        if statistics_file:
            statistics = read_mel_statistics(Path(statistics_file), features.n_mels)
            if not (graph_file and _standardises_itself(graph_file, statistics)):
                self._scale = Statistics(statistics)

    def __call__(self, log_mel: torch.Tensor) -> torch.Tensor:
        try:
            made = self._function(self._scale.standardise(log_mel) if self._scale else log_mel)
            samples = torch.as_tensor(made).detach().cpu().float().flatten()
        except Exception as error:
            raise UserError(f"--vocoder failed: {type(error).__name__}: {error}") from None
        hop = self._features.hop_length
        if abs(len(samples) - len(log_mel) * hop) > hop or not samples.isfinite().all():
            raise UserError(
                f"--vocoder must give {hop} finite samples a frame, at {self._features.sample_rate} Hz; "
                f"it gave {len(samples) / len(log_mel):.4g}"
            )
        return samples


def _standardises_itself(graph_file: Path, statistics: torch.Tensor) -> bool:
    """Upstream's exported graphs do. They hold the bins' means as a constant, which ONNX stores as plain fp32 bytes."""
    means = statistics[0].numpy().astype("<f4")
    return bool(means.any()) and means.tobytes() in graph_file.read_bytes()


def _onnx_function(path: Path, bins: int) -> Callable[[torch.Tensor], Any]:
    graph = open_graph(path)
    entry = graph.get_inputs()[0]

    def run(log_mel: torch.Tensor) -> np.ndarray:
        mel = log_mel.T if entry.shape[-2:-1] == [bins] else log_mel
        return graph.run(None, {entry.name: (mel[None] if len(entry.shape) == 3 else mel).contiguous().numpy()})[0]

    return run
