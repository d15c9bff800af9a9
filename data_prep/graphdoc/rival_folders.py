"""Whether a picture and a label file of the same name belong together, judged by their folders."""

import re
from collections.abc import Iterable
from pathlib import Path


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
