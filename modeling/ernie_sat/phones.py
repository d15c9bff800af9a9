"""A model's phones, and upstream's `phone_id_map.txt`."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from trainyard.errors import UserError
from trainyard.text_files import read_text

FILE_NAME = "phone_id_map.txt"
UNKNOWN = "<unk>"
_FIRST, _LAST = ["<pad>", UNKNOWN], [",", ".", "?", "!", "<eos>"]


def new_phone_list(found: Iterable[str]) -> list[str]:
    return [*_FIRST, *sorted({*found} - {*_FIRST, *_LAST}), *_LAST]


def extended(phones: list[str], found: Iterable[str]) -> list[str]:
    """New phones go before the last one, whose embedding is zero."""
    return [*phones[:-1], *sorted({*found} - {*phones}), phones[-1]]


def ids_of(phones: Iterable[str], known: list[str]) -> torch.Tensor:
    ids = {phone: index for index, phone in enumerate(known)}
    return torch.tensor([ids.get(phone, _FIRST.index(UNKNOWN)) for phone in phones])


def spelled_as_in(known: Collection[str], phone: str) -> str:
    """ARPAbet is written with stress digits or without. This gives the form that a model knows, if there is one."""
    if phone in known or not re.fullmatch(r"[A-Z]{2}[012]?", phone):
        return phone
    stresses = ("", "0", "1", "2") if phone == "AH" else ("", "1", "0", "2")  # most AHs are schwas
    return next((phone[:2] + stress for stress in stresses if phone[:2] + stress in known), phone)


def read_phone_list(path: Path) -> list[str]:
    by_id: dict[int, str] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        if not (entry := re.fullmatch(r"\s*(\S.*?)\s+([0-9]{1,9})\s*", line[:1000])) or int(entry[2]) in by_id:
            raise UserError(f"{path}:{number}: expected a phone, and an id of its own")
        by_id[int(entry[2])] = entry[1]
    if not by_id or max(by_id) >= len(by_id):
        raise UserError(f"{path}: the ids must count from 0 without a gap")
    return [by_id[index] for index in range(len(by_id))]


def write_phone_list(path: Path, phones: list[str]) -> None:
    path.write_text("".join(f"{phone} {index}\n" for index, phone in enumerate(phones)), encoding="utf-8")
