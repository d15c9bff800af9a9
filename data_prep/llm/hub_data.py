"""Fetches one split of a data set on the Hugging Face Hub, or only its first rows, and finds them again offline."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainyard import atomic_files
from trainyard.cache_root import private_folder
from trainyard.errors import DataError

logger = logging.getLogger(__name__)
_ROWS_PER_BATCH = 1000


def download_split(hub_id: str, subset: str, wanted: Sequence[str], first_rows: int | None = None) -> dict[str, str]:
    """The Arrow files of the first of the `wanted` splits that exists, each with its name in messages."""
    with _asking_the_hub(hub_id):
        if first_rows is None:
            return _whole_split(hub_id, subset, wanted)
        return _first_rows(hub_id, subset, wanted, first_rows)


def offered_splits(hub_id: str, subset: str, wanted: Sequence[str]) -> list[str]:
    """The names are noted down, since a download of the `wanted` split does not tell of the others offline."""
    note = _own_cache(subset, wanted) / "splits" / f"{hub_id}.json"
    with _asking_the_hub(hub_id):
        try:
            builder = _open(hub_id, subset, wanted)
        except ConnectionError:
            return atomic_files.read_object(note).get("splits", [])
        if not builder.config.data_files:  # It comes from the cache.
            return atomic_files.read_object(note).get("splits") or _split_names(builder)
    note.parent.mkdir(parents=True, exist_ok=True)
    atomic_files.write_json(note, {"splits": _split_names(builder)})
    return _split_names(builder)


@contextmanager
def _asking_the_hub(hub_id: str) -> Iterator[None]:
    from datasets import config

    config.HF_UPDATE_DOWNLOAD_COUNTS = False  # This and the next would each call a host beside the hub.
    config.USE_PARQUET_EXPORT = False
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise DataError(_explain(hub_id, error)) from None


def _whole_split(hub_id: str, subset: str, wanted: Sequence[str]) -> dict[str, str]:
    builder = _open(hub_id, subset, wanted)
    split = _choose_split(builder, hub_id, wanted)
    shown = _shown(hub_id, subset, split)
    if not _is_downloaded(builder):
        _download(builder, split, shown)
    files = [file["filename"] for file in builder.as_dataset(split).cache_files]
    if len(files) == 1:
        return {files[0]: shown}
    return {file: f"{shown}/{index}" for index, file in enumerate(files)}


def _first_rows(hub_id: str, subset: str, wanted: Sequence[str], count: int) -> dict[str, str]:
    """The rows are the same whether they are streamed, or copied from a whole download that is already there."""
    folder = _own_cache(subset, wanted) / f"first-{count}-rows" / hub_id
    try:
        builder = _open(hub_id, subset, wanted)
    except ConnectionError:
        earlier = list(folder.glob("*/*.arrow"))
        if not earlier:
            raise
        path = max(earlier, key=lambda file: file.stat().st_mtime)
    else:
        split = _choose_split(builder, hub_id, wanted)
        revision = hashlib.sha256(builder.cache_dir.encode()).hexdigest()[:16]  # That path names the commit.
        path = folder / revision / f"{split}.arrow"
        if not path.exists():
            logger.info("Fetching up to %s rows of %s", f"{count:,}", _shown(hub_id, subset, split))
            _store_first_rows(builder, split, count, path)
    return {str(path): _shown(hub_id, subset, path.stem)}


def _store_first_rows(builder: Any, split: str, count: int, path: Path) -> None:
    from datasets.arrow_writer import ArrowWriter

    if _is_downloaded(builder):
        rows = builder.as_dataset(split)
    else:
        _drop_other_splits(builder, split)
        rows = builder.as_streaming_dataset(split)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_files.new_file(path) as draft, ArrowWriter(features=rows.features, path=str(draft)) as writer:
        missing = count
        for table in rows.with_format("arrow").iter(batch_size=min(count, _ROWS_PER_BATCH)):
            writer.write_table(table.slice(0, missing))
            missing -= len(table)
            if missing <= 0:
                break
        writer.finalize()


def _split_names(builder: Any) -> list[str]:
    return [str(name) for name in builder.config.data_files or builder.info.splits]


def _choose_split(builder: Any, hub_id: str, wanted: Sequence[str]) -> str:
    offered = _split_names(builder)
    for name in wanted:
        if name in offered:
            return name
    raise DataError(f"{hub_id} has no split {' or '.join(wanted)}. Add one of: @{', @'.join(offered)}")


def _shown(hub_id: str, subset: str, split: str) -> str:
    return f"{hub_id}:{subset}@{split}" if subset else f"{hub_id}@{split}"


def _is_downloaded(builder: Any) -> bool:
    from datasets import config

    return Path(builder.cache_dir, config.DATASET_INFO_FILENAME).exists()


def _own_cache(subset: str, wanted: Sequence[str]) -> Path:
    """In the usual place, other programs would take the one split for the whole data set."""
    from datasets import config

    is_named = bool(os.environ.get("HF_DATASETS_CACHE") or os.environ.get("HF_HOME"))
    folder = private_folder(Path(config.HF_DATASETS_CACHE, "trainyard"), may_be_shared=is_named)
    return folder / f"{subset}@{'+'.join(wanted)}"


def _open(hub_id: str, subset: str, wanted: Sequence[str]) -> Any:
    """Where the hub cannot be reached, `datasets` opens what it finds in the cache instead."""
    from datasets import load_dataset_builder

    try:
        return load_dataset_builder(hub_id, subset or None, cache_dir=str(_own_cache(subset, wanted)))
    except ConnectionError:
        return load_dataset_builder(hub_id, subset or None)  # a whole download that was made earlier will do


def _drop_other_splits(builder: Any, split: str) -> None:
    """`load_dataset` would fetch and convert every split, whichever it is asked for."""
    for by_split in (builder.config.data_files, builder.info.splits or {}):
        for other in [name for name in by_split if str(name) != split]:
            del by_split[other]


def _download(builder: Any, split: str, shown: str) -> None:
    _drop_other_splits(builder, split)
    (urls,) = builder.config.data_files.values()
    megabytes = _size_of(builder.repo_id, urls) / 1e6
    logger.info("Downloading %s: %s MB in %d file(s)", shown, f"{megabytes:,.1f}", len(urls))
    builder.download_and_prepare()


def _size_of(hub_id: str, urls: Sequence[str]) -> int:
    """In bytes, for addresses such as hf://datasets/team/chats@REVISION/data/train.parquet."""
    from huggingface_hub import HfApi

    paths = {url.partition("@")[2].partition("/")[2] for url in urls}
    listing = HfApi().list_repo_tree(hub_id, repo_type="dataset", recursive=True)
    return sum(getattr(entry, "size", 0) for entry in listing if entry.path in paths)


def _explain(hub_id: str, error: Exception) -> str:
    """Other errors are only named, since their text may quote the request's headers."""
    from datasets import config
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError) or "gated dataset" in str(error):
        return (
            f"{hub_id} is a gated data set. Ask for access on its page on the hub, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )
    if config.HF_HUB_OFFLINE or isinstance(error, ConnectionError):
        reason = "HF_HUB_OFFLINE is set" if config.HF_HUB_OFFLINE else "the hub cannot be reached"
        return (
            f"{hub_id} does not exist as a path, this split of it has not been downloaded, and {reason}. "
            "Run the same command with --prepare_only true where there is a network, with the same HF_HOME"
        )
    cause = " ".join(str(error).split())[:300] if type(error) is ValueError else type(error).__name__
    return f"{hub_id} does not exist as a path, nor could the hub give it ({cause})"
