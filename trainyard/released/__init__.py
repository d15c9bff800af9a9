"""Keeps the names of earlier releases working. Nothing else in the project uses the files in this folder.

The folder mirrors the packages. If `training/step.py` once had a name that it has no more, then
`released/training/step.py` imports or defines that name. If a whole module is gone, its file here takes its place.
A package switches this on by importing `trainyard.released`. A file here is loaded only when an old name is asked for.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trainyard.shipped import ROOT

_FOLDER = Path(__file__).parent
_MIRRORED_PACKAGES = {path.name for path in _FOLDER.iterdir()}


class _WithReleasedNames(SourceFileLoader):
    """Loads a module as usual, and has it look in its mirror for the names that it lacks."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)

        def find_released(name: str) -> Any:
            if not name.startswith("_"):
                mirror = importlib.import_module(f"{__name__}.{module.__name__}")
                if hasattr(mirror, name):
                    return getattr(mirror, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find_released


class _MirrorFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is None or name.partition(".")[0] not in _MIRRORED_PACKAGES:
            return None
        mirror = _mirror_of(name)
        if mirror is None or not _is_our_package(name.rpartition(".")[0], path):
            return None
        spec = PathFinder.find_spec(name, path)
        # A folder that holds only stale bytecode is found too, but without an origin.
        if spec is None or spec.origin is None:
            return importlib.util.spec_from_file_location(name, mirror)
        spec.loader = _WithReleasedNames(name, spec.origin)
        return spec


def _is_our_package(package: str, path: Sequence[str]) -> bool:
    """A program that imports Trainyard may have a `training` or `modeling` of its own."""
    if package.partition(".")[0] == "trainyard":
        return True
    ours = [root.joinpath(*package.split(".")).resolve() for root in (ROOT, _FOLDER)]
    return any(Path(folder).resolve() in ours for folder in path)


def _mirror_of(module_name: str) -> Path | None:
    stem = _FOLDER.joinpath(*module_name.split("."))
    for file in (stem.with_suffix(".py"), stem / "__init__.py"):
        if file.is_file():
            return file
    return None


sys.meta_path.insert(0, _MirrorFinder())
