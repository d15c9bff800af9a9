"""What an export keeps of its base, and export_model.py. `promises.py` exports the other models' checkpoints."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import trainyard
from tests.launching import COSYVOICE, EXPORT, GOLDEN, LLM, PPO, PREFERENCE, ROOT, ROWS, assert_layout, run
from tests.promises import assert_last_checkpoint_exports_as_final, assert_same_model, export
from tests.tiny_llms import chat, reload, save_model, save_model_with_vision, uneven_chats, write_rows
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

TRANSFORMERS4 = Path(sys.prefix, "transformers4")
TOKENS = torch.arange(3, 60)[None]
READ_WITH_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
results = []
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    results.append([prompt, tokenizer.encode(prompt), model(torch.arange(3, 60)[None]).logits[0, -1].tolist()])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The base is spelled as transformers 4 wrote it."""
    folder = tmp_path_factory.mktemp("tiny")
    model = save_model(folder / "model")
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    config.update(rope_theta=100000, torch_dtype=config.pop("dtype"), a_key_of_another_tool=1)
    (model / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((model / "tokenizer_config.json").read_text())
    tokenizer.update(
        tokenizer_class="PreTrainedTokenizerFast", chat_template=(model / "chat_template.jinja").read_text()
    )
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (model / "chat_template.jinja").unlink()
    rows = write_rows(folder / "rows.jsonl", uneven_chats())
    steps = {"global_batch_size": 4, "max_steps": 3, "learning_rate": 1e-2, "report_to": "none"}
    return {"model": model, "train_data": rows, "eval_data": rows, "train_on_eval_data": True, **steps}


@pytest.fixture(scope="module")
def full(settings, tmp_path_factory):
    every_step = {"save_steps": 1, "eval_steps": 1, "save_total_limit": 0}
    return run(LLM, tmp_path_factory.mktemp("full"), train_type="full", **every_step, **settings)


@pytest.fixture(scope="module")
def lora(settings, tmp_path_factory):
    return run(LLM, tmp_path_factory.mktemp("lora"), system="Be brief.", save_steps=1, **settings)


@pytest.mark.skipif(not TRANSFORMERS4.exists() and not os.environ.get("CI"), reason="`make test` installs it")
def test_transformers_4_reads_the_same_model(full, lora, settings, tmp_path):
    new = run(LLM, tmp_path / "new", hidden_size=16, max_steps=1, train_data=settings["train_data"])
    merged = export(lora.path / "final", output=tmp_path / "merged", merge_lora=True)
    folders = [full.path / "final", merged, new.path / "final"]
    command = [sys.executable, "-c", READ_WITH_VERSION_4, *folders]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": TRANSFORMERS4}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for folder, (prompt, tokens, logits) in zip(folders, json.loads(result.stdout), strict=True):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert prompt == tokenizer.apply_chat_template(chat("hi"), tokenize=False)
        assert ("Be brief." in prompt) == (folder == merged)
        assert tokens == tokenizer.encode(prompt)
        assert logits == pytest.approx(reload(folder)(TOKENS).logits[0, -1].tolist(), abs=1e-5)


def test_the_bases_config_and_tokenizer_files_are_kept(full, settings):
    final, base = full.path / "final", settings["model"]
    assert json.loads((final / "config.json").read_text()) == json.loads((base / "config.json").read_text())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (final / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_a_model_with_a_vision_tower_stays_whole(architecture, settings, tmp_path):
    base = save_model_with_vision(tmp_path / "base", architecture)
    settings = {**settings, "model": base, "max_steps": 2}
    whole = run(LLM, tmp_path / "full", train_type="full", **settings)
    adapted = run(LLM, tmp_path / "lora", **settings)
    merged = export(adapted.path / "checkpoint-2", output=tmp_path / "merged", merge_lora=True)
    before = load_file(base / "model.safetensors")
    for folder in (whole.path / "final", merged):
        after = load_file(folder / "model.safetensors")
        assert after.keys() == before.keys()
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        assert changed and all("language_model" in name or "lm_head" in name for name in changed)
        for name in ("config.json", "preprocessor_config.json"):
            assert json.loads((folder / name).read_text()) == json.loads((base / name).read_text())

    expected = AutoModelForImageTextToText.from_pretrained(merged)(TOKENS).logits
    on_base = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapted.path / "final")
    torch.testing.assert_close(on_base(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    ours = trainyard.load(adapted.path / "final").model
    torch.testing.assert_close(ours(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(AutoModelForImageTextToText.from_pretrained(base)(TOKENS).logits, expected, atol=1e-3)
    assert_last_checkpoint_exports_as_final(whole)
    assert_last_checkpoint_exports_as_final(adapted)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (LLM, {"train_type": "full", "ema_decay": 0.5, "ranks": 2, "deepspeed": "zero3"}),
        (LLM, {"init_weights": "pissa", "merge_lora": True, "export_dtype": "bf16", "ranks": 2, "deepspeed": "zero3"}),
        (LLM, {"train_type": "llamapro", "llamapro_num_new_blocks": 1}),
        (LLM, {"model": None, "hidden_size": 16, "freeze_parameters": "embed_tokens"}),
        (PREFERENCE, {"method": "rm"}),
        (PPO, {"max_completion_length": 3, "reward_funcs": "length"}),
    ],
    ids=["zero3", "merged pissa", "llamapro", "new and frozen", "reward model", "ppo"],
)
def test_a_checkpoints_export_is_the_final_of_its_step(script, options, settings, tmp_path):
    if script == PREFERENCE:
        pairs = [{"prompt": f"when {number}", "chosen": "noon", "rejected": "never"} for number in range(4)]
        options = {**options, **dict.fromkeys(("train_data", "eval_data"), write_rows(tmp_path / "pairs.jsonl", pairs))}
    result = run(script, tmp_path / "run", **{**settings, "max_steps": 2, **options})
    assert_layout(result, options.get("ranks", 1), 3 if "deepspeed" in options else None)
    assert_last_checkpoint_exports_as_final(result)


def test_an_adapter_that_is_trained_further_or_covered_by_another(lora, settings, tmp_path):
    for train_type in ("lora", "ia3"):
        on_top = {**settings, "model": lora.path / "final", "max_steps": 1}
        assert_last_checkpoint_exports_as_final(run(LLM, tmp_path / train_type, train_type=train_type, **on_top))


def test_an_earlier_checkpoint_needs_no_data(tmp_path):
    data = shutil.copy(ROWS, tmp_path)
    settings = {"model": GOLDEN / "model", "train_data": data, "lr_scheduler_type": "constant", "warmup_steps": 0}
    short = run(COSYVOICE, tmp_path / "short", max_steps=1, cache_dir=tmp_path / "cache", **settings)
    run(
        COSYVOICE,
        tmp_path / "long",
        max_steps=3,
        save_steps=1,
        stop_at_step=2,
        cache_dir=tmp_path / "cache",
        **settings,
    )
    Path(data).unlink()
    shutil.rmtree(tmp_path / "cache")
    run(EXPORT, model=tmp_path / "long/checkpoint-1", output=tmp_path / "my model")
    for folder in (tmp_path / "my model", short.path / "final"):
        (folder / "README.md").unlink()
    assert_same_model(tmp_path / "my model", short.path / "final")


def test_the_mean_of_checkpoints_of_exports_and_of_the_best(full, tmp_path):
    checkpoints = [full.path / f"checkpoint-{step}" for step in (1, 2, 3)]
    singles = [export(path, output=tmp_path / path.name) for path in checkpoints]
    weights = [load_file(folder / "model.safetensors") for folder in singles]

    def assert_is_mean(folder, indices):
        expected = {name: sum(weights[index][name] for index in indices) / len(indices) for name in weights[0]}
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected)

    assert_is_mean(export(*checkpoints, output=tmp_path / "of checkpoints"), [0, 1, 2])
    assert_is_mean(export(singles[0], checkpoints[2], output=tmp_path / "mixed"), [0, 2])
    losses = full.series("eval_loss")
    best = sorted((1, 2, 3), key=losses.get)[:2]
    assert_is_mean(export(full.path, output=tmp_path / "best", best=2), [step - 1 for step in best])
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "mixed").dtype == torch.float32


@pytest.mark.parametrize("source", ["final", "checkpoint-3"])
def test_another_dtype_and_a_merged_adapter(source, full, lora, tmp_path):
    halved = AutoModelForCausalLM.from_pretrained(export(full.path / source, output=tmp_path / "a", dtype="bf16"))
    assert halved.dtype == torch.bfloat16
    torch.testing.assert_close(halved.state_dict(), reload(full.path / "final").bfloat16().state_dict(), rtol=0, atol=0)
    merged = export(lora.path / source, output=tmp_path / "b", merge_lora=True)
    assert not (merged / "adapter_config.json").exists()
    torch.testing.assert_close(
        reload(merged)(TOKENS).logits, reload(lora.path / "final")(TOKENS).logits, atol=1e-4, rtol=0
    )


def test_a_checkpoint_is_evaluated_but_not_trained_from(full, settings, tmp_path):
    at_step_2 = {**settings, "model": full.path / "checkpoint-2"}
    evaluated = run(LLM, tmp_path / "a", eval_only=True, **at_step_2)
    assert evaluated.series("eval_loss")[0] == pytest.approx(full.series("eval_loss")[2], rel=1e-5)
    assert "export_model.py" in run(LLM, tmp_path / "b", expect=2, **at_step_2).console


def test_a_checkpoint_of_the_first_release_is_exported(tmp_path):
    stored = ROOT / "tests/stored/format-1/llm/galore/checkpoint-2"
    exported = load_file(export(stored, output=tmp_path / "model") / "model.safetensors")
    torch.testing.assert_close(exported, load_file(next(stored.glob("model-*"))), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template


def test_what_cannot_be_exported_is_named_and_nothing_is_lost(full, lora, settings, tmp_path):
    def refusal(*models, output=tmp_path / "out", **options):
        with pytest.raises(UserError) as caught:
            export(*models, output=output, **options)
        assert not (tmp_path / "out").exists()
        return str(caught.value)

    assert "--best" in refusal(full.path)
    assert "only 3 checkpoint(s)" in refusal(full.path, best=4)
    assert "different runs" in refusal(full.path / "checkpoint-3", lora.path / "checkpoint-3")
    assert "different models" in refusal(full.path / "final", lora.path / "final")
    copy = shutil.copytree(lora.path / "final", tmp_path / "copy")
    assert "within one run" in refusal(lora.path / "final", copy)
    assert "nothing to merge" in refusal(full.path / "final", merge_lora=True)
    assert "LineNet and GraphDoc" in refusal(full.path / "final", format="onnx")
    assert "being read" in refusal(full.path / "final", output=full.path, overwrite=True)
    assert "belongs to a run" in refusal(full.path / "checkpoint-1", output=full.path / "final", overwrite=True)
    for source in (lora.path / "final", lora.path / "checkpoint-3"):
        assert "read or needed" in refusal(source, output=settings["model"], overwrite=True)
    assert "run's folder" in refusal(shutil.copytree(full.path / "checkpoint-3", tmp_path / "alone"))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("keep")
    assert "not an earlier export" in refusal(full.path / "final", output=tmp_path / "notes", overwrite=True)

    damaged = shutil.copytree(full.path, tmp_path / "damaged")
    file = next(damaged.glob("checkpoint-3/model-*"))
    file.write_bytes(file.read_bytes()[:-2] + b"??")
    assert "checksum" in refusal(damaged / "checkpoint-3")


def test_a_base_that_has_changed_is_not_merged_into(settings, tmp_path):
    base = shutil.copytree(settings["model"], tmp_path / "base")
    result = run(LLM, tmp_path / "run", **{**settings, "model": base, "max_steps": 1})
    save_model(base, seed=1)
    with pytest.raises(UserError, match="has changed since the run"):
        export(result.path / "checkpoint-1", output=tmp_path / "out", merge_lora=True)
