"""Finds the junctions and line segments in images: JSON, and each image with its segments drawn.

python scripts/detect_lines.py --model outputs/train_linenet/final --input photos --output lines
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from data_prep import images
from data_prep.data_warnings import warn
from data_prep.linenet.collator import input_pixels
from data_prep.picture_results import logging_warnings, result_files, write_results
from modeling.devices import best_device
from modeling.linenet.folder import ModelFolder
from modeling.linenet.model import LineNet
from modeling.linenet.pictures import draw_segments, without_overlaps
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    model: str = option("", "The final/ of a run, or a hub id", is_path=True)
    input: str = option("", "An image, or a folder of them", is_path=True)
    output: str = option("lines", "A folder, or for one image a .json file")
    threshold: float = option(0.5, "Least score of a segment", at_least=0, at_most=1)
    verified_pairs: int | None = option(None, "Pairs kept for the verifier; 0: all; default: the model's", at_least=0)
    overwrite: bool = option(False, "Replace outputs that exist")

    def __post_init__(self) -> None:
        if not self.model or not self.input:
            raise UserError("--model and --input are needed")


@torch.no_grad()
def detect(model: LineNet, threshold: float, path: Path) -> tuple[dict[str, Any], Image.Image]:
    """Gives the result in the image's own pixels, and the image with the segments drawn."""
    image = images.open_image(path)
    if image.info["pages"] > 1:
        warn(path, images.ONLY_FIRST_PAGE)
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
    result = {
        "junctions": points.round(2).tolist(),
        "junction_scores": wireframe.junctions.scores.cpu()[used_junctions].tolist(),
        "segments": segments.reshape(-1, 4).round(2).tolist(),
        "scores": scores[is_kept].tolist(),
        "connectivity": pairs.tolist(),
    }
    return result, draw_segments(image, without_overlaps(segments, image.size))


def main(options: Options) -> None:
    source = ModelFolder.open(options.model)
    source.config.box_branch = False  # it only serves training
    if options.verified_pairs is not None:
        source.config.detection.verified_pairs = options.verified_pairs

    input_path = Path(options.input)
    with logging_warnings():
        pictures = list(images.images_at(input_path))
    files = result_files(pictures, input_path, options.output, options.overwrite)
    model = source.build_model().to(best_device()).eval()
    write_results(files, partial(detect, model, options.threshold))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
