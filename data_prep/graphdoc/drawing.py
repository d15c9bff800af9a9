"""Draws a page's regions, with a colour for each class, and their links."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from modeling.graphdoc.config import OTHER

_GOLDEN_ANGLE = 137.5  # hues this far apart stay distinct, however many there are


def draw_links(picture: Image.Image, links: Sequence[tuple[Sequence[float], Sequence[float]]]) -> None:
    """Each link is the box of a key and that of its value. A line joins them, and a dot marks the value's end."""
    pen = ImageDraw.Draw(picture)
    width = max(2, picture.width // 500)
    for key, value in links:
        start = _nearest_point(key, _centre(value))
        end = _nearest_point(value, start)
        pen.line([start, end], fill="magenta", width=width)
        pen.ellipse([end[0] - 2 * width, end[1] - 2 * width, end[0] + 2 * width, end[1] + 2 * width], fill="magenta")


def _centre(box: Sequence[float]) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _nearest_point(box: Sequence[float], point: tuple[float, float]) -> tuple[float, float]:
    return min(max(point[0], box[0]), box[2]), min(max(point[1], box[1]), box[3])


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
