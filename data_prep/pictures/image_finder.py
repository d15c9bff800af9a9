"""Finds the picture that a label file is named after, or that one of its records names.

The suffix and the letter case of a picture's name need not match its label's. Where to look depends on the data:
every picture of a folder of pages is an example, so `ImageIndex` knows them all, while only labels make examples of
lines, so `ImageFinder` looks just where data sets keep their images.
"""

import filecmp
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from data_prep.cache import Watch
from data_prep.pictures import images
from data_prep.pictures.image_names import ImageName, absolute
from data_prep.rows import BadRow
from trainyard import data_rules

_DEEPEST_FOLDERS = 8  # of a path's folders, only these many are compared
_MOST_TIES = 10
FolderNames = frozenset[str]


def stem_of(name: str, is_picture: Callable[[Path], bool] = images.is_image) -> str:
    """Takes off only a picture's suffix, since `scan.v2` may name `scan.v2.png`."""
    return PurePosixPath(name).stem if is_picture(Path(name)) else name


def only_image(found: list[Path]) -> Path:
    if len(found) > 1:
        raise BadRow(f"its image could be {found[0]} or {found[1]}")
    return found[0]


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
            for ending in _endings(_lowered(absolute(image).parent.parts)):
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
        for ending in _endings(_lowered(name.folders)):
            found = self._by_ending.get((*ending, stem.lower()), [])
            if len(found) > 1:
                nearest = self.nearest(stem, label_file)
                found = [image for image in nearest if name.matching_folders(image) >= len(ending)] or found
            if found:
                return found[:_MOST_TIES]
        return []


class ImageFinder:
    """Searches the usual places around a label file, and notes the pictures that it has given out."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._homes_by_label: dict[Path, list[Path]] = {}
        self.used: set[Path] = set()

    def find(self, name: str, label_file: Path) -> Path | None:
        written = ImageName.parse(name)
        found = [image for image in self.namesakes(written, label_file) if written.may_mean(image)]
        found = [image for image in found if image.name == written.path.name] or found
        if not found:
            return None
        nearest, *others = found
        rivals = (other for other in others if _is_rival(other, nearest, label_file))
        image = only_image([nearest, *itertools.islice(rivals, 1)])
        self._watch(image)
        self.used.add(image)
        return image

    def namesakes(self, name: ImageName, label_file: Path) -> list[Path]:
        """Gives the pictures of this name that lie in as many of its written folders as any does, nearest first."""
        stem = stem_of(name.path.name)
        # After the path as it is written, its outer folders are left off one by one.
        endings = [Path(*ending) for ending in _endings(name.folders)]
        for below in dict.fromkeys([Path(name.path.parent), *endings]):
            found: dict[Path, Path] = {}
            for home in self._homes(label_file):
                for image in self._listing(home / below).get(stem.lower(), []):
                    found.setdefault(absolute(image), image)
            if found:
                return list(found.values())
        return []

    def _homes(self, label_file: Path) -> list[Path]:
        if label_file not in self._homes_by_label:
            here = label_file.parent
            above = absolute(here).parent
            places: list[tuple[Path, *tuple[str, ...]]] = [
                (here,),
                (here, "images"),
                (here, "images", label_file.stem),  # train.json with images/train/
                (here, label_file.stem),  # train.json with train/
                (above, "images"),  # labels/ with images/
                (above.parent, "images", here.name),  # labels/train/ with images/train/
                (above, "images", here.name),
            ]
            homes = [in_any_case(*parts) for parts in places]
            self._homes_by_label = {label_file: [home for home in homes if home]}
        return self._homes_by_label[label_file]

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._watch(folder)
            self._listings[folder] = defaultdict(list)
            try:
                for image in filter(images.is_image, sorted(folder.iterdir())):
                    self._listings[folder][image.stem.lower()].append(image)
            except (OSError, ValueError):
                pass  # the label names a folder of another machine
        return self._listings[folder]


def in_any_case(path: Path, *parts: str) -> Path | None:
    """Gives the path below `path` that exists, with each part as it is, capitalised, or in capitals."""
    for part in parts:
        spellings = [path / part, path / part.title(), path / part.upper()]
        existing = [spelling for spelling in spellings if spelling.exists()]
        if not existing:
            return None
        path = existing[0]
    return path


def _is_rival(other: Path, image: Path, label_file: Path) -> bool:
    """Of another folder, a copy is no rival, and a picture beside its label has none."""
    if other.parent == image.parent:
        return True
    if data_rules.is_earlier_run() or image.parent == label_file.parent:
        return False
    return not filecmp.cmp(image, other, shallow=False)


def _folder_names(file: Path, below: Path) -> set[str]:
    return set(file.parent.parts[len(below.parts) :][-_DEEPEST_FOLDERS:]) - set(below.parts)


def _subsets(names: set[str]) -> Iterator[FolderNames]:
    for size in range(len(names) + 1):
        yield from map(frozenset, itertools.combinations(names, size))


def _endings(folders: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Gives `a/b`, then `b`, and then no folder."""
    return [folders[start:] for start in range(len(folders) + 1)]


def _lowered(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(folder.lower() for folder in folders[-_DEEPEST_FOLDERS:])
