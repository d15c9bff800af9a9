"""Kernels, half precision and compiling on a card. These are too long for `make test`: run `make test-cuda`."""

import importlib.util

import pytest
import torch

from modeling import chunked_head, packed_attention
from modeling.token_scores import PlainSumGuess, score_tokens
from tests.launching import (
    COSYVOICE,
    ERNIE_SAT,
    GOLDEN,
    GRAPHDOC,
    GRPO,
    LINENET,
    LLM,
    PPO,
    PREFERENCE,
    ROWS,
    assert_layout,
    assert_same_run,
)
from tests.on_card import run_on_card as run
from tests.tiny_llms import save_model, uneven_chats, write_rows
from training import compiling
from training.checkpoints import background_save
from training.reports import mfu

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
SETTINGS = {"model": GOLDEN / "model", "train_data": ROWS, "eval_data": ROWS, "global_batch_size": 5, "max_steps": 10}
SETTINGS["train_on_eval_data"] = True


def train(folder, **options):
    return run(COSYVOICE, folder, learning_rate=1e-3, **SETTINGS, **options)


def language_settings(folder):
    rows = write_rows(folder / "rows.jsonl", [{**row, "rejected_response": "no"} for row in uneven_chats()])
    return {"model": save_model(folder / "model", "mistral", hidden_size=64), "train_data": rows, "max_steps": 3}


@pytest.mark.in_card_process
@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_attention_equals_attention_per_sequence(dtype, window):
    torch.manual_seed(0)
    packing = packed_attention.Packing.of([1, 200, 37], torch.device("cuda"))
    exact = [torch.randn(1, heads, 238, 64, device="cuda", requires_grad=True) for heads in (14, 2, 2)]
    if not packed_attention._has_flash_kernel(exact[0].to(dtype), 0.0):
        return  # this GPU has no flash kernel
    results = []
    for inputs in (exact, [tensor.to(dtype) for tensor in exact]):
        attended, _ = packed_attention.packed_attention(None, *inputs, None, packing=packing, sliding_window=window)
        results.append([attended.float(), *torch.autograd.grad(attended.float().square().sum(), exact)])
    for ours, plain in zip(*results, strict=True):
        assert torch.dist(ours, plain) < 0.02 * plain.norm()


@pytest.mark.in_card_process
@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_loss_in_bf16_follows_the_plain_formula(compiled):
    chunked_head._logits_per_chunk = lambda _: 40 * 1003
    torch.manual_seed(0)
    hidden, head = torch.randn(100, 64, device="cuda", requires_grad=True), torch.nn.Linear(64, 1003, device="cuda")
    targets = torch.randint(1003, (100,), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        scores = score_tokens(hidden, head.weight, head.bias, targets, compiled=compiled, guess=PlainSumGuess())
    loss = -scores.log_probs.sum()
    expected = torch.nn.functional.cross_entropy(head(hidden), targets, reduction="sum")
    results = ([value, *torch.autograd.grad(value, [hidden, *head.parameters()])] for value in (loss, expected))
    for ours, plain in zip(*results, strict=True):
        assert torch.dist(ours, plain) < 0.01 * plain.norm()


@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero2", 2), ("zero3_offload", 3)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_and_resumes_exactly(precision, deepspeed, stage, tmp_path):
    options = {"precision": precision, "deepspeed": deepspeed, "deterministic": True, "attention_dropout": 0.1}
    unbroken = train(tmp_path / "unbroken", **options)
    assert_layout(unbroken, 1, stage, precision)
    assert unbroken.series("eval_loss")[10] < unbroken.series("eval_loss")[0]
    train(tmp_path / "resumed", stop_at_step=4, **options)
    assert_same_run(train(tmp_path / "resumed", **options), unbroken)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (LLM, {"train_type": "full", "deepspeed": "zero3"}),
        (LLM, {"quant_bits": 4}),
        (PREFERENCE, {"method": "kto"}),
        (PREFERENCE, {"method": "rm", "deepspeed": "zero2"}),
        (GRPO, {"reward_funcs": "repetition", "max_completion_length": 9}),
        (PPO, {"reward_funcs": "length", "max_completion_length": 9, "deepspeed": "zero3"}),
    ],
)
def test_language_models_in_bf16_follow_fp32(script, options, tmp_path):
    settings = {**language_settings(tmp_path), **options}
    exact, half = (run(script, tmp_path / precision, precision=precision, **settings) for precision in ("fp32", "bf16"))
    assert half.series("loss") == pytest.approx(exact.series("loss"), rel=0.05, abs=0.05)


@pytest.mark.parametrize(
    ("script", "options", "faster"),
    [
        (COSYVOICE, SETTINGS, {"torch_compile": True}),
        (LLM, {"train_type": "full"}, {"torch_compile": True, "deepspeed": "zero2"}),
        (PREFERENCE, {"method": "dpo"}, {"torch_compile": True, "gradient_checkpointing": True}),
        (COSYVOICE, SETTINGS, {"torch_compile": True, "deepspeed": "zero3"}),
        (LLM, {"train_type": "lora"}, {"torch_compile": True, "deepspeed": "zero3", "gradient_checkpointing": True}),
        (LLM, {"train_type": "full"}, {"max_tokens_per_device": "auto", "deepspeed": "zero2"}),
        (LLM, {"train_type": "full"}, {"use_liger_kernel": True}),
    ],
)
def test_faster_kernels_follow_the_plain_ones(script, options, faster, tmp_path):
    if "use_liger_kernel" in faster and not (torch.cuda.is_available() and importlib.util.find_spec("liger_kernel")):
        pytest.skip("Liger needs its package, and a real GPU")
    settings = {**language_settings(tmp_path), "precision": "bf16", "logging_steps": 1, **options}
    plain, fast = run(script, tmp_path / "plain", **settings), run(script, tmp_path / "fast", **settings, **faster)
    for name in ("loss", "grad_norm"):
        assert fast.series(name) == pytest.approx(plain.series(name), rel=0.05)


def log_of(result):
    return (result.path / "logs/rank-0.log").read_text()


def count_20_steps_as_long(_rank):
    compiling.LEAST_STEPS = 20


@pytest.mark.parametrize("deepspeed", [None, "zero3"])
def test_a_long_run_compiles_by_default_follows_the_eager_one_and_resumes_exactly(deepspeed, tmp_path):
    settings = {**SETTINGS, "max_steps": 20, "max_tokens_per_device": "auto", "deterministic": True}
    settings |= {"deepspeed": deepspeed, "logging_steps": 5, "learning_rate": 1e-5, "before": count_20_steps_as_long}
    unbroken = run(COSYVOICE, tmp_path / "unbroken", **settings)
    assert "compiled_blocks" in unbroken.status["fast_paths"]
    if unbroken.is_simulated or mfu.peak_flops(torch.device("cuda"), "bf16"):
        assert 0 < unbroken.series("mfu")[20] < 1

    run(COSYVOICE, tmp_path / "resumed", stop_at_step=7, **settings)
    assert_same_run(run(COSYVOICE, tmp_path / "resumed", **settings), unbroken)
    eager = run(COSYVOICE, tmp_path / "eager", torch_compile=False, **settings)
    assert "Compiling" not in log_of(eager)
    assert unbroken.series("loss") == pytest.approx(eager.series("loss"), rel=0.02)


def test_a_background_save_holds_the_weights_of_its_own_step(tmp_path):
    settings = {"train_data": ROWS, "hidden_size": 512, "max_steps": 6, "save_steps": 2, "deterministic": True}
    unbroken = run(COSYVOICE, tmp_path / "unbroken", **settings)
    start = unbroken.path / "checkpoint-2"
    assert sum(path.stat().st_size for path in start.iterdir()) > background_save.LEAST_BYTES
    branch = run(COSYVOICE, tmp_path / "branch", resume_from_checkpoint=start, **settings)
    torch.testing.assert_close(branch.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (ERNIE_SAT, {"text_masking": True}),
        (GRAPHDOC, {"task": "pretrain", "backbone": "swin_t", "image_size": 128, "mvm_weight": 1, "lcl_weight": 1}),
        (LINENET, {"box_branch": True}),
    ],
)
@pytest.mark.parametrize(("precision", "deepspeed"), [("bf16", None), ("bf16", "zero3"), ("fp16", "zero2")])
def test_the_other_models_learn_their_samples_in_half_precision(script, options, precision, deepspeed, tmp_path):
    result = run(script, tmp_path, max_steps=30, precision=precision, deepspeed=deepspeed, **options)
    assert_layout(result, 1, deepspeed and int(deepspeed[-1]), precision)
    assert result.series("eval_loss")[30] < result.series("eval_loss")[0]
