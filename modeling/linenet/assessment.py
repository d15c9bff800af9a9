"""Compares what the model detects in the evaluation's images with their labels."""

from collections.abc import Sequence

import numpy as np
import torch

from modeling.linenet.metrics import Matches, match_junctions, match_segments
from modeling.linenet.model import LineNet, Prediction


def match_detections(
    model: LineNet, prediction: Prediction, truths: Sequence[np.ndarray]
) -> list[tuple[Matches, Matches]]:
    """For each image, how its segments and its junctions match. A truth is [segments, 2, 2], in shares of the image."""

    def in_shares(points: torch.Tensor) -> np.ndarray:
        return points.cpu().numpy() / model.config.extent

    records = []
    for wireframe, maps, truth in zip(model.detect(prediction), prediction.maps(), truths, strict=True):
        junctions = maps.junction_candidates()
        segment_matches = match_segments(in_shares(wireframe.segments), wireframe.scores.cpu().numpy(), truth)
        junction_matches = match_junctions(in_shares(junctions.points), junctions.scores.cpu().numpy(), truth)
        records.append((segment_matches, junction_matches))
    return records
