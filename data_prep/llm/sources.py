"""Turns what `--train_data` names (a file, folder, glob or hub id, with `#N`) into files."""

import glob
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from data_prep.cache import ignore
from data_prep.folders import files_below
from data_prep.llm.records import SUFFIXES
from trainyard.errors import DataError, UserError

logger = logging.getLogger(__name__)
MAX_COUNT = 10**9
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/[\w.-]+)(:(?P<subsets>[\w./-]+))?(@(?P<split>[\w.]+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)\.\w+|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
_FOR_TESTING = re.compile(r"(^|[^a-z])(test|valid|validation|val|dev|eval)([^a-z]|$)")


@dataclass
class Source:
    name: str
    files: dict[str, str]
    """Each file, with its name in messages."""
    count: int | None = None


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


def resolve(spelled: str, split: str) -> Source:
    """Hub data is downloaded here."""
    name, count = split_count(spelled)
    path = Path(name).expanduser()
    if name.startswith("ms::"):
        raise UserError(f"{name}: ModelScope is not supported. Download the data and give its path")
    if paths := [path] if path.exists() else _matches(name):
        files = [file for path in paths for file in (_data_files(path, split) if path.is_dir() else [path])]
        return Source(name, {str(file): str(file) for file in files}, count)
    hub = _HUB_ID.fullmatch(name.removeprefix("hf::"))
    if not hub or (not name.startswith("hf::") and (path.suffix.lower() in SUFFIXES or Path(path.parts[0]).exists())):
        raise DataError(f"{name} {'matches no file' if glob.escape(name) != name else 'does not exist'}")
    files_by_subset = (
        _download(hub["id"], subset, hub["split"], split) for subset in (hub["subsets"] or "").split("/")
    )
    return Source(name, {file: shown for files in files_by_subset for file, shown in files.items()}, count)


def _matches(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(str(Path(pattern).expanduser()), recursive=True)))  # noqa: PTH207


def _data_files(folder: Path, split: str) -> list[Path]:
    found = [
        file
        for file in files_below(folder, ignore)
        if not (file.name.startswith("~$") or _NOT_DATA.fullmatch(file.name))
        and not any(part.startswith("__") for part in file.relative_to(folder).parts[:-1])
    ]
    files = sorted(file for file in found if file.suffix.lower() in SUFFIXES)
    if not files:
        raise DataError(f"{folder} holds no {', '.join(SUFFIXES)} file")
    if others := sorted(set(found) - set(files)):
        logger.warning("%d file(s) in %s are of no type that is read, such as %s", len(others), folder, others[0].name)
    suspects = [file for file in files if _FOR_TESTING.search(str(file.relative_to(folder)).lower())]
    if suspects and split == "train":
        logger.warning("%s is trained on, like all in its folder. If it is for testing, name the others", suspects[0])
    return files


def _download(hub_id: str, subset: str, chosen: str | None, purpose: str) -> dict[str, str]:
    from datasets import config, load_dataset

    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False  # each would call a host beside the hub
    try:
        splits = load_dataset(hub_id, subset or None)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())[:300] if type(error) is ValueError else type(error).__name__
        raise DataError(f"{hub_id} does not exist as a path, nor could the hub give it ({cause})") from None
    wanted = [chosen] if chosen else ["train"] if purpose == "train" else ["validation", "test", "dev"]
    if (name := next((name for name in wanted if name in splits), None)) is None:
        raise DataError(f"{hub_id} has no split {' or '.join(wanted)}. Add one of: @{', @'.join(map(str, splits))}")
    shown, files = f"{hub_id}{':' + subset if subset else ''}@{name}", splits[name].cache_files
    return {file["filename"]: f"{shown}/{index}" if len(files) > 1 else shown for index, file in enumerate(files)}
