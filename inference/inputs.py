"""Takes audio and images as a program has them: as paths, arrays or PIL images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from data_prep.pictures import images
from data_prep.rows import BadRow
from trainyard import api
from trainyard.errors import UserError

if TYPE_CHECKING:
    from data_prep.speech.audio import Clip

_MOST_CHANNELS = 8
_SUBTYPES = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Callers of the API have one kind of error to catch."""
    try:
        yield
    except BadRow as error:
        raise UserError(str(error)) from None


def check_range(name: str, value: float, least: float, most: float = float("inf")) -> None:
    if not least <= value <= most:
        raise UserError(f"{name} must be from {least:g} to {most:g}, not {value}")


def as_image(image: api.ImageInput, max_pixels: int | None = None) -> Image.Image:
    """Gives it upright and in RGB, as the same picture would be read from a file."""
    if isinstance(image, str | PathLike):
        path = Path(image).expanduser()
        images.check_one_page(path)
        return images.open_shrunk(path, max_pixels) if max_pixels else images.open_image(path)
    if isinstance(image, Image.Image):
        return images.upright_rgb(image, max_pixels)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))):
        raise UserError(f"an image must be [height, width] or [height, width, channels], not {list(pixels.shape)}")
    if pixels.dtype.kind in "fb" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = (pixels * 255.0).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise UserError(f"an image must be uint8, or floats from 0 to 1. This one is {pixels.dtype}")
    return images.upright_rgb(Image.fromarray(pixels), max_pixels)


def as_clip(audio: api.AudioInput) -> "Clip":
    """An array becomes a WAV file in memory, and so gets the checks and the resampling of any recording."""
    import soundfile

    from data_prep.speech.audio import Clip

    if isinstance(audio, str | PathLike):
        return Clip(Path(audio).expanduser())
    if isinstance(audio, api.Speech):
        audio = (audio.samples, audio.sample_rate)
    if not (isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], int | np.integer) and audio[1] > 0):
        raise UserError("audio must be a path, or a tuple of the samples and their rate")
    samples = np.asarray(audio[0])
    if not (samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= _MOST_CHANNELS)):
        raise UserError(f"samples must be [samples] or [samples, channels], not {list(samples.shape)}")
    if samples.dtype.name not in _SUBTYPES:
        raise UserError(f"samples must be one of {', '.join(_SUBTYPES)}, not {samples.dtype}")
    file = io.BytesIO()
    soundfile.write(file, samples, int(audio[1]), _SUBTYPES[samples.dtype.name], format="WAV")
    return Clip(file.getvalue())
