"""Imports Trainyard's other packages into a program that may have its own `modeling` or `training`.

There, they are loaded as `_trainyard.modeling` and so on, and their imports of each other are redirected to those
names. The program's own packages and its `sys.path` stay as they are.
"""

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trainyard.shipped import ROOT

_PACKAGES = ("data_prep", "exporting", "inference", "llm_training", "modeling", "training")
_PRIVATE = "_trainyard"


def import_bundled(name: str) -> ModuleType:
    return importlib.import_module(_prefix() + name)


@cache
def _prefix() -> str:
    if all(map(_is_ours, _PACKAGES)):  # This is a checkout, or one of our own scripts.
        return ""
    spec = ModuleSpec(_PRIVATE, loader=None, is_package=True)
    spec.submodule_search_locations = [str(ROOT)]
    sys.modules[_PRIVATE] = importlib.util.module_from_spec(spec)
    sys.meta_path.insert(0, _PrivateFinder())
    return f"{_PRIVATE}."


def _is_ours(package: str) -> bool:
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else PathFinder.find_spec(package)
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == ROOT / package)


def _redirected_import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    package = name.partition(".")[0]
    if level or package not in _PACKAGES:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{_PRIVATE}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{_PRIVATE}.{package}"]


class _RedirectingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _redirected_import}
        super().exec_module(module)


class _PrivateFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{_PRIVATE}.") else None
        if spec and spec.origin:
            spec.loader = _RedirectingLoader(name, spec.origin)
        return spec
