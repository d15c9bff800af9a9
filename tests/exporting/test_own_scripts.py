"""The checkpoints of a user's own script: of a renamed copy, and of a new model."""

import pytest
import yaml

import trainyard
from tests.launching import COSYVOICE, LLM, PREFERENCE, ROOT, run
from tests.promises import assert_last_checkpoint_exports_as_final, export
from tests.tiny_llms import save_model, uneven_chats, write_rows
from trainyard.errors import UserError

pytestmark = pytest.mark.slow
CLASSIFIER = ROOT / "examples/train_classifier.py"
SHORT = {"max_steps": 1, "global_batch_size": 4, "eval_ratio": 0, "report_to": "none"}
OWN_OPTION = """
import dataclasses
import training.command_line


@dataclasses.dataclass
class Options(Options):
    focal_gamma: float = training.command_line.option(0.0, "An option of the copy")


if __name__ == "__main__":"""


def edited_copy(script, path, old, new):
    text = script.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))
    return path


def run_copy(script, path, **options):
    copy = edited_copy(script, path, 'if __name__ == "__main__":', OWN_OPTION)
    result = run(copy, path.parent / "run", focal_gamma=2, **SHORT, **options)
    assert yaml.safe_load((result.path / "config.yaml").read_text())["focal_gamma"] == 2
    assert_last_checkpoint_exports_as_final(result)
    return trainyard.load(result.path / "checkpoint-1")


@pytest.mark.parametrize(("script", "train_type"), [(LLM, "full"), (LLM, "lora"), (PREFERENCE, "lora")])
def test_a_copy_of_a_language_script(script, train_type, tmp_path):
    pairs = [{"prompt": f"when {number}", "chosen": "noon", "rejected": "never"} for number in range(4)]
    rows = write_rows(tmp_path / "rows.jsonl", uneven_chats() if script == LLM else pairs)
    base = save_model(tmp_path / "base")
    model = run_copy(script, tmp_path / "mine.py", model=base, train_data=rows, train_type=train_type)
    assert isinstance(model("when", max_new_tokens=2), str)


def test_a_copy_that_is_named_like_another_script(tmp_path):
    model = run_copy(COSYVOICE, tmp_path / "train_llm.py")
    assert isinstance(model, trainyard.SpeechSynthesizer)


def test_a_new_model_is_exported_once_it_has_a_kit(tmp_path):
    settings = {"train_data": ROOT / "examples/notices.jsonl", **SHORT}
    without_kit = run(CLASSIFIER, tmp_path / "without", **settings)
    with pytest.raises(UserError, match="give the Task an `export_kit`"):
        export(without_kit.path / "checkpoint-1", output=tmp_path / "out")

    kit = "export_kit=lambda folder: export({}, folder)"
    assert kit in (ROOT / "docs/add-a-model.md").read_text()
    copy = edited_copy(CLASSIFIER, tmp_path / "mine.py", "export=export,", f"export=export, {kit},")
    with_kit = run(copy, tmp_path / "with", **settings)
    assert_last_checkpoint_exports_as_final(with_kit)
    with pytest.raises(UserError, match=r"with/checkpoint-1 .* of a kind that Trainyard can run"):
        trainyard.load(with_kit.path / "checkpoint-1")
