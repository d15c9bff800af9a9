"""The built-in sample: scenes of boxes, windows, plates and wires, drawn on first use in Wireframe's format."""

import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from data_prep import cache

_VERSION, _SCENES, _SIZE, _OVERSAMPLING = 1, 240, np.array([256, 192]), 3
Faces = list[np.ndarray]


def sample_folder(cache_dir: str | None) -> Path:
    def build(folder: Path, _: cache.Watch) -> None:
        write_scenes(folder / "scenes", _SCENES, seed=0)

    return cache.cached(cache_dir, "scenes", {"version": _VERSION}, build) / "scenes"


def write_scenes(folder: Path, count: int, seed: int) -> None:
    (folder / "images").mkdir(parents=True)
    records = []
    for index in range(count):
        image, lines = _draw_scene(np.random.default_rng([seed, index]))
        image.save(folder / f"images/{index:05d}.jpg", quality=92)
        records.append({"filename": f"{index:05d}.jpg", "width": image.width, "height": image.height, "lines": lines})
    (folder / "scenes.json").write_text(json.dumps(records))


def _plate(chance: np.random.Generator) -> Faces:
    corners = chance.integers(3, 7)
    angles = (np.arange(corners) + chance.uniform(-0.2, 0.2, corners)) * 2 * np.pi / corners
    return [np.stack([np.cos(angles), np.sin(angles)], axis=1)]


def _box(chance: np.random.Generator) -> Faces:
    angles = (np.arange(3) + chance.uniform(-0.12, 0.12, 3)) * 2 * np.pi / 3
    edges = np.stack([np.cos(angles), np.sin(angles)], axis=1) * chance.uniform(0.6, 1, (3, 1))
    return [np.array([0 * a, a, a + b, b]) for a, b in itertools.combinations(edges, 2)]


def _window(chance: np.random.Generator) -> Faces:
    pane, shear = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), np.array([[1, chance.uniform(-0.3, 0.3)], [0, 1]])
    return [(pane - corner) @ shear for corner in pane]


def _wires(chance: np.random.Generator) -> Faces:
    return [np.array([[0, 0], end * chance.uniform(0.6, 1)]) for end in _plate(chance)[0][: chance.integers(2, 5)]]


def _draw_scene(chance: np.random.Generator) -> tuple[Image.Image, list[list[float]]]:
    """Shapes keep apart, so that all their edges show. Discs and blotches are there to be ignored."""
    ground = chance.uniform(30, 225)
    blotches = (ground + chance.normal(0, 12, (5, 6, 3))).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(blotches).resize((_SIZE * _OVERSAMPLING).tolist(), Image.Resampling.BICUBIC)
    pen, lines, taken = ImageDraw.Draw(image), set(), np.empty((0, 3))
    for _ in range(40):
        radius = chance.uniform(20, 60)
        centre = chance.uniform(radius + 2, _SIZE - radius - 2)
        if (np.linalg.norm(taken[:, :2] - centre, axis=1) < taken[:, 2] + radius + 4).any():
            continue
        taken = np.vstack([taken, [*centre, radius]])
        shades = chance.permutation([shade for shade in range(15, 256, 38) if abs(shade - ground) > 40])
        colours = [tuple((shade + chance.uniform(-15, 15, 3)).clip(0, 255).astype(int).tolist()) for shade in shades]
        if chance.random() < 0.15:
            pen.ellipse(
                (np.concatenate([centre - radius / 2, centre + radius / 2]) * _OVERSAMPLING).tolist(), colours[0]
            )
            continue
        faces, turn = (_plate, _box, _window, _wires)[chance.integers(4)](chance), chance.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        scale = radius / np.linalg.norm(np.concatenate(faces), axis=1).max()
        for face, colour in zip(faces, colours, strict=False):
            corners = (centre + scale * face @ rotation).round(2)
            if len(corners) == 2:
                pen.line((corners * _OVERSAMPLING).flatten().tolist(), colours[0], 2 * _OVERSAMPLING)
            else:
                pen.polygon((corners * _OVERSAMPLING).flatten().tolist(), colour)
            lines |= {(*min(a, b), *max(a, b)) for a, b in itertools.pairwise([*corners.tolist(), corners[0].tolist()])}
    pixels = np.asarray(image.reduce(_OVERSAMPLING).filter(ImageFilter.GaussianBlur(chance.uniform(0, 0.8))))
    noisy = (pixels + chance.normal(0, chance.uniform(1, 6), pixels.shape)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(noisy), [list(line) for line in sorted(lines)]
