"""Pictures of what a LineNet detects while it trains."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_prep.linenet.collator import opened
from data_prep.linenet.drawing import draw_segments, without_overlaps
from modeling.image_backbone import STRIDE
from modeling.linenet import LineNet, LineNetConfig

_PREVIEWS = 3


@torch.no_grad()
def draw_detections(config: LineNetConfig, rows: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Draws the true segments of a few images beside as many of the best detected ones, for TensorBoard."""
    model = LineNet(config).eval()
    model.load_state_dict(weights)
    pictures = {}
    for index in range(min(_PREVIEWS, len(rows))):
        pixels, truth = opened(rows[index], config)
        image = Image.fromarray(pixels)
        wireframe = model.detect(model(torch.from_numpy(pixels)[None]))[0]
        best_segments = wireframe.segments[: len(truth)].numpy() * STRIDE
        left = draw_segments(image, truth * image.size)
        right = draw_segments(image, without_overlaps(best_segments, image.size))
        side_by_side = np.hstack([np.asarray(left), np.asarray(right)])  # [height, 2 * width, 3]
        pictures[f"truth_and_prediction/{index}"] = torch.from_numpy(side_by_side).permute(2, 0, 1) / 255
    return pictures
