"""Finds the line segments in an image."""

import numpy as np
import torch
from PIL import Image

from data_prep.linenet.collator import input_pixels
from data_prep.linenet.drawing import draw_segments, without_overlaps
from exporting.on_demand import as_model
from inference.inputs import as_image, check_range
from inference.threads import Calls
from modeling.devices import best_device
from modeling.linenet.folder import LineNetFolder
from modeling.linenet.model import LineNet
from trainyard import api


class Detector(api.LineDetector):
    def __init__(self, source: LineNetFolder) -> None:
        self.model = source.build_model().to(best_device()).eval()
        self._calls = Calls()

    @classmethod
    def open(cls, name: str) -> "Detector":
        return cls(open_for_detection(name))

    def __call__(self, image: api.ImageInput, *, threshold: float = 0.5) -> api.Lines:
        check_range("threshold", threshold, 0, 1)
        with self._calls.turn():
            return find_lines(self.model, threshold, as_image(image))


def open_for_detection(name: str) -> LineNetFolder:
    source = LineNetFolder.open(as_model(name))
    source.config.box_branch = False  # It only serves training.
    return source


@torch.no_grad()
def find_lines(model: LineNet, threshold: float, image: Image.Image) -> api.Lines:
    pixels = torch.from_numpy(input_pixels(image, model.config))  # [height, width, 3]
    device = next(model.parameters()).device
    wireframe = model.detect(model(pixels[None].to(device)))[0]

    scores = wireframe.scores.cpu()
    is_kept = scores >= threshold
    if (pixels == pixels[0, 0]).all():
        # In an image of one colour, all that the network can see is the edge of its own padding.
        is_kept[:] = False
    # Only the junctions of the kept segments are listed, so they are numbered anew.
    used_junctions, pairs = wireframe.pairs.cpu()[is_kept].unique(return_inverse=True)
    points_in_cells = wireframe.junctions.points.cpu()[used_junctions].numpy()
    points = (points_in_cells / model.config.extent).clip(0, 1) * image.size
    segments = points[pairs.numpy()]  # [segments, 2, 2]
    return {
        "junctions": points.round(2).tolist(),
        "junction_scores": wireframe.junctions.scores.cpu()[used_junctions].tolist(),
        "segments": segments.reshape(-1, 4).round(2).tolist(),
        "scores": scores[is_kept].tolist(),
        "connectivity": pairs.tolist(),
    }


def draw_lines(image: Image.Image, lines: api.Lines) -> Image.Image:
    segments = np.reshape(lines["segments"], (-1, 2, 2))
    return draw_segments(image, without_overlaps(segments, image.size))
