"""Varies images for training, and joins them and their targets into a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_prep.linenet.targets import Targets, clipped, hard_negatives, make_targets
from data_prep.pictures import images
from modeling.linenet.config import LineNetConfig
from modeling.linenet.truths import pad_truths

_STATIC_NEGATIVES_AMONG = 2000

ROOM_TO_ZOOM = 1.5


def with_room_to_zoom(image: Image.Image, input_size: tuple[int, int]) -> Image.Image:
    """Shrinks an image to the size at which it is cached: at most one and a half times the model's."""
    width = min(image.width, round(ROOM_TO_ZOOM * input_size[0]))
    height = min(image.height, round(ROOM_TO_ZOOM * input_size[1]))
    return images.resized(image, width, height)


def input_pixels(image: Image.Image, config: LineNetConfig) -> np.ndarray:
    """Resizes any image in the two steps of a cached one, so that detection sees what evaluation saw."""
    return np.array(images.resized(with_room_to_zoom(image, config.image_size), *config.image_size))


def opened(row: dict[str, Any], config: LineNetConfig) -> tuple[np.ndarray, np.ndarray]:
    """Gives the pixels at the model's size, and the segments [segments, 2, 2] in shares of the image."""
    if "pixels" in row:
        return row["pixels"], row["segments"]
    return input_pixels(images.decode(row["image"]), config), segments_of(row)


def segments_of(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["segments"], "<f8").reshape(-1, 2, 2)


@dataclass
class Augmentation:
    """Mirrors, crops and tints a training image, and moves its segments with it."""

    config: LineNetConfig
    flips: str = "none"
    zoom: float = 0.0
    color_jitter: float = 0.0

    def __call__(self, row: dict[str, Any], generator: np.random.Generator) -> dict[str, Any]:
        image = images.decode(row["image"])
        window = (1 - generator.uniform(0, self.zoom) * generator.uniform(0.6, 1, 2)).clip(0, 1)
        corner = generator.uniform(0, 1 - window)
        box = (np.stack([corner, corner + window]).clip(0, 1) * image.size).flatten().tolist()
        pixels = np.asarray(image.resize(self.config.image_size, Image.Resampling.BILINEAR, tuple(box)))
        segments = (segments_of(row) - corner) / window
        # Both coins are always tossed, so that --flips does not change the draws that follow.
        if generator.random() < 0.5 and self.flips != "none":
            pixels = np.flip(pixels, 1)
            segments[..., 0] = 1 - segments[..., 0]
        if generator.random() < 0.5 and self.flips == "both":
            pixels = np.flip(pixels, 0)
            segments[..., 1] = 1 - segments[..., 1]
        if self.color_jitter:
            pixels = self._recoloured(pixels, generator)
        return {"pixels": pixels, "segments": segments}

    def _recoloured(self, pixels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        gamma, contrast, *tint = np.exp(generator.uniform(-self.color_jitter, self.color_jitter, 5))
        levels = (np.linspace(0, 1, 256) ** gamma - 0.5) * contrast + 0.5
        tables = (255 * levels * np.sqrt(tint)[:, None]).round().clip(0, 255).astype(int)
        return np.asarray(Image.fromarray(pixels).point(tables.flatten().tolist()))


@dataclass
class Collator:
    config: LineNetConfig
    terms: list[str]

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        all_pixels = []
        all_targets = []
        labelled = []
        truths = []
        for row, generator in zip(rows, generators, strict=True):
            pixels, segments = opened(row, self.config)
            targets = make_targets(clipped(segments), self.config.extent, self.config.grid)
            all_pixels.append(pixels)
            all_targets.append(targets)
            labelled.append(segments.copy())
            truths.append(self._truth(targets, generator))
        return {
            "images": torch.from_numpy(np.stack(all_pixels)),  # [images, height, width, 3]
            "junction_maps": torch.from_numpy(np.stack([targets.junction_map for targets in all_targets])),
            "offsets": torch.from_numpy(np.stack([targets.offsets for targets in all_targets])),
            "line_maps": torch.from_numpy(np.stack([targets.line_map for targets in all_targets])),
            "truths": truths,
            "labelled": labelled,
            "counts": dict.fromkeys(self.terms, len(rows)),
        }

    def _truth(self, targets: Targets, generator: np.random.Generator) -> dict[str, Any]:
        """Gives what the sampler needs of an image, with the static candidates that are drawn from its labels."""
        sampling = self.config.sampling
        negatives = hard_negatives(targets, generator)
        static_positives = generator.permutation(targets.edges)[: sampling.n_stc_posl]
        static_negatives = generator.permutation(negatives[:_STATIC_NEGATIVES_AMONG])[: sampling.n_stc_negl]
        static_pairs = np.concatenate([static_positives, static_negatives])
        static_pairs = generator.permuted(static_pairs, axis=1)  # either end may come first
        junctions = torch.from_numpy(targets.junctions).float()
        return {
            "junctions": junctions,
            "segments": junctions[targets.edges],
            "static": junctions[static_pairs],
            "negatives": torch.from_numpy(negatives),
            "seed": int(generator.integers(2**30)),
        }


class PaddingCollator(Collator):
    """Also joins the images' truths, so that a batch is the same few tensors to send and copy at any size."""

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        batch = super().__call__(rows, generators)
        batch["padded_truths"] = pad_truths(batch.pop("truths"))
        return batch
