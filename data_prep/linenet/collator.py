"""Varies images for training, and joins them and their targets into a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_prep import images
from data_prep.linenet.targets import clipped, hard_negatives, make_targets
from modeling.linenet.config import LineNetConfig
from modeling.linenet.truths import pad_truths

_STATIC_NEGATIVES_AMONG = 2000


def with_room_to_zoom(image: Image.Image, input_size: tuple[int, int]) -> Image.Image:
    """As it is cached."""
    return images.resized(
        image, *(min(own, round(1.5 * used)) for own, used in zip(image.size, input_size, strict=True))
    )


def input_pixels(image: Image.Image, config: LineNetConfig) -> np.ndarray:
    """In two steps for any image, so that detection sees what evaluation saw."""
    return np.array(images.resized(with_room_to_zoom(image, config.image_size), *config.image_size))


def opened(row: dict[str, Any], config: LineNetConfig) -> tuple[np.ndarray, np.ndarray]:
    """The pixels at the model's size, and the segments."""
    if "pixels" in row:
        return row["pixels"], row["segments"]
    return input_pixels(images.decode(row["image"]), config), _segments(row)


def _segments(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["segments"], "<f8").reshape(-1, 2, 2)


@dataclass
class Augmentation:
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
        segments = (_segments(row) - corner) / window
        for axis, allowed in enumerate((self.flips != "none", self.flips == "both")):
            if generator.random() < 0.5 and allowed:
                pixels, segments[..., axis] = np.flip(pixels, 1 - axis), 1 - segments[..., axis]
        return {"pixels": self._recoloured(pixels, generator) if self.color_jitter else pixels, "segments": segments}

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
        pixels, labelled = zip(*(opened(row, self.config) for row in rows), strict=True)
        targets = [make_targets(clipped(segments), self.config.extent, self.config.grid) for segments in labelled]
        truths, sizes = [], self.config.sampling
        for own, generator in zip(targets, generators, strict=True):
            negatives = hard_negatives(own, generator)
            positive = generator.permutation(own.edges)[: sizes.n_stc_posl]
            negative = generator.permutation(negatives[:_STATIC_NEGATIVES_AMONG])[: sizes.n_stc_negl]
            static = generator.permuted(np.concatenate([positive, negative]), axis=1)  # either end may come first
            junctions = torch.from_numpy(own.junctions).float()
            truths.append(
                {
                    "junctions": junctions,
                    "segments": junctions[own.edges],
                    "static": junctions[static],
                    "negatives": torch.from_numpy(negatives),
                    "seed": int(generator.integers(2**30)),
                }
            )
        return {
            "images": torch.from_numpy(np.stack(pixels)),
            "junction_maps": torch.from_numpy(np.stack([own.junction_map for own in targets])),
            "offsets": torch.from_numpy(np.stack([own.offsets for own in targets])),
            "line_maps": torch.from_numpy(np.stack([own.line_map for own in targets])),
            "truths": truths,
            "labelled": [segments.copy() for segments in labelled],
            "counts": dict.fromkeys(self.terms, len(rows)),
        }


class PaddingCollator(Collator):
    """Also joins the images' truths, so that a batch is the same few tensors to send and copy at any size."""

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        batch = super().__call__(rows, generators)
        batch["padded_truths"] = pad_truths(batch.pop("truths"))
        return batch
