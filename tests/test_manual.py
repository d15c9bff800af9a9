"""The manual's examples run as they are printed, and do what it says."""

import re

import pytest
import torch

from tests.launching import ROOT, assert_layout, assert_same_run, run

pytestmark = pytest.mark.slow

SHORT = {"max_steps": 3, "logging_steps": 1, "hidden_size": 32, "num_hidden_layers": 1, "report_to": "none"}
SHORT["learning_rate"] = 0.05  # A new model is nearly uniform, and its own reference. It must get away from there.
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def script_with_diff(heading, folder):
    """Applies the diff under a heading of docs/change-a-loss.md to a copy of its script."""
    section = (ROOT / "docs/change-a-loss.md").read_text().split(f"## {heading}\n")[1]
    name, diff = re.search(r"```diff\n--- (\S+)\n(.*?)```", section, re.DOTALL).groups()
    text = (ROOT / name).read_text()
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] in " -")
        after = "".join(line[1:] for line in lines if line[0] in " +")
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    copy = folder / "edited.py"
    copy.write_text(text)
    return copy


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return run(ROOT / "scripts/train_llm.py", tmp_path_factory.mktemp("unedited"), **SHORT)


def test_an_edited_loss_changes_the_weights(unedited, tmp_path):
    edited = run(script_with_diff("Edit the expression", tmp_path), tmp_path / "run", **SHORT)
    assert edited.series("loss")[1] < unedited.series("loss")[1]
    for name, weight in unedited.weights.items():
        assert not torch.equal(edited.weights[name], weight), name


def test_an_added_term_is_optimised_on_any_layout(unedited, zero3_without_reuse, tmp_path):
    script = script_with_diff("Add a term", tmp_path)
    edited = run(script, tmp_path / "run", uniform_weight=0.5, **SHORT)
    assert edited.series("loss")[1] == pytest.approx(unedited.series("loss")[1] + edited.series("uniform_loss")[1])
    assert not torch.allclose(edited.weights["model.norm.weight"], unedited.weights["model.norm.weight"], atol=1e-3)
    sharded = run(script, tmp_path / "sharded", uniform_weight=0.5, ranks=2, deepspeed=zero3_without_reuse, **SHORT)
    assert_layout(sharded, 2, 3)
    for name in ("loss", "uniform_loss", "grad_norm"):
        assert sharded.series(name) == pytest.approx(edited.series(name), rel=1e-4)


def test_an_added_method_is_dpo_until_its_penalty_acts(tmp_path):
    script = script_with_diff("Add a preference method", tmp_path)
    dpo = run(script, tmp_path / "dpo", method="dpo", **SHORT)
    assert_same_run(run(script, tmp_path / "without", method="dpop", dpop_lambda=0, **SHORT), dpo)
    assert run(script, tmp_path / "with", method="dpop", **SHORT).series("loss")[2] > dpo.series("loss")[3]


def test_the_classifier_learns_and_names_a_bad_row(tmp_path):
    script = ROOT / "examples/train_classifier.py"
    result = run(script, tmp_path / "run", train_data=ROOT / "examples/notices.jsonl", report_to="none")
    assert result.series("eval_accuracy")[result.status["step"]] == 1

    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "Fine.", "label": 0}\n{"text": "No label."}\n')
    assert "rows.jsonl:2" in run(script, tmp_path / "bad", train_data=rows, expect=2).console


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.fast
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
