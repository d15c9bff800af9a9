"""What both decoders offer."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

BLOCK_SAMPLES = 2**16


class Undecodable(Exception):
    """The message continues a sentence that begins with the file's name."""


class Decoder(Protocol):
    sample_rate: int
    length: int
    """Samples in each channel."""
    subtype: str
    """The samples' format, by libsndfile's name."""

    def read(self, first: int, count: int, dtype: str) -> np.ndarray:
        """[count, channels], from sample `first` on."""

    def blocks(self) -> Iterator[np.ndarray]:
        """The whole recording from its start, in pieces of [samples, channels] as float32."""
