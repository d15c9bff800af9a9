"""Frozen sentence encoders. Each one's vectors are scaled to a mean square of 1, like the layout that they join."""

import json
import re
import shutil
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from modeling.devices import best_device
from modeling.model_source import find_model
from trainyard.errors import UserError
from trainyard.text_files import read_text

NGRAMS = "ngrams"
FILES = ("*.json", "model*.safetensors", "*.txt", "*.model", "1_Pooling/config.json")
_NGRAM_SIZE = 512
_PATTERN_SIZE = 128
MAX_CHARACTERS = 4000
_MAX_TOKENS = 256
_TEXTS_PER_CALL = 16


def locate_encoder(name: str) -> str:
    return name if name == NGRAMS else str(find_model(name, FILES, "--sentence_encoder"))


def encoder_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in FILES for file in folder.glob(pattern)})


def copy_encoder(folder: Path, target: Path) -> None:
    for file in encoder_files(folder):
        (target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / file.relative_to(folder))


def ngram_vectors(texts: Sequence[str]) -> torch.Tensor:
    """Hashed character n-grams of the text, and of its pattern of capitals, small letters and digits."""
    vectors = np.zeros((len(texts), _NGRAM_SIZE), dtype=np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        kinds = "".join(map(_kind_of, text))
        pattern = re.sub(r"(.)\1+", r"\1\1", kinds)  # `Fax 12345` becomes `Aaa 00`
        _hash_ngrams(f"^{pattern}$", (1, 2, 3), vector[:_PATTERN_SIZE])
        _hash_ngrams(f"^{text.lower()}$", (2, 3, 4), vector[_PATTERN_SIZE:])
    return torch.from_numpy(vectors)


def _kind_of(character: str) -> str:
    if character.isupper():
        return "A"
    if character.isalpha():
        return "a"
    if character.isdigit():
        return "0"
    return character


def _hash_ngrams(text: str, sizes: tuple[int, ...], vector: np.ndarray) -> None:
    """Adds 1 or -1 to `vector` for each distinct n-gram, and scales it to a length of 1."""
    ngrams = {text[start : start + size] for size in sizes for start in range(len(text) - size + 1)}
    for ngram in ngrams:
        code = zlib.crc32(ngram.encode(errors="replace"))
        vector[code % len(vector)] += 1 if code >> 31 else -1
    vector /= max(np.sqrt(np.square(vector).sum()), 1)


class Transformer:
    """Mean pooling, or the first token where a sentence-transformers folder says so."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False).eval()
            pooling = folder / FILES[-1]
            self._first_token = pooling.is_file() and json.loads(read_text(pooling)).get("pooling_mode_cls_token")
        except Exception as error:  # transformers raises many kinds
            raise UserError(f"--sentence_encoder: {folder} is not a text encoder with safetensors: {error}") from None
        self._model.to(best_device())
        self._longest = min(
            _MAX_TOKENS,
            self._tokenizer.model_max_length,
            getattr(self._model.config, "max_position_embeddings", 514) - 2,
        )
        self._tokenizing = threading.Lock()

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        vectors = torch.zeros(len(texts), self._model.config.hidden_size)
        by_length = sorted(range(len(texts)), key=lambda index: (len(texts[index]), texts[index]))
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            chosen = by_length[start : start + _TEXTS_PER_CALL]
            with self._tokenizing:
                inputs = self._tokenizer(
                    [texts[index] for index in chosen],
                    padding=True,
                    truncation=True,
                    max_length=self._longest,
                    return_tensors="pt",
                ).to(self._model.device)
            if not inputs["attention_mask"].any():  # blank texts, and a tokenizer that adds nothing
                continue
            states = self._model(**inputs).last_hidden_state  # [texts, tokens, width]
            is_token = inputs["attention_mask"][..., None]
            # A sum serves as the mean, since the vectors are normalised afterwards.
            pooled = states[:, 0] if self._first_token else (states * is_token).sum(1)
            vectors[chosen] = pooled.cpu()
        return vectors


class SentenceEncoder:
    """The vectors of several encoders, side by side."""

    def __init__(self, located: Sequence[str]) -> None:
        self._parts = [ngram_vectors if name == NGRAMS else Transformer(Path(name)) for name in located]

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        """In half precision, as they are cached."""
        distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        parts = [part([text[:MAX_CHARACTERS] for text in distinct]) for part in self._parts]
        scaled = [torch.nn.functional.normalize(part, dim=1) * part.shape[1] ** 0.5 for part in parts]
        return torch.cat(scaled, dim=1)[[distinct[text] for text in texts]].half()
