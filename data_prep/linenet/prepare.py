"""Users' images and labels in; images of a bounded size and their segments out."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_prep import cache, images
from data_prep.examples import Example, Sources, log_report, write_splits
from data_prep.linenet.collator import with_room_to_zoom
from data_prep.linenet.sources import Labelled, find_labelled, with_own_splits
from data_prep.linenet.targets import parts_inside
from data_prep.parallel import start_workers
from data_prep.prepared import REPORT
from data_prep.rows import BadRow, LeftOut
from trainyard import durable

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MAX_SEGMENTS = 5000
_SCHEMA = pa.schema({"id": pa.string(), "image": pa.large_binary(), "segments": pa.binary()})


def prepare(sources: Sources, input_size: tuple[int, int], cache_dir: str | None, workers: int | None) -> Path:
    """The folder of prepared data, from the cache if nothing has changed."""
    sources = with_own_splits(sources)
    if sources.train_data and sources.eval_data:
        logger.info("Training on %s, and evaluating on %s", ", ".join(sources.train_data), ", ".join(sources.eval_data))

    def build(folder: Path, watch: cache.Watch) -> None:
        logger.info("Preparing the data")
        with start_workers(workers) as pool:

            def read(source: Path) -> Iterator[Example | LeftOut]:
                return pool.map(partial(_example, input_size), find_labelled(source, watch))

            durable.write_json(folder / REPORT, write_splits(folder, _SCHEMA, sources, read))

    identity = {"format": FORMAT_VERSION, "size": input_size, **asdict(sources)}
    folder = cache.cached(cache.cache_root(cache_dir), "linenet", identity, build)
    log_report(folder)
    return folder


def _example(input_size: tuple[int, int], found: Labelled | LeftOut) -> Example | LeftOut:
    if isinstance(found, LeftOut):
        return found
    labels, name = found.labels, found.image.stem
    try:
        if len(labels.segments) > MAX_SEGMENTS:
            raise BadRow(f"{len(labels.segments):,} segments is over the limit of {MAX_SEGMENTS:,}")
        image = images.open_image(found.image, labels.size, labels.embedded_image)
        if not labels.is_scaled and labels.segments.size and 0 < np.abs(labels.segments).max() <= 1.01:
            raise BadRow("all its segments lie within one pixel. They must be in pixels, not shares of the image")
        segments, notes = _usable(labels.segments / (1 if labels.is_scaled else labels.size or image.size))
    except BadRow as error:
        return LeftOut(found.place, str(error), id=name)
    image = with_room_to_zoom(image, input_size)
    row = {"id": name, "image": images.encode(image), "segments": segments.astype("<f8").tobytes()}
    return Example(found.place, row, 1, segments.tobytes() + image.tobytes(), [*labels.notes, *notes])


def _usable(segments: np.ndarray) -> tuple[np.ndarray, list[str]]:
    _, usable = parts_inside(segments)
    dropped, cut = int((~usable).sum()), int((np.abs(segments[usable] - 0.5) > 0.5).any((1, 2)).sum())
    if len(segments) >= 4 and dropped > len(segments) / 2:
        raise BadRow("most of its segments are off the image. Were they drawn on one of another size?")
    notes = {
        f"{dropped} segment(s) have no length on the image, and are dropped": dropped,
        f"{cut} segment(s) end off the image": cut,
    }
    return segments[usable], [note for note, count in notes.items() if count]
