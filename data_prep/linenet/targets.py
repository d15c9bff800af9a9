"""What the heads and samplers learn from, made from an image's segments alone. Points are (x, y) in cells."""

from dataclasses import dataclass

import numpy as np
from skimage.draw import line_aa

_MOST_RANKED_PAIRS = 16_000
_MOST_NEGATIVES = 4000
_PROBES = 16


@dataclass
class Targets:
    junctions: np.ndarray
    edges: np.ndarray
    """The segments, as indices of junctions."""
    junction_map: np.ndarray
    offsets: np.ndarray
    line_map: np.ndarray


def clipped(segments: np.ndarray) -> np.ndarray:
    """The parts inside the image. Cutting keeps a segment's direction, which moving its end would not."""
    parts, has_length = parts_inside(segments)
    return parts[has_length]


def parts_inside(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the part of each segment that is inside the unit square, and whether that part has any length."""
    starts = segments[:, 0]
    ways = segments[:, 1] - segments[:, 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = np.sort(np.stack([-starts / ways, (1 - starts) / ways]), axis=0)
    enter = np.where(ways == 0, 0, crossings[0]).max(1, initial=0)
    leave = np.where(ways == 0, (starts >= 0) & (starts <= 1), crossings[1]).min(1, initial=1)
    shares = np.stack([enter, leave], axis=1)[..., None]
    # In this form an end that is not cut stays the same number, so segments still share it.
    cut = segments[:, :1] * (1 - shares) + segments[:, 1:] * shares
    return cut.clip(0, 1), (enter < leave) & ways.any(1)


def make_targets(segments: np.ndarray, extent: tuple[float, float], grid: tuple[int, int]) -> Targets:
    """From segments that lie inside the image."""
    ends = np.minimum(segments * extent, np.subtract(extent, 1e-4)).reshape(-1, 2)
    index_of: dict[tuple[float, ...], int] = {}
    edges = np.array([index_of.setdefault(tuple(end), len(index_of)) for end in ends.tolist()], dtype=np.int64)
    junctions = np.array(list(index_of)).reshape(-1, 2)
    junction_map = np.zeros(grid, np.float32)
    line_map = np.zeros(grid, np.float32)
    offsets = np.zeros((2, *grid), np.float32)
    columns, rows = junctions.astype(int).T
    junction_map[rows, columns] = 1
    offsets[:, rows, columns] = (junctions % 1 - 0.5).T  # of two in one cell, the later wins
    for x1, y1, x2, y2 in ends.astype(int).reshape(-1, 4).tolist():
        rows, columns, weights = line_aa(y1, x1, y2, x2)
        inside = (rows >= 0) & (rows < grid[0]) & (columns >= 0) & (columns < grid[1])
        cells = rows[inside], columns[inside]
        line_map[cells] = np.maximum(line_map[cells], weights[inside])
    return Targets(junctions, edges.reshape(-1, 2), junction_map, offsets, line_map)


def hard_negatives(targets: Targets, generator: np.random.Generator) -> np.ndarray:
    """Pairs of junctions that are not joined, the lower index first. Those that run along true lines come first."""
    count = len(targets.junctions)
    if count * (count - 1) // 2 <= _MOST_RANKED_PAIRS:
        pairs = np.stack(np.triu_indices(count, 1), axis=1)
    else:  # ranking all would take quadratic time; each epoch draws anew
        pairs = np.sort(generator.integers(count, size=(_MOST_RANKED_PAIRS, 2)), axis=1)
    # A pair becomes one number, so that pairs can be compared as sets.
    pair_codes = pairs[pairs[:, 0] < pairs[:, 1]] @ [count, 1]
    edge_codes = np.sort(targets.edges, axis=1) @ [count, 1]
    pairs = np.stack(np.divmod(np.setdiff1d(pair_codes, edge_codes), max(count, 1)), axis=1)
    hardest_first = np.argsort(-_hardness(targets, pairs), kind="stable")
    return pairs[hardest_first[:_MOST_NEGATIVES]]


def _hardness(targets: Targets, pairs: np.ndarray) -> np.ndarray:
    """Sums the line map, at half its resolution, over points between each pair's junctions."""
    even_map = np.pad(targets.line_map, [(0, size % 2) for size in targets.line_map.shape])
    halved_map = even_map.reshape(len(even_map) // 2, 2, -1, 2).mean((1, 3))
    starts, ends = (targets.junctions / 2).astype(np.float32)[pairs.T]  # each [pairs, 2]
    shares = np.linspace(0, 1, _PROBES + 2, dtype=np.float32)[1:-1]
    probes = starts.T[:, None] + shares[:, None] * (ends - starts).T[:, None]  # [2, probes, pairs]
    x, y = probes.astype(np.int32)
    return halved_map.take(y * halved_map.shape[1] + x).sum(0)
