"""Tells which files of a folder, and which splits of a hub data set, train and which evaluate."""

from dataclasses import replace
from pathlib import Path

from data_prep.data_warnings import warn
from data_prep.llm.hub_data import download_split, offered_splits
from data_prep.llm.sources import DEFAULT_SPLITS, HubSet, Source, find, searched_folder, split_count
from data_prep.parts import Entry, part_named
from data_prep.preparing import Sources
from trainyard import data_rules

FilesBySplit = dict[str, dict[str, str]]
"""For "train" and "eval", each file with its name in messages."""
_LEAST_SPARE_ROWS = 100


def resolve_parts(
    spelled: str,
    given_as: str,
    settings: Sources,
    cache_dir: str | None,
    most_rows: int | None,
    draws_from_first_rows: bool,
) -> list[Source]:
    """A source for each split that one value of `--train_data` or `--eval_data` feeds."""
    name, count = split_count(spelled)
    entry = settings.entry(Path(name).expanduser(), given_as)
    found = find(name, given_as, cache_dir)
    if not isinstance(found, HubSet):
        by_split = _local_parts(found, entry)
    elif not data_rules.is_earlier_run():
        by_split = _hub_parts(found, entry, most_rows)
    else:
        first_rows = count + max(count // 10, _LEAST_SPARE_ROWS) if count and draws_from_first_rows else None
        by_split = {given_as: found.download(given_as, first_rows)}
    return [Source(name, files, count, split, most_rows) for split, files in by_split.items() if files]


def _local_parts(files: list[Path], entry: Entry) -> FilesBySplit:
    folder = searched_folder(entry.path)
    pattern = entry.path.relative_to(folder)
    if part_named(str(pattern)):  # A glob such as `test-*.parquet` names its part, as a file does.
        splits = dict.fromkeys(files, entry.given_as)
    else:
        splits = replace(entry, path=folder).split_files(files, holds_many=lambda _: True)
    by_split: FilesBySplit = {"train": {}, "eval": {}}
    for file, split in splits.items():
        by_split[split][str(file)] = str(file)
    return by_split


def _hub_parts(hub: HubSet, entry: Entry, first_rows: int | None) -> FilesBySplit:
    if hub.split:
        return {entry.given_as: hub.download(entry.given_as, first_rows)}
    by_split: FilesBySplit = {"train": {}, "eval": {}}
    for subset in hub.subsets:
        offered = offered_splits(hub.id, subset, DEFAULT_SPLITS[entry.given_as])
        validation = [name for name in offered if part_named(name) == "validation"]
        evaluated = validation if validation and "validation" not in validation else DEFAULT_SPLITS["eval"]
        used = {"train"}
        if entry.given_as == "train":
            by_split["train"].update(download_split(hub.id, subset, DEFAULT_SPLITS["train"], first_rows))
        if entry.given_as == "eval" or (validation and entry.may_evaluate):
            by_split["eval"].update(download_split(hub.id, subset, evaluated, first_rows))
            used.update([name for name in evaluated if name in offered][:1])
        for name in offered:
            if entry.given_as == "train" and name not in used:
                warn(f"{hub.id}@{name}", "this split is not the training part of --train_data, and is left out")
    return by_split
