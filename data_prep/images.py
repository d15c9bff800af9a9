"""Opens users' pictures as RGB, upright, and stores them for training."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from data_prep.cache import ignore
from data_prep.folders import files_below, warn_of_unused_files
from data_prep.rows import BadRow
from trainyard.errors import UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
MAX_PIXELS = 150_000_000
MAX_TIFF_PAGES = 2000
ONLY_FIRST_PAGE = "only the first of the image's pages is read"
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
_SUBFILE_TYPE = 0x00FE
_THUMBNAIL_OR_MASK = 0b101
_MOST_STRETCH = 0.02
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def images_at(path: Path) -> Iterator[Path]:
    """Gives the pictures of a script's `--input`: the file itself, or those below the folder."""
    if not path.exists():
        raise UserError(f"--input: {path} does not exist")
    if not path.is_dir():
        return iter([path])
    files = list(files_below(path, ignore))
    pictures = [file for file in files if is_image(file)]
    warn_of_unused_files(files, pictures, "it is not a picture of a known type")
    return iter(pictures)


def open_image(
    path: Path, labelled_size: tuple[float, float] | None = None, content: bytes | None = None, frame: int = 0
) -> Image.Image:
    """Turns it as its EXIF tag says, unless the labels' width and height show that they were made without that.

    `content` stands in for the file. `frame` is one of `tiff_pages`.
    """
    with _opened(path, content) as stored:
        # Counting a long TIFF's frames again for each of them would take quadratic time.
        frames = getattr(stored, "n_frames", 1) if frame == 0 else frame + 1
        stored.seek(frame)
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_sideways = stored.getexif().get(_ORIENTATION, 1) in _SIDEWAYS
        is_labelled_as_stored = is_sideways and labelled_size == stored.size and stored.width != stored.height
        image = _as_rgb(stored if is_labelled_as_stored else ImageOps.exif_transpose(stored))
    image.info = {"pages": frames}
    check_shape(image, labelled_size, path)
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """Does to a picture in memory what `open_image` does to a file."""
    converted = _as_rgb(ImageOps.exif_transpose(image))
    converted.info = {"pages": 1}
    return converted


def check_shape(image: Image.Image, labelled_size: tuple[float, float] | None, path: Path) -> None:
    """Labels may have been drawn on a larger or smaller copy of the picture, but not on one of another shape."""
    if labelled_size is None:
        return
    width, height = labelled_size
    stretch = (width / height) / (image.width / image.height)
    if abs(stretch - 1) > _MOST_STRETCH:
        raise BadRow(
            f"the labels are for a picture of {width:g}x{height:g}, but {path.name} is {image.width}x{image.height}"
        )


def tiff_pages(path: Path) -> list[int]:
    """Gives the frames of a TIFF that are pages. Scanners also store thumbnails as frames."""
    pages = []
    with _opened(path) as stored:
        if not isinstance(stored, TiffImagePlugin.TiffImageFile):
            return [0]
        for frame, picture in enumerate(ImageSequence.Iterator(stored)):
            if frame == 0 or not picture.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                pages.append(frame)
            if frame >= MAX_TIFF_PAGES:
                raise BadRow(f"{path} has more than {MAX_TIFF_PAGES:,} pages. Split it")
    return pages


@contextmanager
def _opened(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content) if content else path) as stored:
            yield stored
    except Image.DecompressionBombError:
        raise BadRow(f"{path} has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"{path} is not a picture that can be read") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:  # Pillow raises all these for damage
        raise BadRow(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        brightest = values.max()
        white = next((white for white in (1, 255, 4095, 65535) if brightest <= white), brightest)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BILINEAR)


def encode(image: Image.Image) -> bytes:
    """Encodes it without loss."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode(stored: bytes) -> Image.Image:
    return Image.open(io.BytesIO(stored))
