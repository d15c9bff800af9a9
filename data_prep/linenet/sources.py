"""Finds the label files of a data set, and the image of each label."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from data_prep import images, tables
from data_prep.cache import Watch
from data_prep.folders import files_below
from data_prep.linenet.formats import Labels, from_npz, from_record
from data_prep.preparing import Sources
from data_prep.rows import BadRow, LeftOut
from trainyard.errors import DataError, UserError

_TRAINING, _VALIDATION = ("train",), ("valid", "val", "validation", "test")
_LABEL_SUFFIXES = (*tables.JSON_SUFFIXES, ".npz")


@dataclass
class Labelled:
    place: str
    image: Path
    labels: Labels


def own_splits(sources: Sources) -> tuple[list[str], list[str]]:
    """A data set's root stands for its training part, or its validation part, so the two never mix."""
    training, validation = [], []
    for path in map(Path, sources.train_data):
        training.append(part := _part_of(path, _TRAINING) or path)
        if part != path and (other := _part_of(path, _VALIDATION)) and sources.eval_ratio:
            validation.append(other)
    validation = [_part_of(path, _VALIDATION) or path for path in map(Path, sources.eval_data)] or validation
    return [*map(str, training)], [*map(str, validation)]


def _part_of(root: Path, names: tuple[str, ...]) -> Path | None:
    for name in names:
        for parts in ((f"{name}.json",), (f"{name}.jsonl",), ("labels", name), (name,)):
            if found := _in_any_case(root, *parts):
                return found
    return None


def _in_any_case(path: Path, *parts: str) -> Path | None:
    for part in parts:
        spellings = (path / spelling for spelling in (part, part.title(), part.upper()))
        if (found := next(filter(Path.exists, spellings), None)) is None:
            return None
        path = found
    return path


class ImageFinder:
    """Where a label's image is kept. The suffix and the letter case of its name need not match."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self.used: set[Path] = set()

    def find(self, name: str, label_file: Path) -> Path | None:
        written, here = PurePosixPath(name.replace("\\", "/")), label_file.parent
        stem = written.stem if images.is_image(Path(written)) else written.name
        homes = ((here,), (here, "images"), (here, "images", label_file.stem), (here, label_file.stem))
        homes_above = (
            (here.parent, "images"),
            (here.parent.parent, "images", here.name),
            (here.parent, "images", here.name),
        )
        for below in dict.fromkeys((written.parent, PurePosixPath())):
            for home in filter(None, (_in_any_case(*parts) for parts in (*homes, *homes_above))):
                found = self._listing(home / below).get(stem.lower(), [])
                found = [image for image in found if image.name == written.name] or found
                if len(found) > 1:
                    raise BadRow(f"its image could be {found[0]} or {found[1]}")
                if found:
                    self._watch(found[0])
                    self.used.add(found[0])
                    return found[0]
        return None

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


def find_labelled(source: Path, watch: Watch) -> Iterator[Labelled | LeftOut]:
    files, finder = list(files_below(source, watch)) if source.is_dir() else [source], ImageFinder(watch)
    if not (label_files := [file for file in files if file.suffix.lower() in _LABEL_SUFFIXES]):
        raise DataError(f"{source} has no labels. Give a JSON file, or a folder with JSON or npz files")
    present = set(label_files)
    for file in label_files:
        watch(file)
        plain_copy = file.with_name(re.sub(r"_[123](_label\.npz)$", r"_0\1", file.name))
        try:
            for found in _read(file, finder):
                if isinstance(found, Labelled) and plain_copy != file and plain_copy in present:
                    found = LeftOut(found.place, "a flipped copy; training flips images itself", malformed=False)
                yield found
        except UserError as error:
            yield LeftOut.from_error(error, str(file))
    if all(len(label_files) > 1 or image.parent == label_files[0].parent for image in finder.used):
        for image in filter(images.is_image, files):
            if image not in finder.used:
                yield LeftOut(str(image), "no label names this image", malformed=False)


def _read(file: Path, finder: ImageFinder) -> Iterator[Labelled | LeftOut]:
    is_npz, own_name = file.suffix.lower() == ".npz", re.sub("(?i)_label$", "", file.stem)
    empty = True
    for record in [tables.Record(str(file), {})] if is_npz else tables.read_json(file):
        empty = False
        if isinstance(record, LeftOut):
            yield record
            continue
        try:
            labels = from_npz(file) if is_npz else from_record(record.fields)
            image = finder.find(labels.image_name, file) if labels.image_name else None
            if not image and (not labels.image_name or "shapes" in record.fields):  # LabelMe's files get renamed
                image = finder.find(file.stem, file) or finder.find(own_name, file)
            if not image and not labels.embedded_image:
                raise BadRow(f"there is no image {labels.image_name or own_name} beside it, or in images/")
            yield Labelled(record.place, image or file, replace(labels, embedded_image=None) if image else labels)
        except BadRow as error:
            yield LeftOut(record.place, str(error))
    if empty:
        yield LeftOut(str(file), "it holds no record")
