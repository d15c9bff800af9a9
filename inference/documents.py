"""Labels the regions of a page and pairs its keys with values, or classifies the page."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_prep.cache import ignore
from data_prep.graphdoc import tesseract
from data_prep.graphdoc.drawing import draw_links, draw_regions
from data_prep.graphdoc.json_formats import from_json
from data_prep.graphdoc.pages import Page, read_page
from data_prep.graphdoc.pairing import find_pages
from data_prep.graphdoc.regions import check_region_count, mended_boxes, word_tags
from data_prep.pictures import images
from data_prep.rows import LeftOut
from exporting.on_demand import as_model
from inference.inputs import as_image
from inference.threads import Calls
from modeling.devices import best_device, on_device
from modeling.graphdoc.folder import GraphDocFolder
from modeling.graphdoc.graph import PageInputs, link_candidates, pack
from modeling.graphdoc.links import CANDIDATES, found_links
from modeling.graphdoc.sentences import SentenceEncoder
from trainyard import api
from trainyard.errors import UserError


class Labeller(api.DocumentLabeller):
    def __init__(self, source: GraphDocFolder) -> None:
        self.classes = source.config.classes
        self._config = source.config
        self._device = best_device()
        self._encoder = SentenceEncoder(source.config.sentence_encoders)
        self._model = source.build_model().to(self._device).eval()
        self._calls = Calls()

    @classmethod
    def open(cls, name: str) -> "Labeller":
        return cls(open_fine_tuned(name))

    def __call__(
        self, image: api.ImageInput, regions: Sequence[Mapping[str, Any]] | None = None, *, ocr_language: str = "eng"
    ) -> api.Document:
        with self._calls.turn():
            return self.describe(_page_of(image, regions, ocr_language))

    def sentence_vectors(self, texts: Sequence[str]) -> np.ndarray:
        with self._calls.turn():
            return self._encoder(texts).float().numpy()

    @torch.no_grad()
    def describe(self, page: Page) -> api.Document:
        """Gives the page's part of the result file."""
        batch = self._batch_of(page)
        regions: list[api.Region] = []
        for region, box in zip(page.regions, page.boxes, strict=True):
            regions.append({"text": region.text, "box": box.round(1).tolist()})
        if self._config.task == "classify":
            (probabilities,) = self._model(batch).softmax(1)
            scores = dict(zip(self.classes, probabilities.tolist(), strict=True))
            label = max(scores, key=scores.__getitem__)
            return {"label": label, "score": scores[label], "scores": scores, "regions": regions}
        if self._config.task == "label":
            self._add_labels(regions, page, self._model(batch))
            return {"regions": regions}
        class_logits, link_logits = self._model.classes_and_links(batch)
        self._add_labels(regions, page, class_logits)
        return {"regions": regions, "pairs": _add_links(regions, found_links(link_logits, batch["link_candidates"]))}

    def _batch_of(self, page: Page) -> dict[str, Any]:
        config = self._config
        pixels = None
        if config.backbone:
            pixels = torch.from_numpy(np.array(images.resized(page.image, config.image_size, config.image_size)))
        sentences = self._encoder([region.text for region in page.regions]).float()
        pages = [PageInputs(page.frame_boxes, sentences, pixels)]
        batch = pack(pages, config.neighbours)
        if config.task == "link":
            batch["link_candidates"] = link_candidates(pages, CANDIDATES)
        return on_device(batch, self._device)

    def _add_labels(self, entries: list[api.Region], page: Page, logits: torch.Tensor) -> None:
        """The first row of `logits` [nodes, classes] is that of the global node."""
        scores, choices = logits[1:].softmax(1).max(1)
        for entry, region, score, choice in zip(entries, page.regions, scores.tolist(), choices.tolist(), strict=True):
            entry["label"] = self.classes[choice]
            entry["score"] = score
            words = [word for word in region.words if word.text]
            for word, tag in zip(words, word_tags(entry["label"], len(words)), strict=True):
                word_box = (page.scale * word.box).round(1).tolist()
                entry.setdefault("words", []).append({"text": word.text, "box": word_box, "tag": tag})


def open_fine_tuned(name: str) -> GraphDocFolder:
    source = GraphDocFolder.open(as_model(name))
    if source.config.task == "pretrain":
        raise UserError("--model is only pre-trained. Fine-tune it with --task label, link or classify first")
    return source


def _page_of(image: api.ImageInput, regions: Sequence[Mapping[str, Any]] | None, ocr_language: str) -> Page:
    if regions is None:
        tesseract.check_language(ocr_language)
    if regions is None and isinstance(image, str | PathLike):
        return _only_page(Path(image).expanduser(), ocr_language)
    picture = as_image(image)
    if regions is None:
        ocr = tesseract.recognise(picture, ocr_language, Path("the image"))
    else:
        ocr = from_json([dict(region) for region in regions])
    check_region_count(len(ocr.regions))
    boxes, mended = mended_boxes(ocr.regions, picture.size)
    return Page(picture, ocr.regions, boxes, np.ones(4), mended, [])


def _only_page(path: Path, ocr_language: str) -> Page:
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    first, *others = find_pages(path, ignore)
    if isinstance(first, LeftOut):
        raise UserError(f"{first.place}: {first.reason}")
    if others:
        raise UserError(f"{path} has several pages. Give each as an image, or use label_documents.py")
    return read_page(first, ocr_language)


def _add_links(regions: list[api.Region], links: Mapping[tuple[int, int], float]) -> list[api.Pair]:
    """The regions get FUNSD's `id` and `linking`, so that a corrected result can be trained on."""
    for position, region in enumerate(regions):
        region["id"] = position
        region["linking"] = []
    pairs: list[api.Pair] = []
    for (key, value), score in links.items():
        for end in (key, value):
            regions[end]["linking"].append([key, value])
        texts = regions[key]["text"], regions[value]["text"]
        pairs.append({"key": texts[0], "value": texts[1], "key_id": key, "value_id": value, "score": score})
    return pairs


def draw(page: Page, result: Mapping[str, Any], classes: list[str]) -> Image.Image:
    """The regions of a classified page all have the page's colour."""
    boxes = [region["box"] for region in result["regions"]]
    labels = [region.get("label", result.get("label")) for region in result["regions"]]
    picture = draw_regions(page.image, boxes, labels, classes)
    draw_links(picture, [(boxes[pair["key_id"]], boxes[pair["value_id"]]) for pair in result.get("pairs", [])])
    return picture
