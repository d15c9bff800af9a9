"""train_llm.py and generate_text.py, end to end."""

import json
import os
import sys
from functools import partial

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hub_stand_in import DatasetHub, use_hub
from tests.launching import GENERATE, LLM, ROOT, assert_layout, assert_same_run, run
from tests.tiny_llms import chat, make_model, make_tokenizer, padded_batch, save_model, uneven_chats, write_rows

pytestmark = pytest.mark.slow

QUIET = {"report_to": "none", "logging_steps": 1}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", uneven_chats())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral", "bloom"])
def test_the_first_step_logs_what_transformers_computes(architecture, rows, tmp_path):
    start, reference = save_model(tmp_path / "model", architecture), make_model(architecture)
    options = {"train_type": "full", "global_batch_size": 11, "max_steps": 1, "eval_ratio": 0}
    result = run(LLM, tmp_path / "run", model=start, train_data=rows, **options, **QUIET)
    with_experts = {"output_router_logits": True} if architecture == "mixtral" else {}
    output = reference(**padded_batch(AutoTokenizer.from_pretrained(start), uneven_chats()), **with_experts)
    output.loss.backward()
    assert result.series("loss")[1] == pytest.approx(output.loss.item(), rel=1e-5)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    assert result.series("grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)
    assert result.series("router_loss") == (pytest.approx({1: 0.1 * output.aux_loss.item()}) if with_experts else {})
    assert ("Rows cannot be packed" in result.console) == (architecture == "bloom")


@pytest.mark.parametrize(
    ("architecture", "train_type"), [("bloom", "full"), ("mixtral", "full"), ("mixtral", "lora"), ("gpt2", "lora")]
)
def test_other_architectures_under_zero3(architecture, train_type, rows, zero3_without_reuse, tmp_path):
    options = {
        "model": save_model(tmp_path / "model", architecture),
        "train_data": rows,
        "eval_data": rows,
        "train_on_eval_data": True,
        **QUIET,
    }
    options.update(train_type=train_type, global_batch_size=5, max_steps=3, merge_lora=train_type == "lora")
    options.update(router_aux_loss_coef=0, learning_rate=1e-3, adam_epsilon=1e-5, gradient_checkpointing=True)
    sharded = run(LLM, tmp_path / "sharded", ranks=2, deepspeed=zero3_without_reuse, **options)
    assert_layout(sharded, 2, 3)
    assert_same_run(sharded, run(LLM, tmp_path / "plain", **options), 1e-4)
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "sharded/final")(
        **padded_batch(make_tokenizer(), uneven_chats())
    ).loss
    assert sharded.series("eval_loss")[3] == pytest.approx(loss.item(), rel=1e-5)


def forbid_loading_weights_off_rank_0(rank):
    if rank:
        AutoModelForCausalLM.from_pretrained = None


@pytest.mark.parametrize(("deepspeed", "train_type"), [("zero3", "full"), ("zero3_offload", "lora"), (None, "lora")])
def test_bf16_trains_and_only_rank_0_loads_weights_under_zero3(deepspeed, train_type, model, rows, tmp_path):
    options = {
        "model": model,
        "train_data": rows,
        "eval_data": rows,
        "train_on_eval_data": True,
        "max_steps": 4,
        "learning_rate": 3e-3,
        **QUIET,
    }
    guard = forbid_loading_weights_off_rank_0 if deepspeed else None
    result = run(
        LLM, tmp_path, ranks=2, before=guard, deepspeed=deepspeed, precision="bf16", train_type=train_type, **options
    )
    assert_layout(result, 2, 3 if deepspeed else None, "bf16")
    losses, exact = result.series("eval_loss"), make_model()(**padded_batch(make_tokenizer(), uneven_chats())).loss
    assert losses[4] < losses[0] == pytest.approx(exact.item(), rel=0.01)
    assert {tensor.dtype for tensor in result.weights.values()} == {
        torch.bfloat16 if train_type == "full" else torch.float32
    }


def test_pretraining_scores_each_window_alone(model, tmp_path):
    texts = ["the train leaves at noon " * 9, "track nine"]
    (tmp_path / "text.txt").write_text("\n".join(texts))
    result = run(
        LLM,
        tmp_path / "run",
        model=model,
        stage="pt",
        eval_only=True,
        eval_data=tmp_path / "text.txt",
        train_on_eval_data=True,
        max_length=16,
        **QUIET,
    )
    tokenizer, reference, losses = make_tokenizer(), make_model(), []
    for tokens in (torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id]) for text in texts):
        for window in (tokens[start : start + 16] for start in range(0, len(tokens) - 1, 15)):
            losses.append(
                torch.nn.functional.cross_entropy(reference(window[None]).logits[0, :-1], window[1:], reduction="none")
            )
    assert len(losses) > 3 and result.series("eval_loss")[0] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_a_base_model_continues_text_after_pretraining_from_scratch(tmp_path):
    start = save_model(tmp_path / "model")
    (start / "chat_template.jinja").unlink()
    (start / "model.safetensors").unlink()
    (start / "generation_config.json").write_text('{"top_k": 20}')  # which transformers loads, but will not save
    (tmp_path / "text.txt").write_text("one two three four")
    options = {"stage": "pt", "from_scratch": True, "max_steps": 60, "learning_rate": 1e-2, **QUIET}
    run(LLM, tmp_path / "run", model=start, train_data=tmp_path / "text.txt", **options)
    assert run(GENERATE, model=tmp_path / "run/final", prompt="one two").console == " three four\n"


def type_lines(path, _rank):
    sys.stdin = path.open()


def test_a_new_model_learns_to_answer_and_stop_and_carries_its_template(tmp_path):
    system = 'It\'s {{ a }} "station"'
    talks = [chat("Red?", "One.", "Blue?", "Two."), chat("Blue?", "Who asks?")]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": talk} for talk in talks])
    options = {"hidden_size": 32, "num_hidden_layers": 2, "max_steps": 120, "learning_rate": 1e-2, "eval_ratio": 0}
    result = run(LLM, tmp_path / "run", train_data=data, system=system, report_to="none", **options)
    assert "Assistant:\n«One.<|end|>»" in result.console and "Chat template: plain" in result.console

    final, typed = tmp_path / "run/final", tmp_path / "typed.txt"
    assert run(GENERATE, model=final, prompt="Blue?", output=tmp_path / "answer.txt").console == "Who asks?\n"
    assert (tmp_path / "answer.txt").read_text() == "Who asks?\n"
    assert "exists" in run(GENERATE, model=final, prompt="Red?", output=tmp_path / "answer.txt", expect=2).console
    typed.write_text("Red?\n\nBlue?\n")
    assert run(GENERATE, model=final, before=partial(type_lines, typed)).console == "One.\nTwo.\n"

    tokenizer = AutoTokenizer.from_pretrained(final)
    prompt = tokenizer.apply_chat_template(chat("Red?"), add_generation_prompt=True, return_tensors="pt")
    text = tokenizer.decode(AutoModelForCausalLM.from_pretrained(final).generate(**prompt, max_new_tokens=20)[0])
    assert text == f"System:\n{system}\n\nUser:\nRed?\n\nAssistant:\nOne.<|end|>"


@pytest.mark.parametrize("identity", [{}, {"model_name": "Pip", "model_author": "Railway Labs"}])
def test_built_in_data_is_prepared_without_a_warning(identity, tmp_path):
    assert run(LLM, tmp_path, prepare_only=True, **identity).report["warnings"] == []


@pytest.mark.fast
def test_the_built_in_sample_and_the_stored_config(tmp_path):
    first = run(
        LLM,
        tmp_path / "first",
        max_steps=3,
        model_name="007",
        model_author=["甲", "A B"],
        train_data=f"{os.path.relpath(ROOT)}/data_prep/samples/*.jsonl#9",
        **QUIET,
    )
    config = yaml.safe_load((tmp_path / "first/config.yaml").read_text())
    assert config["model_name"] == ["007"] and config["train_data"][0].startswith("/")
    assert_same_run(run(LLM, tmp_path / "again", config=tmp_path / "first/config.yaml"), first)
    assert run(LLM, tmp_path / "demo", max_steps=1, **QUIET).report["train"]["rows_kept"] == 137


@pytest.mark.parametrize("recipe", ["lora", "full", "pretrain", "lora_7b", "full_7b"])
def test_recipes(recipe, model, rows, tmp_path):
    assert run(LLM, tmp_path, config=f"llm/{recipe}", model=model, train_data=rows, max_steps=1, **QUIET).series("loss")


def test_hub_data_sets(model, rows, tmp_path):
    held_out = json.dumps({"messages": chat("a", "b")}) + "\n" + json.dumps({"messages": chat("c")})
    hub = DatasetHub({"train.jsonl": rows.read_bytes(), "test.jsonl": held_out.encode()})
    options = {"model": model, "prepare_only": True, "before": partial(use_hub, hub.url), "on_bad_rows": "skip"}
    report = run(LLM, tmp_path, train_data="team/chats#4", eval_data="hf::team/chats", **options).report
    assert (report["train"]["rows_kept"], report["eval"]["left_out"][0]["place"]) == (4, "team/chats@test:2")
    assert "Add one of: @train, @test" in run(LLM, tmp_path, train_data="team/chats@dev", expect=2, **options).console
    assert "nor could the hub give it" in run(LLM, tmp_path, train_data="team/other", expect=2, **options).console
    hub.shutdown()


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


def bring_own_code(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    (folder / "mine.py").write_text("raise SystemExit('ran')")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_weight, "lacks 1 weight(s), such as model.norm.weight"),
        (bring_own_code, "add --trust_remote_code true"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be opened"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "vit"}'), "cannot be opened"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (
            lambda folder: (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "/gone"}'),
            "on /gone",
        ),
    ],
)
def test_a_damaged_model_is_explained(damage, message, rows, tmp_path):
    damage(save_model(tmp_path / "model"))
    assert message in run(LLM, tmp_path / "run", model=tmp_path / "model", train_data=rows, expect=2).console
