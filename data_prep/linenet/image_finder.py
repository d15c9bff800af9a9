"""Finds the image of a label in the places where data sets keep it."""

import filecmp
from collections import defaultdict
from pathlib import Path

from data_prep.cache import Watch
from data_prep.pictures import images
from data_prep.pictures.image_names import ImageName, absolute
from data_prep.rows import BadRow
from trainyard import data_rules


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
    """A picture beside its label has no rival, and a copy is none."""
    if data_rules.is_earlier_run() or image.parent == label_file.parent:
        return False
    return not filecmp.cmp(image, other, shallow=False)


class ImageFinder:
    """The suffix and the letter case of an image's name need not match its label's. Its folder must."""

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
        image, *others = found
        for other in others:
            if other.parent == image.parent or _is_rival(other, image, label_file):
                raise BadRow(f"its image could be {image} or {other}")
        self._watch(image)
        self.used.add(image)
        return image

    def namesakes(self, name: ImageName, label_file: Path) -> list[Path]:
        """Gives the pictures of this name that lie in as many of its written folders as any does, nearest first."""
        stem = name.path.stem if images.is_image(Path(name.path)) else name.path.name
        # After the path as it is written, its outer folders are left off one by one.
        endings = [name.folders[start:] for start in range(len(name.folders) + 1)]
        for below in dict.fromkeys([Path(name.path.parent), *(Path(*ending) for ending in endings)]):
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
