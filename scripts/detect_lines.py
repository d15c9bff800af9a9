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
from data_prep.linenet.collator import input_pixels
from data_prep.picture_results import result_files, write_results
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
    image, config = images.open_image(path), model.config
    pixels = torch.from_numpy(input_pixels(image, config))
    (found,) = model.detect(model(pixels[None].to(next(model.parameters()).device)))
    # In an image of one colour, all that the network can see is the edge of its own padding.
    kept = ((found.scores >= threshold) & bool((pixels != pixels[0, 0]).any())).cpu()
    used, pairs = found.pairs.cpu()[kept].unique(return_inverse=True)
    points = (found.junctions.points.cpu()[used].numpy() / config.extent).clip(0, 1) * image.size
    segments = points[pairs.numpy()]
    result = {
        "junctions": points.round(2).tolist(),
        "junction_scores": found.junctions.scores.cpu()[used].tolist(),
        "segments": segments.reshape(-1, 4).round(2).tolist(),
        "scores": found.scores.cpu()[kept].tolist(),
        "connectivity": pairs.tolist(),
    }
    return result, draw_segments(image, without_overlaps(segments, image.size))


def main(options: Options) -> None:
    source = ModelFolder.open(options.model)
    files = result_files(
        [*images.images_at(Path(options.input))], Path(options.input), options.output, options.overwrite
    )
    source.config.box_branch = False
    if options.verified_pairs is not None:
        source.config.detection.verified_pairs = options.verified_pairs
    model = source.build_model().to(best_device()).eval()
    write_results(files, partial(detect, model, options.threshold))


if __name__ == "__main__":
    run_command(Options, main, __doc__)
