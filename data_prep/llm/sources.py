"""Turns what `--train_data` names (a file, folder, glob or hub id, with `#N`) into files."""

import glob
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from data_prep.cache import cache_root, ignore
from data_prep.folders import files_below, warn_of_test_splits, warn_of_unused_files
from data_prep.llm.hub_data import download_split
from data_prep.llm.records import SUFFIXES, is_readable
from trainyard.errors import DataError, UserError
from trainyard.text_files import PACKED_SUFFIXES

MAX_COUNT = 10**9
_DEFAULT_SPLITS = {"train": ["train"], "eval": ["validation", "test", "dev"]}
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(:(?P<subsets>[\w./-]+))?(@(?P<split>[\w.]+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+|dataset_(infos?|dict)\.json|state\.json|~\$.*", re.IGNORECASE)
_CACHE_ENTRY = re.compile(r"[\w-]+-[0-9a-f]{16}-[0-9a-f]{8}")


@dataclass
class Source:
    name: str
    files: dict[str, str]
    """Each file, with its name in messages."""
    count: int | None = None
    split: str = "train"
    most_rows: int | None = None
    """Only this many are read, from the start."""


def split_count(spelled: str) -> tuple[str, int | None]:
    """A path that exists is taken literally."""
    name, mark, count = spelled.rpartition("#")
    if not mark or os.path.exists(Path(spelled).expanduser()):  # noqa: PTH110 (this one takes any text)
        return spelled, None
    if not (count.isascii() and count.isdigit() and 0 < int(count) <= MAX_COUNT):
        raise UserError(f"{spelled} does not exist, nor is what follows its # a number of rows from 1 to {MAX_COUNT:,}")
    return name, int(count)


def with_absolute_path(spelled: str) -> str:
    """So that a stored config works from any folder."""
    name, count = split_count(spelled)
    if Path(name).expanduser().exists() or _matches(name):
        name = str(Path(name).expanduser().absolute())
    return f"{name}#{count}" if count else name


def resolve(spelled: str, split: str, cache_dir: str | None = None, *, whole_hub_split: bool = False) -> Source:
    """Hub data is downloaded here: with `#N` only its first rows, unless `whole_hub_split` is set."""
    name, count = split_count(spelled)
    if name.startswith("ms::"):
        raise UserError(f"{name}: ModelScope is not supported. Download the data and give its path")
    path = Path(name).expanduser()
    local_files = _local_files(path, split, cache_root(cache_dir).resolve())
    if local_files:
        return Source(name, {str(file): str(file) for file in local_files}, count, split)
    hub = _HUB_ID.fullmatch(name.removeprefix("hf::"))
    if not hub or (_looks_like_a_path(path) and not name.startswith("hf::")):
        is_glob = glob.escape(name) != name
        raise DataError(f"{name} matches no file" if is_glob else f"{name} does not exist")
    wanted = [hub["split"]] if hub["split"] else _DEFAULT_SPLITS[split]
    files: dict[str, str] = {}
    for subset in (hub["subsets"] or "").split("/"):
        files.update(download_split(hub["id"], subset, wanted, None if whole_hub_split else count))
    return Source(name, files, count, split)


def _looks_like_a_path(path: Path) -> bool:
    """`data/chats` could be a hub id too, unless there is a folder `data`."""
    return is_readable(path) or Path(path.parts[0]).exists()


def _local_files(path: Path, split: str, cache: Path) -> list[Path]:
    """Of a file, a folder or a glob."""
    searched = path
    matches = [path]
    if not path.exists():
        searched = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        matches = [match for match in _matches(str(path)) if not _is_cached(match, searched, cache)]
        matches = [match for match in matches if match.resolve() != cache]
    files = []
    for match in matches:
        files += _data_files(match, cache) if match.is_dir() else [match]
    if split == "train":
        warn_of_test_splits(searched, files)
    return files


def _matches(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(str(Path(pattern).expanduser()), recursive=True)))  # noqa: PTH207


def _data_files(folder: Path, cache: Path) -> list[Path]:
    found = [file for file in files_below(folder, ignore) if not _is_cached(file, folder, cache)]
    found = [file for file in found if not _NOT_DATA.fullmatch(file.name)]
    readable = {file for file in found if is_readable(file)}
    in_system_folders = {file for file in readable if _is_in_system_folder(file.relative_to(folder))}
    packed_copies = {file for file in readable if _is_packed_copy(file, readable)}
    files = sorted(readable - in_system_folders - packed_copies)
    warn_of_unused_files(found, readable, "files of its type are not read")
    warn_of_unused_files(sorted(in_system_folders), (), "its folder's name starts with __")
    warn_of_unused_files(sorted(packed_copies), (), "the unpacked file lies beside it")
    if not files:
        raise DataError(f"{folder} holds no {', '.join(SUFFIXES)} file")
    return files


def _is_in_system_folder(relative_path: Path) -> bool:
    """Such as `__MACOSX` and `__pycache__`."""
    return any(part.startswith("__") for part in relative_path.parent.parts)


def _is_packed_copy(file: Path, others: set[Path]) -> bool:
    return file.suffix.lower() in PACKED_SUFFIXES and file.with_suffix("") in others


def _is_cached(file: Path, searched: Path, cache: Path) -> bool:
    """Whether a search from this folder found the file only because a cache lies there, this run's or another's."""
    if _CACHE_ENTRY.fullmatch(file.parent.name) or _CACHE_ENTRY.fullmatch(file.name):
        return True
    return file.parent.resolve().is_relative_to(cache) and not searched.resolve().is_relative_to(cache)
