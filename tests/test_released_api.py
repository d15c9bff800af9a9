"""A program written against a release keeps working: every name, argument and flag of it is still there."""

import dataclasses
import importlib
import inspect
import json
from functools import cached_property

import pytest

from tests.launching import ROOT

RELEASED = json.loads((ROOT / "tests/stored/api-1.json").read_text())
Parameter = inspect.Parameter


def breaks_in_signature(function, released):
    parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, each in parameters.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    if positional[: len(released["positional"])] != released["positional"]:
        yield f"took {released['positional']}, and now takes {positional}"
    for name in released["keywords"]:
        if name not in parameters and Parameter.VAR_KEYWORD not in kinds:
            yield f"no longer takes {name}"
    once_required = {*released["positional"], *released["keywords"]} - set(released["optional"])
    for name, each in parameters.items():
        is_required = each.default is Parameter.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_required and name not in once_required:
            yield f"now needs {name}"


def breaks_in_fields(owner, members):
    """The fields that a dataclass or a named tuple declared itself keep their order, and a new one has a default."""
    declared = [name for name, entry in members.items() if isinstance(entry, str) and entry.startswith("field")]
    if not declared or not (dataclasses.is_dataclass(owner) or issubclass(owner, tuple)):
        return
    parameters = inspect.signature(owner).parameters
    positional = [name for name, each in parameters.items() if each.kind == Parameter.POSITIONAL_OR_KEYWORD]
    if not positional:  # The class takes keywords only.
        declared = []
    own = [name for name in positional if name in inspect.get_annotations(owner) or name in declared]
    inherited = {name for base in owner.__mro__[1:] for name in inspect.get_annotations(base)}
    expected = [name for name in declared if name in parameters and name not in inherited]
    if [name for name in own if name not in inherited][: len(expected)] != expected:
        yield f"had the fields {expected}, and now has {own}"
    for name, each in parameters.items():
        if each.default is Parameter.empty and name not in inherited and members.get(name) != "field":
            yield f"now needs {name}"


def is_declared(owner, name):
    return inspect.isclass(owner) and any(name in inspect.get_annotations(base) for base in owner.__mro__)


def breaks(owner, names):
    for name, released in names.items():
        if not hasattr(owner, name):
            if not is_declared(owner, name):
                yield f"{name} is gone"
        elif isinstance(released, dict) and "members" in released:
            members = released["members"]
            yield from (f"{name}.{text}" for text in breaks(getattr(owner, name), members))
            yield from (f"{name} {text}" for text in breaks_in_fields(getattr(owner, name), members))
        elif isinstance(released, dict) and not isinstance(getattr(owner, name), property | cached_property):
            function = getattr(owner, name)
            yield from (
                f"{name} {text}" for text in breaks_in_signature(getattr(function, "__func__", function), released)
            )


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_and_argument_is_kept(module):
    assert list(breaks(importlib.import_module(module), RELEASED[module])) == []


def test_a_break_is_noticed():
    @dataclasses.dataclass
    class Changed:
        second: int
        first: int = 0

        def method(self, renamed, added):
            pass

    method = {"positional": ["self", "argument"], "keywords": ["keyword"], "optional": []}
    members = {"first": "field", "second": "field with a default", "lost": "value", "method": method}
    found = list(breaks(type("Module", (), {"Changed": Changed}), {"Changed": {"members": members}}))
    for expected in (
        "lost is gone",
        "no longer takes keyword",
        "needs added",
        "needs second",
        "had the fields",
        "took",
    ):
        assert any(expected in text for text in found), expected
