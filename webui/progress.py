"""Follows a run's `metrics.jsonl` and TensorBoard files as they grow. Each byte is read once."""

import json
import math
import struct
import threading
from array import array
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from trainyard import run_folder

_MOST_POINTS, _MOST_METRICS, _BYTES_PER_LOOK = 300, 100, 2**24
_LARGEST_SCALAR_BYTES, _LARGEST_MEDIA_BYTES = 120, 2**25


class Progress:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._series: dict[str, array[float]] = {}
        self._metrics_file, self._metrics_read = (0, b""), 0
        self._events_read: dict[Path, int] = defaultdict(int)
        self._media_step = -1
        self._media: dict[str, tuple[str, bytes]] = {}

    def curves(self) -> dict[str, np.ndarray]:
        """[points, 2] of steps and values for each metric. A long series is averaged in equal parts."""
        with self._lock:
            with suppress(OSError):
                self._read_metrics(self._folder / run_folder.METRICS)
            series = {name: np.array(pairs).reshape(-1, 2) for name, pairs in self._series.items()}
        for name, points in series.items():
            if len(points) > _MOST_POINTS:
                parts = np.array_split(points[:-1], _MOST_POINTS - 1)
                series[name] = np.array([*(part.mean(0) for part in parts), points[-1]])
        return series

    def _read_metrics(self, path: Path) -> None:
        with path.open("rb") as file:
            inode, last_line = self._metrics_file
            file.seek(self._metrics_read - len(last_line))
            if inode != path.stat().st_ino or file.read(len(last_line)) != last_line:  # a resume rewrites the file
                self._series, self._metrics_read, last_line = {}, file.seek(0), b""
            for line in file.readlines(_BYTES_PER_LOOK):
                if line.endswith(b"\n"):
                    self._metrics_read, last_line = self._metrics_read + len(line), line
                    with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError):
                        self._add(json.loads(line))
            self._metrics_file = path.stat().st_ino, last_line

    def _add(self, record: dict[str, float]) -> None:
        step = float(record.pop("step"))
        for name, value in record.items():
            if (
                isinstance(value, int | float)
                and math.isfinite(value)
                and (name in self._series or len(self._series) < _MOST_METRICS)
            ):
                self._series.setdefault(name, array("d")).extend((step, value))

    def media(self) -> tuple[int, dict[str, tuple[str, bytes]]]:
        """The step of the latest pictures and audio, and each one's media type and content."""
        with self._lock:
            for path in sorted(self._folder.glob(f"{run_folder.TENSORBOARD}/*tfevents*")):
                with suppress(OSError, DecodeError):
                    self._read_events(path)
            return self._media_step, dict(self._media)

    def _read_events(self, path: Path) -> None:
        """TensorBoard's own reader checks every byte in Python, which takes minutes for a long run."""
        size, large = path.stat().st_size, []
        with path.open("rb") as file:
            while file.seek(start := self._events_read[path]) + 12 <= size:
                (length,) = struct.unpack("<Q", file.read(8))
                if start + length + 16 > size:
                    break
                self._events_read[path] = start + length + 16  # with the length and two checksums
                large += [(start + 12, length)] * (_LARGEST_SCALAR_BYTES < length < _LARGEST_MEDIA_BYTES)
            for start, length in large[-16:]:
                file.seek(start)
                event = Event.FromString(file.read(length))
                for value in event.summary.value:
                    if content := value.image.encoded_image_string or value.audio.encoded_audio_string:
                        self._media = self._media if event.step == self._media_step else {}
                        self._media_step = event.step
                        self._media[value.tag] = "image/png" if value.HasField("image") else "audio/wav", content


@lru_cache(maxsize=32)
def progress_of(folder: Path) -> Progress:
    return Progress(folder)
