"""Reports the files of a corpus folder that were not used."""

import os
from pathlib import Path

from data_prep.cache import Watch, ignore
from data_prep.data_warnings import warn
from data_prep.folders import files_below, warn_of_unused_files
from data_prep.speech.audio import Clip
from trainyard.errors import DataError


class FolderAccount:
    """A reader watches each file that it opens, so giving it this `watch` shows which files it has used."""

    def __init__(self, root: Path, watch: Watch) -> None:
        self._root = root
        self._watch = watch
        self._used: set[str] = set()

    def watch(self, path: Path) -> None:
        self._used.add(str(path))
        self._watch(path)

    def add_row(self, place: str, audio: Clip | None = None) -> None:
        self._used.add(file_of(place))
        if audio and isinstance(audio.source, Path):
            self._used.add(str(audio.source))

    def report(self) -> None:
        # A folder is watched only if data lies in it, since the others may hold a cache or logs that keep changing.
        for folder in sorted({os.path.dirname(file) for file in self._used}):  # noqa: PTH120
            if Path(folder).is_relative_to(self._root):
                self._watch(Path(folder))
        try:
            warn_of_unused_files(files_below(self._root, ignore), map(Path, self._used))
        except DataError as error:
            warn(self._root, f"a part of the folder could not be searched for unused files: {error}")


def file_of(place: str) -> str:
    file, _, line = place.rpartition(":")
    return file if file and line.isdecimal() else place
