"""Joins prepared rows into one packed batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from modeling.cosyvoice.config import CosyVoiceConfig
from modeling.cosyvoice.layout import allows_bistream, lay_out, pack


@dataclass
class Collator:
    config: CosyVoiceConfig
    bistream_prob: float

    def __call__(self, rows: list[dict[str, Any]], generators: list[np.random.Generator]) -> dict[str, Any]:
        sequences = []
        for row, generator in zip(rows, generators, strict=True):
            text, speech = row["text_tokens"], row["speech_tokens"]
            bistream = generator.random() < self.bistream_prob and allows_bistream(len(text), len(speech), self.config)
            sequences.append(lay_out(text, speech, bistream, self.config))
        batch = pack(sequences)
        return {**batch, "counts": {"loss": len(batch["targets"]), "accuracy": len(batch["targets"])}}
