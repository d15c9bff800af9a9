"""Pictures are shrunk without being copied at full size, and otherwise keep their pixels."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from data_prep.llm.row_images import read_image
from data_prep.pictures import images
from data_prep.rows import BadRow
from trainyard import data_rules

SIZE = (403, 301)
LIMIT = 5000


def picture(path, mode="RGB", orientation=1):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(coarse).resize(SIZE).convert(mode).save(path, exif=exif)
    return path


def plainly(path):
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")])
def test_pixels_are_those_of_the_plain_way(name, mode, orientation, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 20_000)
    path = picture(tmp_path / name, mode, orientation)
    whole = plainly(path)
    assert images.open_image(path).tobytes() == images.upright_rgb(Image.open(path)).tobytes() == whole.tobytes()
    assert images.open_shrunk(path, 10**6).tobytes() == whole.tobytes()
    expected = whole.resize((81, 61) if orientation == 1 else (61, 81), Image.Resampling.BICUBIC)
    shrunk = images.open_shrunk(path, LIMIT)
    assert shrunk.size == expected.size and np.abs(np.asarray(shrunk, int) - np.asarray(expected)).mean() < 1
    monkeypatch.setattr(data_rules, "_version", data_rules.EARLIER)
    assert images.open_shrunk(path, LIMIT).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("name", "mode", "at_full_size"), [("a.jpg", "RGB", 0), ("a.png", "RGBA", 1)])
def test_no_copy_has_the_full_size(name, mode, at_full_size, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 20_000)
    path = picture(tmp_path / name, mode, orientation=6)
    large = {}
    load = Image.Image.load

    def noting(image):
        if image.width * image.height > SIZE[0] * SIZE[1] / 2:
            large[id(image)] = image
        return load(image)

    monkeypatch.setattr(Image.Image, "load", noting)
    images.open_shrunk(path, LIMIT)
    assert len(large) == at_full_size
    large.clear()
    images.check_opens(path)
    assert len(large) == at_full_size
    with pytest.raises(BadRow):
        images.check_opens(Path("cut"), path.read_bytes()[:-500])


def test_a_tiff_of_several_pages_is_refused_but_in_an_earlier_run(tmp_path, monkeypatch):
    page = Image.new("RGB", (40, 30), "white")
    page.save(tmp_path / "one.tif")
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    assert read_image("one.tif", [tmp_path])
    for reference in ("two.tif", (tmp_path / "two.tif").read_bytes()):
        with pytest.raises(BadRow, match="has several pages"):
            read_image(reference, [tmp_path])
    monkeypatch.setattr(data_rules, "_version", data_rules.EARLIER)
    assert read_image("two.tif", [tmp_path])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_workers_take_turns_at_a_huge_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_HUGE_PIXELS", LIMIT)
    path = picture(tmp_path / "a.png")
    thread = threading.Thread(target=images.check_opens, args=(path,))
    with images.decoding_turn():
        child = os.fork()
        if not child:
            try:
                images.open_shrunk(path, LIMIT)
                os._exit(0)
            finally:
                os._exit(1)
        thread.start()
        thread.join(0.3)
        assert thread.is_alive() and os.waitpid(child, os.WNOHANG) == (0, 0)
    thread.join()
    assert os.waitpid(child, 0) == (child, 0)
