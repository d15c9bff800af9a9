"""A program written against a release keeps working: every name, argument and flag of it is still there."""

import dataclasses
import importlib
import inspect
import json
from functools import cached_property

import pytest
import torch

from tests.launching import GOLDEN, ROOT, ROWS, run

STORED = ROOT / "tests/stored"
RELEASED = json.loads((STORED / "api-1.json").read_text())
Parameter = inspect.Parameter


def stored_model_and_data(name):
    folder = STORED / "format-1" / name
    return {"model": folder / "final", "train_data": folder / "data", "eval_data": folder / "data"}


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
    declared = [name for name, entry in members.items() if entry in ("field", "field with a default")]
    if not declared or not (dataclasses.is_dataclass(owner) or issubclass(owner, tuple)):
        return
    parameters = inspect.signature(owner).parameters
    positional = [name for name, each in parameters.items() if each.kind == Parameter.POSITIONAL_OR_KEYWORD]
    own = [name for name in positional if name in inspect.get_annotations(owner) or name in declared]
    inherited = {name for base in owner.__mro__[1:] for name in inspect.get_annotations(base)}
    expected = [name for name in declared if name in parameters and name not in inherited]
    if [name for name in own if name not in inherited][: len(expected)] != expected:
        yield f"had the fields {expected}, and now has {own}"
    for name, each in parameters.items():
        if (
            each.default is Parameter.empty
            and name not in inherited
            and members.get(name) not in ("field", "keyword field")
        ):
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


ONLINE = {"num_generations": 4, "global_batch_size": 4, "max_completion_length": 3}
SMALL = {"hidden_size": 32, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train_cosyvoice", {"model": GOLDEN / "model", "train_data": ROWS}),
        ("train_llm", SMALL),
        ("train_preference", {"method": "dpo", **SMALL}),
        ("train_preference", {"method": "kto", **SMALL}),
        ("train_grpo", {"num_iterations": 2, **ONLINE}),
        ("train_ppo", {"num_mini_batches": 2, **ONLINE}),
        ("train_ernie_sat", stored_model_and_data("ernie_sat")),
        ("train_graphdoc", stored_model_and_data("graphdoc")),
        ("train_linenet", stored_model_and_data("linenet")),
    ],
)
def test_a_released_script_runs_unchanged_and_trains_the_same_weights(name, options, tmp_path):
    options = {**options, "max_steps": 2, "logging_steps": 1, "report_to": "none"}
    released = run(STORED / f"scripts-1/{name}.py", tmp_path / "released", **options)
    current = run(ROOT / f"scripts/{name}.py", tmp_path / "current", **options)
    for metric in ("loss", "grad_norm", "eval_loss"):
        assert released.series(metric) == current.series(metric)
    torch.testing.assert_close(released.weights, current.weights, rtol=0, atol=0)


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
