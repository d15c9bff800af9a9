"""Labels the regions of pages, or classifies the pages: JSON, and each page drawn with coloured boxes.

python scripts/label_documents.py --model outputs/train_graphdoc/final --input scans --output labelled
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from data_prep import images
from data_prep.cache import ignore
from data_prep.graphdoc import tesseract
from data_prep.graphdoc.pages import Page, PageFiles, find_pages, read_page
from data_prep.picture_results import result_files, write_results
from data_prep.rows import LeftOut
from modeling.devices import best_device, on_device
from modeling.graphdoc.config import OTHER
from modeling.graphdoc.folder import ModelFolder
from modeling.graphdoc.graph import PageInputs, pack
from modeling.graphdoc.sentences import SentenceEncoder
from training.command_line import option, run_command
from trainyard.errors import UserError


@dataclass
class Options:
    model: str = option("", "The final/ of a run with --task label or classify, or a hub id", is_path=True)
    input: str = option("", "A page image or a folder, with OCR files of the same names or without", is_path=True)
    ocr: str | None = option(None, "The OCR file of one image, if it has another name", is_path=True)
    ocr_language: str = option("eng", "Tesseract's, for pages without OCR")
    output: str = option("labelled", "A folder, or for one page a .json file")
    overwrite: bool = option(False, "Replace outputs that exist")

    def __post_init__(self) -> None:
        if not self.model or not Path(self.input).exists() or not self.input:
            raise UserError("--model and an --input that exists are needed")
        if self.ocr and Path(self.input).is_dir():
            raise UserError("--ocr goes with one image. In a folder, name each OCR file like its image")


class Labeller:
    def __init__(self, source: ModelFolder) -> None:
        self._config, self._device = source.config, best_device()
        self._encoder = SentenceEncoder(source.config.sentence_encoders)
        self._model = source.build_model().to(self._device).eval()

    @torch.no_grad()
    def _probabilities(self, page: Page) -> torch.Tensor:
        size = self._config.image_size
        image = torch.from_numpy(np.array(images.resized(page.image, size, size))) if self._config.backbone else None
        sentences = self._encoder([region.text for region in page.regions]).float()
        batch = pack([PageInputs(page.frame_boxes, sentences, image)], self._config.neighbours)
        return self._model(on_device(batch, self._device)).softmax(1).cpu()

    def describe(self, page: Page) -> dict[str, Any]:
        classes, probabilities = self._config.classes, self._probabilities(page)
        choices = [{"label": classes[row.argmax()], "score": row.max().item()} for row in probabilities]
        regions: list[dict[str, Any]] = [
            {"text": region.text, "box": box.round(1).tolist()}
            for region, box in zip(page.regions, page.boxes, strict=True)
        ]
        if self._config.task == "classify":
            return {
                **choices[0],
                "scores": dict(zip(classes, probabilities[0].tolist(), strict=True)),
                "regions": regions,
            }
        for entry, region, choice in zip(regions, page.regions, choices[1:], strict=True):
            entry.update(choice)
            for index, word in enumerate(word for word in region.words if word.text):
                tag = "O" if choice["label"] == OTHER else f"{'I' if index else 'B'}-{str(choice['label']).upper()}"
                box = (page.scale * word.box).round(1).tolist()
                entry.setdefault("words", []).append({"text": word.text, "box": box, "tag": tag})
        return {"regions": regions}


def draw(page: Page, result: dict[str, Any], classes: list[str]) -> Image.Image:
    picture, size = page.image.copy(), max(10, page.image.width // 90)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    colours = {
        name: f"hsl({round(index * 137.5) % 360}, 90%, 38%)" for index, name in enumerate(classes) if name != OTHER
    }
    for region in result["regions"]:
        colour = colours.get(region.get("label", result.get("label")), "grey")
        pen.rectangle(region["box"], outline=colour, width=max(2, size // 6))
    shown = {result.get("label"), *(region.get("label") for region in result["regions"])}
    for row, name in enumerate(name for name in classes if name in shown):
        pen.text(
            (size, size * (1 + 1.3 * row)), name, colours.get(name, "grey"), font, stroke_width=2, stroke_fill="white"
        )
    return picture


def main(options: Options) -> None:
    source, pages = ModelFolder.open(options.model), {}
    if source.config.task == "pretrain":
        raise UserError("--model is only pre-trained. Fine-tune it with --task label or classify first")
    for found in find_pages(Path(options.input), ignore):
        if isinstance(found, LeftOut):
            print(f"warning: {found.place}: {found.reason}", file=sys.stderr)
        else:
            pages[found.image] = PageFiles(found.image, found.id, ocr=[Path(options.ocr)]) if options.ocr else found
    files = result_files([*pages], Path(options.input), options.output, options.overwrite)
    if inputs := {file.resolve() for file in files.values()} & {
        file.resolve() for page in pages.values() for file in page.ocr
    }:
        raise UserError(f"{min(inputs)} is read as OCR, and would be overwritten. Choose an --output elsewhere")
    tesseract.check_language(options.ocr_language)
    labeller = Labeller(source)

    def process(picture: Path) -> tuple[dict[str, Any], Image.Image]:
        page = read_page(pages[picture], options.ocr_language)
        result = {**labeller.describe(page), "notes": page.notes}
        return result, draw(page, result, source.config.classes)

    write_results(files, process)


if __name__ == "__main__":
    run_command(Options, main, __doc__)
