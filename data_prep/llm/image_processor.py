"""Turns images into tokens and pixels, with the model's own processor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_prep.llm.chat.template import IMAGE_MARK, ChatTemplate, UnfitConversation
from data_prep.pictures import images
from modeling.llm.source import ModelSource
from trainyard.errors import UserError
from trainyard.text_files import read_text

DEFAULT_MAX_PIXELS = 1024 * 1024
MAX_PIXELS_KEY = "trainyard_max_pixels"
"""An export keeps --max_pixels under this name, among the settings of its image processor."""
_SPARE_IMAGE_SIZE = (64, 64)
_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


@dataclass
class ImageProcessor:
    """The processor is opened when it is first needed, so a run on text alone can do without its files."""

    folder: Path
    template: ChatTemplate
    settings: dict[str, Any] = field(default_factory=dict)
    """These replace the image processor's own."""
    trust_remote_code: bool = False
    token_ids: Sequence[int] = ()
    """The tokens in whose place the model puts an image's features."""

    @classmethod
    def of(
        cls, source: ModelSource, template: ChatTemplate, settings: dict[str, Any] | None = None
    ) -> "ImageProcessor | None":
        if not (source.takes_images and source.processor_folder):
            return None
        token_id = getattr(source.config, "image_token_id", -1)
        token_ids = [token_id] if token_id in source.tokenizer.added_tokens_decoder else []
        return cls(source.processor_folder, template, settings or {}, source.trust_remote_code, token_ids)

    @property
    def identity(self) -> list[Any]:
        """All that decides how many tokens an image gets."""
        files = sorted(self.folder.glob("*processor_config.json"))
        return [self.settings, [read_text(file) for file in files]]

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            own = processor.image_processor.to_dict()
        except Exception as error:  # transformers raises many kinds.
            raise UserError(
                f"--model has no usable processor for images: {' '.join(str(error).split())[:300]}"
            ) from None
        for name in self.settings.keys() - {MAX_PIXELS_KEY}:
            if not hasattr(processor.image_processor, name):
                raise UserError(f"--image_settings: {name} is none of {', '.join(sorted(own))}")
        processor.image_processor = type(processor.image_processor).from_dict({**own, **self.settings})
        return processor

    @cached_property
    def placeholder(self) -> str:
        """The token that the template writes for an image, and that the processor replaces with many."""
        tokens = [str(getattr(self._processor, name, None)) for name in ("boi_token", "image_token")]
        try:
            shown = self.template.render([{"role": "user", "content": f"{IMAGE_MARK}?"}])
        except UnfitConversation:
            shown = ""
        for token in tokens:
            if shown.count(token) == 1:
                return token
        raise UserError(f"the chat template ({self.template.name}) has no place for images. Use the model's own")

    @property
    def max_pixels(self) -> int:
        return getattr(self._processor.image_processor, MAX_PIXELS_KEY, DEFAULT_MAX_PIXELS)

    def open(self, content: bytes) -> Image.Image:
        return images.open_shrunk(Path("an image"), self.max_pixels, content)

    def process(self, texts: list[str], images_by_row: list[list[Image.Image]]) -> dict[str, Any]:
        """Gives the model's inputs. The texts are rendered already, with a placeholder for each image."""
        settings = {"add_special_tokens": False, "padding": len(texts) > 1, "return_tensors": "pt"}
        inputs = dict(self._processor(text=texts, images=images_by_row, **settings))
        if "cross_attention_mask" in inputs:
            raise UserError("--model reads images by cross-attention, and only models that take them as tokens train")
        return inputs

    def batch_inputs(self, rows: Sequence[np.ndarray], contents_by_row: Sequence[Sequence[bytes]]) -> dict[str, Any]:
        """Gives a batch's `images`. If no row has one, a spare row brings a blank image."""
        images_by_row = [list(map(self.open, contents)) for contents in contents_by_row if contents]
        is_spare = not images_by_row
        images_by_row = images_by_row or [[Image.new("RGB", _SPARE_IMAGE_SIZE, "white")]]
        inputs = self.process([self.placeholder * len(row) for row in images_by_row], images_by_row)
        own_tokens = inputs.pop("input_ids")  # [rows, longest]
        inputs.pop("attention_mask", None)

        spare_row = own_tokens[0] if is_spare else None
        tokens = torch.from_numpy(np.concatenate([*rows, *([own_tokens[0]] if is_spare else [])])).long()
        token_marks = {}
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            # These say which tokens belong to an image, and so follow from the tokens themselves.
            marked_tokens = own_tokens[inputs.pop(name).bool()].unique()
            token_marks[name] = torch.isin(tokens, marked_tokens).long()
        return {"pixels": inputs, "token_marks": token_marks, "spare_row": spare_row}

    def without_tiles(self) -> "ImageProcessor":
        """Some processors enlarge even a tiny picture, and cut it into a dozen tiles. A trial needs only one."""
        switches = [name for name in _TILING_SWITCHES if getattr(self._processor.image_processor, name, False)]
        return replace(self, settings=self.settings | dict.fromkeys(switches, False)) if switches else self

    def probe_row(self) -> tuple[np.ndarray, bytes]:
        """The tokens and the image of a row on which a model can be tried."""
        noise = np.random.default_rng(0).integers(0, 256, (*_SPARE_IMAGE_SIZE, 3), dtype=np.uint8)
        content = images.encode(Image.fromarray(noise))
        text = self.template.render([{"role": "user", "content": f"{IMAGE_MARK}What is this?"}])
        return self.process([text], [[self.open(content)]])["input_ids"][0].numpy(), content
