"""Opens users' pictures as RGB, upright, and stores them for training."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from data_prep.cache import ignore
from data_prep.folders import files_below
from data_prep.rows import BadRow
from trainyard.errors import UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
MAX_PIXELS = 150_000_000
_ORIENTATION = 0x0112
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def images_at(path: Path) -> Iterator[Path]:
    """For a script's `--input`: the file, or the pictures below the folder."""
    if not path.exists():
        raise UserError(f"--input: {path} does not exist")
    return filter(is_image, files_below(path, ignore)) if path.is_dir() else iter([path])


def open_image(
    path: Path, labelled_size: tuple[float, float] | None = None, content: bytes | None = None
) -> Image.Image:
    """Turned as its EXIF tag says, unless the labels' width and height show that they were made without that."""
    try:
        with Image.open(io.BytesIO(content) if content else path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            pages, is_sideways = getattr(stored, "n_frames", 1), stored.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
            as_stored = is_sideways and labelled_size == stored.size and stored.width != stored.height
            image = _as_rgb(stored if as_stored else ImageOps.exif_transpose(stored))
    except Image.DecompressionBombError:
        raise BadRow(f"{path} has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"{path} is not a picture that can be read") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRow(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    image.info = {"pages": pages}
    if labelled_size and abs(labelled_size[0] * image.height / (labelled_size[1] * image.width) - 1) > 0.02:
        sizes = f"{labelled_size[0]:g}x{labelled_size[1]:g}, but {path.name} is {image.width}x{image.height}"
        raise BadRow(f"the labels are for a picture of {sizes}")
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        top = next((top for top in (1, 255, 4095, 65535) if values.max() <= top), values.max())
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resized(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BILINEAR)


def encode(image: Image.Image) -> bytes:
    """Without loss."""
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def decode(stored: bytes) -> Image.Image:
    return Image.open(io.BytesIO(stored))
