"""The options of LLaMA-Factory, ms-swift and transformers' Trainer; --rope_scaling; the 8-bit Adam."""

import json
import shlex

import pytest
import torch
import yaml
from safetensors.torch import load_file

from scripts import train_llm, train_preference
from tests.launching import LLM, PREFERENCE, assert_layout, run
from tests.promises import assert_survives_a_kill
from tests.tiny_llms import make_tokenizer, padded_batch, reload, save_model, uneven_chats, write_rows
from training.command_line import read_given
from trainyard.errors import UserError

pytestmark = pytest.mark.slow

FACTORY = {
    "trust_remote_code": True, "do_train": True, "dataset": "mine", "template": "qwen", "cutoff_len": 256,
    "max_samples": 6, "overwrite_cache": True, "preprocessing_num_workers": 1, "dataloader_num_workers": 0,
    "logging_steps": 10, "save_steps": 500, "plot_loss": True, "overwrite_output_dir": True, "save_only_model": False,
    "report_to": "none", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 1.0e-4,
    "num_train_epochs": 3.0, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1, "bf16": True,
    "ddp_timeout": 180000000, "resume_from_checkpoint": None, "val_size": 0.2, "per_device_eval_batch_size": 1,
    "eval_strategy": "steps", "eval_steps": 500,
}  # fmt: skip
FACTORY_LORA = {"finetuning_type": "lora", "lora_rank": 4, "lora_target": "all"}
SWIFT = {
    "torch_dtype": "bfloat16", "num_train_epochs": 1, "per_device_train_batch_size": 1, "learning_rate": "1e-4",
    "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2, "eval_steps": 50, "save_steps": 50,
    "save_total_limit": 2, "logging_steps": 5, "max_length": 256, "warmup_ratio": 0.05, "dataset_num_proc": 1,
    "report_to": "none",
}  # fmt: skip
SWIFT_LORA = {"train_type": "lora", "lora_rank": 8, "lora_alpha": 32, "target_modules": "all-linear"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    save_model(folder / "model")
    write_rows(folder / "sft.jsonl", uneven_chats())
    write_rows(folder / "pt.jsonl", [{"text": f"the train leaves {number}"} for number in range(9)])
    write_rows(
        folder / "dpo.jsonl", [{"prompt": f"at {number}?", "chosen": "yes", "rejected": "no"} for number in range(9)]
    )
    write_rows(
        folder / "own.jsonl", [{"frage": f"at {number}?", "gut": "yes", "schlecht": "no"} for number in range(9)]
    )
    return folder


@pytest.mark.parametrize(
    ("script", "entry", "keys"),
    [
        (LLM, {"file_name": "sft.jsonl", "formatting": "sharegpt", "tags": {"role_tag": "role"}}, FACTORY_LORA),
        (
            LLM,
            {"file_name": "own.jsonl", "columns": {"prompt": "frage", "response": "gut"}},
            {"finetuning_type": "full", "deepspeed": "examples/deepspeed/ds_z3_config.json"},
        ),
        (LLM, {"file_name": "own.jsonl", "columns": {"prompt": "frage"}}, {"stage": "pt", **FACTORY_LORA}),
        (
            PREFERENCE,
            {"file_name": "own.jsonl", "columns": {"prompt": "frage", "chosen": "gut", "rejected": "schlecht"}},
            {"stage": "dpo", "pref_beta": 0.2, "pref_loss": "sigmoid", **FACTORY_LORA},
        ),
    ],
    ids=["lora", "full", "pt", "dpo"],
)
def test_a_config_of_llama_factory_takes_a_step(script, entry, keys, home, tmp_path):
    (tmp_path / "dataset_info.json").write_text(
        json.dumps({"mine": {**entry, "file_name": str(home / entry["file_name"])}})
    )
    config = {"model_name_or_path": "gone/model", "stage": "sft", "dataset_dir": str(tmp_path), **FACTORY, **keys}
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(config))
    result = run(script, tmp_path / "run", config=tmp_path / "theirs.yaml", model=home / "model", max_steps=1)
    assert_layout(result, 1, 3 if "deepspeed" in keys else None, "bf16")
    assert result.status["step"] == 1 and result.report["train"]["rows_read"] + result.report["eval"]["rows_read"] == 6
    assert "cutoff_len -> --max_length 256" in result.console and "--truncation_strategy right" in result.console
    assert ("--lora_alpha 8" in result.console) == ("lora_rank" in keys)
    stored = yaml.safe_load((result.path / "config.yaml").read_text())
    assert (stored["global_batch_size"], stored.get("beta", 0.2)) == (2, 0.2)


@pytest.mark.parametrize(
    ("script", "data", "keys"),
    [
        (LLM, "sft", {**SWIFT_LORA, "system": "Be brief.", "model_author": "swift", "model_name": "swift-robot"}),
        (LLM, "sft", {"tuner_type": "full", "split_dataset_ratio": 0.2, "save_only_model": True}),
        (LLM, "pt", {"train_type": "full", "packing": True, "streaming": True, "attn_impl": "flash_attn"}),
        (PREFERENCE, "dpo", {"rlhf_type": "dpo", "rpo_alpha": 0.1, **SWIFT_LORA}),
    ],
    ids=["lora", "full", "pt", "dpo"],
)
def test_a_command_of_ms_swift_takes_a_step(script, data, keys, home, tmp_path):
    result = run(script, tmp_path, model=home / "model", dataset=home / f"{data}.jsonl", max_steps=1, **SWIFT, **keys)
    assert result.status["step"] == 1 and len(result.report["sources"]) == 1
    assert "--weight_decay 0.1 --adam_beta2 0.95" in result.console


def given(line, options=train_llm.Options):
    return read_given(options, shlex.split(line))


def test_the_names_of_training_arguments():
    line = (
        "--model_name_or_path a/b --bf16 --do_train --eval_strategy no --eval_steps 9 --warmup_steps 0.1 --max_steps -1"
    )
    expected = {"model": "a/b", "precision": "bf16", "eval_steps": 0, "warmup_ratio": 0.1, "optim": "adamw_8bit"}
    assert given(f"{line} --optim paged_adamw_8bit --label_smoothing_factor 0") == expected
    simpo = given("--stage dpo --pref_loss simpo --pref_beta 2.5 --cutoff_len 99", train_preference.Options)
    assert (simpo["method"], simpo["beta"], simpo["simpo_gamma"]) == ("simpo", 2.5, 0.5)


def test_the_record_of_an_ms_swift_run(tmp_path):
    record = {
        "model": "a/b", "model_meta": "ModelMeta()", "dataset": ["a.jsonl", "swift/self-cognition#50"],
        "model_name": ["Bot"], "model_author": ["Us"], "val_dataset": [], "tuner_type": "full", "lora_dropout": 0.05,
        "lora_alpha": 32.0, "vera_rank": 256, "galore_rank": 128, "eval_steps": 50.0, "warmup_ratio": 0.05,
        "warmup_steps": 0, "output_dir": "/their/run", "use_swift_lora": False, "vllm_max_lora_rank": 16, "bf16": True,
        "deepspeed": {"zero_optimization": {"stage": 2}}, "columns": {"frage": "query"}, "max_steps": -1,
    }  # fmt: skip
    (tmp_path / "args.json").write_text(json.dumps(record, indent="\t"))
    options = given(f"--config {tmp_path}/args.json --global_batch_size 8")
    assert {"output_dir", "lora_dropout", "galore_rank", "per_device_train_batch_size"}.isdisjoint(options)
    chosen = [
        options[name] for name in ("train_data", "self_cognition_rows", "eval_steps", "deepspeed", "warmup_ratio")
    ]
    assert chosen == [["a.jsonl"], 50, 50, "zero2", 0.05]
    own = given(f"--config {tmp_path}/args.json --output_dir mine --torch_compile false")
    assert (own["output_dir"], own["torch_compile"]) == ("mine", False)


def test_all_that_cannot_be_honoured_comes_in_one_message():
    line = "--stage dpo --finetuning_type freeze --use_badam --hub_token hf_secret --rope_scaling dynamic --lora_rnak 2"
    with pytest.raises(UserError) as caught:
        given(f"{line} --dataset mine --dataset_dir nowhere")
    reasons = dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])
    assert len(reasons) == 7 and "hf_secret" not in str(caught.value)
    assert "train_preference.py" in reasons["stage"] and "--lora_rank" in reasons["lora_rnak"]
    assert "full, lora" in reasons["finetuning_type"] and "dataset_info.json" in reasons["dataset"]


def test_the_template_of_another_family_is_refused(home, tmp_path):
    options = {"model": home / "model", "train_data": home / "sft.jsonl", "template": "llama3"}
    assert "has another template" in run(LLM, tmp_path, expect=2, **options).console


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "model_name_or_path: a/b\nbf16: true\nbf16: false", "yaml:3: bf16 is set twice, here and on line 2"),
        ("json", '{"cutoff_len": 8, "cutoff_len": 9}', "json: cutoff_len is set twice"),
        ("yaml", "cutoff_len: 8\n[a, b]: 1", "yaml:2: a key must be"),
        ("yaml", "adapter_name_or_path: ','", "adapter_name_or_path: it names no adapter"),
        ("yaml", "bf16: true\ndeepspeed: {zero_optimization: 3}", "deepspeed: its zero_optimization must be"),
        ("yaml", "bf16: true\ndeepspeed: {zero_optimization: {offload_optimizer: cpu}}", "its offload_optimizer must"),
    ],
)
def test_a_faulty_config_is_explained(suffix, text, message, tmp_path):
    (tmp_path / f"theirs.{suffix}").write_text(text)
    with pytest.raises(UserError, match=message):
        given(f"--config {tmp_path}/theirs.{suffix}")


def test_cuts_that_nobody_asked_for_stop_the_run(home, tmp_path):
    options = {"model": home / "model", "train_data": home / "sft.jsonl", "cutoff_len": 30, "prepare_only": True}
    assert "would be cut" in run(LLM, tmp_path, expect=2, **options).console
    assert "max_cut_share" not in given("--cutoff_len 30 --truncation_strategy right")


@pytest.mark.parametrize("method", ["linear", "yarn", "llama3"])
def test_a_stretched_model_is_exported_as_it_was_trained(method, home, tmp_path):
    base = save_model(tmp_path / "base", max_position_embeddings=64)
    data = {"train_data": home / "sft.jsonl", "eval_data": home / "sft.jsonl", "max_steps": 1, "report_to": "none"}
    result = run(
        LLM, tmp_path / "run", model=base, rope_scaling=method, max_length=250, train_on_eval_data=True, **data
    )
    model = reload(result.path / "final")
    assert (model.config.rope_parameters["factor"], model.config.max_position_embeddings) == (4, 256)
    with torch.no_grad():
        batch = padded_batch(make_tokenizer(), uneven_chats())
        assert result.series("eval_loss")[1] == pytest.approx(model(**batch).loss.item(), rel=2e-5)
        assert result.series("eval_loss")[0] != pytest.approx(reload(base)(**batch).loss.item(), rel=2e-5)


def test_the_8_bit_adam_resumes_exactly_and_follows_adamw(home, tmp_path):
    steps = {"max_steps": 6, "global_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 1, "report_to": "none"}
    settings = {"model": home / "model", "train_type": "full", "train_data": home / "sft.jsonl", **steps}
    small = assert_survives_a_kill(LLM, tmp_path, optim="adamw_8bit", ranks=2, **settings)
    assert_layout(small, 2, None)
    assert small.series("loss") == pytest.approx(
        run(LLM, tmp_path / "alone", optim="adamw_8bit", **settings).series("loss"), rel=1e-4
    )
    assert small.series("loss") == pytest.approx(run(LLM, tmp_path / "plain", **settings).series("loss"), rel=1e-2)
    stored = [tensor for file in small.path.glob("checkpoint-6/optimizer-*") for tensor in load_file(file).values()]
    assert torch.uint8 in {tensor.dtype for tensor in stored}
    assert (
        "DeepSpeed" in run(LLM, tmp_path / "zero", optim="adamw_8bit", deepspeed="zero2", expect=2, **settings).console
    )
