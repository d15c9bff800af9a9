"""docs/python-names.md is a promise, and the scripts keep to it."""

import ast
import importlib
import re

import pytest

from tests.launching import ROOT

PACKAGES = {path.parent.name for path in ROOT.glob("*/__init__.py")}
ROWS = re.findall(r"(?m)^\| `([\w.]+)` \| (.*) \|$", (ROOT / "docs/python-names.md").read_text())
PROMISED = {(module, name) for module, names in ROWS for name in re.findall(r"`(\w+)`", names)}
MOST_MODULES = 12


def imports_of(script):
    """Each of our modules that the script imports, with a name from it or None."""
    found = set()
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom):
            found |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Import):
            found |= {(alias.name, None) for alias in node.names}
    return {(module, name) for module, name in found if module.partition(".")[0] in PACKAGES}


def test_every_promised_name_exists():
    assert ("training.task", "Task") in PROMISED
    assert [(module, name) for module, name in PROMISED if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize(
    "script", sorted([*ROOT.glob("scripts/train_*.py"), *ROOT.glob("examples/*.py")]), ids=lambda path: path.stem
)
def test_a_script_to_copy_imports_only_promised_names(script):
    assert imports_of(script) - PROMISED <= {("trainyard.quick_imports", None)}


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/*.py")), ids=lambda path: path.stem)
def test_a_script_imports_from_few_modules(script):
    modules = set()
    for module, name in imports_of(script):
        is_submodule = name and (ROOT / module.replace(".", "/") / f"{name}.py").exists()
        modules.add(f"{module}.{name}" if is_submodule else module)
    assert len(modules) <= MOST_MODULES
