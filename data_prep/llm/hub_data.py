"""Downloads one split of a data set on the Hugging Face Hub, and finds it again without a network."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainyard.errors import DataError

logger = logging.getLogger(__name__)


def download_split(hub_id: str, subset: str, wanted: Sequence[str]) -> dict[str, str]:
    """The Arrow files of the first of the `wanted` splits that exists, each with its name in messages."""
    from datasets import config

    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False  # each would call a host beside the hub
    try:
        builder = _open(hub_id, subset, wanted)
        offered = list(map(str, builder.config.data_files or builder.info.splits))
        split = next((name for name in wanted if name in offered), None)
        if split is None:
            raise DataError(f"{hub_id} has no split {' or '.join(wanted)}. Add one of: @{', @'.join(offered)}")
        shown = f"{hub_id}{':' + subset if subset else ''}@{split}"
        if not Path(builder.cache_dir, config.DATASET_INFO_FILENAME).exists():
            _download(builder, split, shown)
        files = [file["filename"] for file in builder.as_dataset(split).cache_files]
    except DataError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise DataError(_explain(hub_id, error)) from None
    return {file: f"{shown}/{index}" if len(files) > 1 else shown for index, file in enumerate(files)}


def _open(hub_id: str, subset: str, wanted: Sequence[str]) -> Any:
    """Where the hub cannot be reached, `datasets` opens what it finds in the cache instead."""
    from datasets import config, load_dataset_builder

    # In the usual place, other programs would take the one split for the whole data set.
    own_cache = Path(config.HF_DATASETS_CACHE, "trainyard", f"{subset}@{'+'.join(wanted)}")
    try:
        return load_dataset_builder(hub_id, subset or None, cache_dir=str(own_cache))
    except ConnectionError:
        return load_dataset_builder(hub_id, subset or None)  # a whole download that was made earlier will do


def _download(builder: Any, split: str, shown: str) -> None:
    """`load_dataset` would fetch and convert every split, whichever it is asked for."""
    for by_split in (builder.config.data_files, builder.info.splits or {}):
        for other in [name for name in by_split if str(name) != split]:
            del by_split[other]
    (urls,) = builder.config.data_files.values()
    megabytes = _size_of(builder.repo_id, urls) / 1e6
    logger.info("Downloading %s: %s MB in %d file(s), whatever #N says", shown, f"{megabytes:,.1f}", len(urls))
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
