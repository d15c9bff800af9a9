"""Remembers what a slow tokenizer made, so that an interrupted or changed preparation does not start over."""

import hashlib
import struct
import threading
import uuid
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np

_HEADER = struct.Struct("<QII")  # the input's key, then the size and CRC-32 of the tokens that follow


class TokenMemo:
    """Each process appends to a journal of its own, so runs share the folder without locks."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._journals = sorted(folder.glob("*.journal"))
        self._own = folder / f"{uuid.uuid4().hex}.journal"
        self._guard = threading.Lock()
        entries = array("Q")  # key, journal, offset, ...
        for number, journal in enumerate(self._journals):
            with journal.open("rb") as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    key, size, checksum = _HEADER.unpack(header)
                    offset = file.tell() - _HEADER.size
                    if size > 2**24 or zlib.crc32(file.read(size)) != checksum:
                        break  # its writer was killed here
                    entries.extend((key, number, offset))
        table = np.array(entries, dtype=np.uint64).reshape(-1, 3)
        table = table[table[:, 0].argsort()]
        self._keys, self._places = table[:, 0].copy(), table[:, 1:]

    def tokens(self, content: bytes, make: Callable[[], list[int]]) -> list[int]:
        """What `make` gave for this content before, or gives now."""
        key = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        position = self._keys.searchsorted(np.uint64(key))
        if position < len(self._keys) and int(self._keys[position]) == key:
            number, offset = self._places[position].tolist()
            with self._journals[number].open("rb") as file:
                file.seek(offset)
                return np.frombuffer(file.read(_HEADER.unpack(file.read(_HEADER.size))[1]), "<i4").tolist()
        tokens = make()
        stored = np.array(tokens, "<i4").tobytes()
        with self._guard, self._own.open("ab") as file:
            file.write(_HEADER.pack(key, len(stored), zlib.crc32(stored)) + stored)
        return tokens
