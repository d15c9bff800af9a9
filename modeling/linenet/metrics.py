"""Structural AP and junction mAP, as L-CNN defines them: on a 128 by 128 grid, whatever the image's size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

SEGMENT_THRESHOLDS = (5, 10, 15)
JUNCTION_THRESHOLDS = (0.5, 1.0, 2.0)
_GRID = 128


@dataclass
class Matches:
    """One image's predictions of one kind."""

    scores: np.ndarray
    hits: np.ndarray
    """[thresholds, predictions]"""
    truths: int


def match_segments(predicted: np.ndarray, scores: np.ndarray, truth: np.ndarray) -> Matches:
    """Segments are [count, 2, 2], in shares of the image's width and height."""
    truth = _on_grid(truth)
    squares = [np.square(predicted[:, None] * _GRID - way).sum((2, 3)) for way in (truth, truth[:, ::-1])]
    return _claim(np.minimum(*squares), scores, SEGMENT_THRESHOLDS)


def match_junctions(predicted: np.ndarray, scores: np.ndarray, true_segments: np.ndarray) -> Matches:
    truth = np.unique(_on_grid(true_segments).reshape(-1, 2), axis=0)
    return _claim(np.linalg.norm(predicted[:, None] * _GRID - truth, axis=2), scores, JUNCTION_THRESHOLDS)


def _on_grid(shares: np.ndarray) -> np.ndarray:
    return (shares * _GRID).clip(0, _GRID - 1e-4)


def _claim(distances: np.ndarray, scores: np.ndarray, thresholds: Sequence[float]) -> Matches:
    """A truth goes to the best prediction that is nearest to it and near enough. The second nearest is not tried."""
    hits = np.zeros((len(thresholds), len(scores)), dtype=bool)
    if distances.size:
        best_first = np.argsort(-scores, kind="stable")
        nearest_truth = distances.argmin(1)
        least_distance = distances.min(1)
        for is_hit, threshold in zip(hits, thresholds, strict=True):
            close = best_first[least_distance[best_first] < threshold]
            _, first_claims = np.unique(nearest_truth[close], return_index=True)
            is_hit[close[first_claims]] = True
    return Matches(scores, hits, distances.shape[1])


def average_precisions(images: Sequence[Matches]) -> list[float]:
    """One curve over all images for each threshold, from 0 to 100."""
    order = np.argsort(-np.concatenate([image.scores for image in images]), kind="stable")
    hits = np.concatenate([image.hits for image in images], axis=1)[:, order]
    precision = hits.cumsum(1) / np.arange(1, len(order) + 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    truths = sum(image.truths for image in images)
    return (100 * (envelope * hits).sum(1) / max(truths, 1)).tolist()


def wireframe_scores(images: Sequence[tuple[Matches, Matches]]) -> dict[str, float]:
    """The average precisions of the segments and of the junctions, over a whole evaluation set."""
    segments = average_precisions([segment_matches for segment_matches, _ in images])
    junctions = average_precisions([junction_matches for _, junction_matches in images])
    named = {f"sap{threshold}": value for threshold, value in zip(SEGMENT_THRESHOLDS, segments, strict=True)}
    return {**named, "junction_map": float(np.mean(junctions))}
