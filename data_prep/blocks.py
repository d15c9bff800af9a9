"""A piece of the data, with a digest that changes when it does, or when a file that it names does."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from data_prep.cache import Signature, file_signature
from trainyard.errors import DataError


@dataclass
class Block:
    content: Any
    digest: bytes
    files: dict[Path, Signature]
    size: int
    """In bytes."""

    @classmethod
    def of(cls, content: Any) -> "Block":
        """Every `Path` inside the content counts as a file that the step may read."""
        pickled = io.BytesIO()
        pickler = _ValuePickler(pickled)
        pickler.dump(content)
        return cls(content, hashlib.sha256(pickled.getbuffer()).digest(), pickler.files, pickled.tell())

    @classmethod
    def joined(cls, parts: Sequence["Block"]) -> "Block":
        """One block whose content is the list of theirs."""
        return cls(
            content=[part.content for part in parts],
            digest=hashlib.sha256(b"".join(part.digest for part in parts)).digest(),
            files={path: signature for part in parts for path, signature in part.files.items()},
            size=sum(part.size for part in parts),
        )

    def check_files(self) -> None:
        """On a node that does not see the data, each row would otherwise pass for a malformed one."""
        for path, signature in self.files.items():
            if file_signature(path, follows_folders=False) != signature:
                raise DataError(f"{path} is not as it was when its row was read. If it has just changed, run again")


class _ValuePickler(pickle.Pickler):
    """Gives equal bytes for equal values in any process. They are only hashed, and never loaded.

    The `Hasher` of `datasets` knows nothing of files, and runs in Python, which is too slow for every row.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # otherwise it matters whether two equal strings are the same object
        self.files: dict[Path, Signature] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # their order differs from one process to the next
            return sorted(map(repr, value))
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):
            self.files[value] = file_signature(value, follows_folders=False)
            return tuple, ([str(value), self.files[value]],)
        if isinstance(value, torch.Tensor):  # its own pickle holds a memory address
            return tuple, ([value.numpy()],)
        return NotImplemented
