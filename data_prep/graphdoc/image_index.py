"""Finds the picture that a label file is named after, or that one of its records names."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.pictures.image_names import ImageName, absolute

_DEEPEST_FOLDERS = 8  # of a path's folders, only these many are compared
_MOST_TIES = 10
FolderNames = frozenset[str]


class ImageIndex:
    """Pictures by their name without its suffix, in any letter case.

    A look-up takes the same time however many pictures share a name, as each document's `page1.png` does.
    """

    def __init__(self, images: Iterable[Path]) -> None:
        self._below: dict[tuple[str, Path], list[Path]] = defaultdict(list)
        self._by_ending: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._tables: dict[tuple[str, Path], dict[FolderNames, list[Path]]] = {}
        for image in images:
            stem = image.stem.lower()
            for folder in image.parents:
                self._below[stem, folder].append(image)
            for ending in _endings(absolute(image).parent.parts):
                self._by_ending[(*ending, stem)].append(image)

    def nearest(self, stem: str, label_file: Path) -> list[Path]:
        """Gives the pictures that share the deepest folder with the label's file, and then the most folder names."""
        for folder in label_file.parents:
            found = self._below.get((stem.lower(), folder), [])
            if len(found) == 1:
                return list(found)
            if found:
                return self._most_alike(stem.lower(), folder, label_file)
        return []

    def _most_alike(self, stem: str, folder: Path, label_file: Path) -> list[Path]:
        """The best picture has the fewest folders that the label's path lacks."""
        table = self._table(stem, folder)
        by_foreign_folders: dict[int, list[Path]] = defaultdict(list)
        for shared in _subsets(_folder_names(label_file, folder)):
            for image in table.get(shared, []):
                by_foreign_folders[len(image.parts) - len(shared)].append(image)
        return sorted(set(by_foreign_folders[min(by_foreign_folders)]))

    def _table(self, stem: str, folder: Path) -> dict[FolderNames, list[Path]]:
        """Gives for each set of folder names the first few of the shallowest pictures whose path has them all."""
        if (stem, folder) not in self._tables:
            table: dict[FolderNames, list[Path]] = defaultdict(list)
            for image in sorted(self._below[stem, folder], key=lambda image: len(image.parts)):
                for names in _subsets(_folder_names(image, folder)):
                    if len(table[names]) < _MOST_TIES:
                        table[names].append(image)
            self._tables[stem, folder] = table
        return self._tables[stem, folder]

    def named(self, name: ImageName, stem: str, label_file: Path) -> list[Path]:
        """Gives the pictures whose path ends in the most of the written folders."""
        for ending in _endings(name.folders):
            found = self._by_ending.get((*ending, stem.lower()), [])
            if len(found) > 1:
                nearest = self.nearest(stem, label_file)
                found = [image for image in nearest if name.matching_folders(image) >= len(ending)] or found
            if found:
                return found[:_MOST_TIES]
        return []


class RivalFolders:
    """Tells `invoices/1.json` with `letters/1.png`, which are two pages, from `ocr/1.json` with `images/1.png`."""

    def __init__(self, images: Iterable[Path], label_files: Iterable[Path]) -> None:
        self._above_images = _names_above(images)
        self._above_labels = _names_above(label_files)

    def are_rivals(self, image: Path, label_file: Path) -> bool:
        only_of_image = set(image.parent.parts) - set(label_file.parent.parts)
        only_of_label = set(label_file.parent.parts) - set(image.parent.parts)
        # Folders such as `train` and `test` each hold both kinds of file.
        if only_of_image & self._above_labels and only_of_label & self._above_images:
            return True
        # `ocr/doc7` and `images/doc8` lie in two trees, and differ in a number besides.
        are_in_two_trees = len(only_of_image) > 1 and len(only_of_label) > 1
        return are_in_two_trees and bool(_numbered(only_of_image) & _numbered(only_of_label))


def _names_above(files: Iterable[Path]) -> set[str]:
    return {name for file in files for name in file.parent.parts}


def _numbered(names: set[str]) -> set[str]:
    return {re.sub(r"[0-9]+", "0", name) for name in names if re.search(r"[0-9]", name)}


def _folder_names(file: Path, below: Path) -> set[str]:
    return set(file.parent.parts[len(below.parts) :][-_DEEPEST_FOLDERS:]) - set(below.parts)


def _subsets(names: set[str]) -> Iterator[FolderNames]:
    for size in range(len(names) + 1):
        yield from map(frozenset, itertools.combinations(names, size))


def _endings(folders: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Gives `a/b`, then `b`, and then no folder."""
    lowered = tuple(folder.lower() for folder in folders[-_DEEPEST_FOLDERS:])
    for start in range(len(lowered) + 1):
        yield lowered[start:]
