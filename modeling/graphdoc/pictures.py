"""Draws a page's regions, with a colour for each class."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from modeling.graphdoc.config import OTHER

_GOLDEN_ANGLE = 137.5  # hues this far apart stay distinct, however many there are


def draw_regions(
    image: Image.Image, boxes: Sequence[Sequence[float]], labels: Sequence[str | None], classes: Sequence[str]
) -> Image.Image:
    """`boxes` are in pixels, and each has a label or None. A legend names the classes that occur."""
    colours = {}
    for index, name in enumerate(classes):
        hue = round(index * _GOLDEN_ANGLE) % 360
        colours[name] = "grey" if name == OTHER else f"hsl({hue}, 90%, 38%)"

    picture = image.copy()
    pen = ImageDraw.Draw(picture)
    font_size = max(10, image.width // 90)
    for box, label in zip(boxes, labels, strict=True):
        colour = colours.get(label, "grey") if label else "blue"
        pen.rectangle(list(box), outline=colour, width=max(2, font_size // 6))

    font = ImageFont.load_default(font_size)
    shown_classes = [name for name in classes if name in labels]
    for row, name in enumerate(shown_classes):
        position = (font_size, font_size * (1 + 1.3 * row))
        pen.text(position, name, colours[name], font, stroke_width=2, stroke_fill="white")
    return picture
