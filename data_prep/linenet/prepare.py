"""Users' images and labels in; images of a bounded size and their segments out."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_prep import images
from data_prep.cache import Watch
from data_prep.examples import Example, write_splits
from data_prep.linenet.collator import with_room_to_zoom
from data_prep.linenet.sources import Labelled, find_labelled, own_splits
from data_prep.linenet.targets import parts_inside
from data_prep.parallel import Workers
from data_prep.preparing import Report, Sources, prepare_once
from data_prep.rows import BadRow, LeftOut

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
MAX_SEGMENTS = 5000
_SCHEMA = pa.schema({"id": pa.string(), "image": pa.large_binary(), "segments": pa.binary()})


@dataclass(kw_only=True)
class DataSettings(Sources):
    image_size: tuple[int, int]


def prepare(settings: DataSettings, cache_dir: str | None, workers: int | None) -> Path:
    train_data, eval_data = own_splits(settings)
    settings = replace(settings, train_data=train_data, eval_data=eval_data)
    if train_data and eval_data:
        logger.info("Training on %s, and evaluating on %s", ", ".join(train_data), ", ".join(eval_data))

    def write(folder: Path, watch: Watch, pool: Workers) -> Report:
        def read(source: Path) -> Iterator[Example | LeftOut]:
            return pool.map(partial(_example, settings.image_size), find_labelled(source, watch))

        return write_splits(folder, _SCHEMA, settings, read)

    return prepare_once("linenet", {"format": FORMAT_VERSION, **asdict(settings)}, write, cache_dir, workers)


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
