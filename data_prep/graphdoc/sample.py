"""The built-in sample: railway forms that are drawn on first use, in class folders, with labels and links."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from data_prep import cache

_VERSION, _FORMS_PER_CLASS, _SIZE = 2, 30, (480, 640)
_STATIONS = ("North Quay", "Old Mill", "Harbour", "East Yard", "Summit", "Riverside")
_ANSWERS: dict[str, Callable[[random.Random], str]] = {
    "Date": lambda chance: f"{chance.randint(1, 28)}/{chance.randint(1, 12)}/{chance.randint(1980, 2020)}",
    "From": lambda chance: chance.choice(_STATIONS),
    "To": lambda chance: chance.choice(_STATIONS),
    "Train": lambda chance: f"{chance.choice('RBGN')}{chance.randint(10, 999)}",
    "Weight": lambda chance: f"{chance.randint(2, 900)} kg",
    "Goods": lambda chance: chance.choice(("Timber", "Grain", "Steel rails", "Coal")),
    "Fare": lambda chance: f"{chance.randint(2, 90)}.{chance.randint(0, 9)}0",
    "Seat": lambda chance: f"{chance.randint(1, 60)}{chance.choice('ABCD')}",
    "Fault": lambda chance: chance.choice(("Worn brake", "Loose door", "Broken lamp")),
    "Hours": lambda chance: str(chance.randint(1, 40)),
}
_FORMS = {
    "waybill": ("Date", "From", "To", "Train", "Weight", "Goods"),
    "ticket": ("Date", "From", "To", "Train", "Fare", "Seat"),
    "repair order": ("Date", "Train", "Fault", "Hours", "From"),
}
_SMALL_PRINT = ("Keep this copy", "Page 1 of 1", "Valid without a stamp", "Printed at the depot")


def sample_folder(cache_dir: str | None) -> Path:
    def build(folder: Path, _: cache.Watch) -> None:
        write_forms(folder / "forms", _FORMS_PER_CLASS)

    return cache.cached(cache_dir, "forms", {"version": _VERSION}, build) / "forms"


def write_forms(folder: Path, per_class: int) -> None:
    for kind in _FORMS:
        (folder / kind).mkdir(parents=True)
        for index in range(per_class):
            image, regions = _draw_form(kind, random.Random(f"{kind} {index}"))
            image.save(folder / kind / f"{index:03d}.png")
            (folder / kind / f"{index:03d}.json").write_text(json.dumps({"form": regions}))


def _draw_form(kind: str, chance: random.Random) -> tuple[Image.Image, list[dict[str, Any]]]:
    image = Image.new("L", _SIZE, chance.randint(235, 255))
    regions: list[dict[str, Any]] = []
    pen = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, size: int, label: str) -> float:
        font, words = ImageFont.load_default(size), []
        for word in text.split():
            pen.text((x, y), word, fill=20, font=font)
            words.append({"text": word, "box": [round(edge) for edge in pen.textbbox((x, y), word, font=font)]})
            x += pen.textlength(f"{word} ", font=font)
        box = [words[0]["box"][0], round(y), words[-1]["box"][2], round(y) + size + 2]
        regions.append({"id": len(regions), "text": text, "box": box, "label": label, "words": words})
        return x

    write(chance.randint(40, 220), chance.randint(20, 50), chance.choice((kind.upper(), kind.title())), 26, "header")
    questions, columns = chance.sample(_FORMS[kind], chance.randint(4, len(_FORMS[kind]))), chance.choice((1, 2))
    left, top, spacing, mark = (
        chance.randint(20, 50),
        chance.randint(110, 160),
        chance.randint(45, 70),
        chance.choice((":", "")),
    )
    for index, question in enumerate(questions):
        x, y = left + index % columns * 220, top + index // columns * spacing
        blank = write(x, y, question + mark, 16, "question") + chance.randint(22, 34)
        pen.line((blank - 4, y + 22, blank + 100, y + 22), fill=120)
        write(blank, y, _ANSWERS[question](chance), 16, "answer")
        regions[-2]["linking"] = regions[-1]["linking"] = [[len(regions) - 2, len(regions) - 1]]
    write(chance.randint(20, 280), chance.randint(570, 610), chance.choice(_SMALL_PRINT), 13, "other")
    return image, regions
