"""The layout does not change the result."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from tests import faults, toy_script
from tests.launching import COSYVOICE, GOLDEN, ROOT, TOY, assert_layout, assert_same_run, run
from training.batch_plan import BatchPlan
from training.step import seed_torch

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
CLIP = 0.5


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Very uneven lengths; 15 rows in sevens, so that an epoch ends on a step of one row; 5 rows to evaluate."""
    folder, generator = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name, lengths in {"train": [300, 2, 3, 150, *range(4, 48, 4)], "eval": [200, 2, 40, 7, 90]}.items():
        rows = [
            {
                "text": "Close the gate. " * (1 + length // 25),
                "speech_tokens": generator.integers(0, 50, length).tolist(),
            }
            for length in lengths
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "model": GOLDEN / "model",
        "train_data": folder / "train.jsonl",
        "eval_data": folder / "eval.jsonl",
        "global_batch_size": 7,
        "per_device_eval_batch_size": 2,
        "max_steps": 10,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": CLIP,
        "lsm_weight": 0.1,
        "logging_steps": 1,
        "eval_steps": 5,
        "report_to": "none",
    }


@pytest.fixture(scope="module")
def reference(settings, tmp_path_factory):
    result = run(COSYVOICE, tmp_path_factory.mktemp("reference"), **settings)
    assert_layout(result, 1, None)
    assert min(result.series("grad_norm").values()) > CLIP, "the clipping must bite"
    return result


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero2", 2), ("zero3", 3), ("strict", 3)])
def test_two_ranks_equal_one_process(
    deepspeed, stage, accumulation, settings, reference, zero3_without_reuse, tmp_path
):
    deepspeed = zero3_without_reuse if deepspeed == "strict" else deepspeed
    layout = {"ranks": 2, "deepspeed": deepspeed, "gradient_accumulation_steps": accumulation}
    extensions = tmp_path / "extensions"
    result = run(
        COSYVOICE, tmp_path / "run", environment={"TORCH_EXTENSIONS_DIR": str(extensions)}, **layout, **settings
    )
    assert_layout(result, 2, stage)
    assert_same_run(result, reference, TOLERANCE)
    assert not list(extensions.glob("*")), "DeepSpeed compiled something"


@pytest.mark.parametrize(
    ("ranks", "stage", "layout"),
    [
        (1, None, {"gradient_accumulation_steps": 3}),
        (1, None, {"max_tokens_per_device": 60, "dataloader_num_workers": 2, "gradient_checkpointing": True}),
        (1, 2, {"deepspeed": "zero2"}),
        (2, 2, {"deepspeed": "zero2_offload", "gradient_accumulation_steps": 3}),
        (2, 3, {"deepspeed": "zero3_offload", "gradient_accumulation_steps": 3}),
        (3, 3, {"deepspeed": "strict", "max_tokens_per_device": 60, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_other_layouts(ranks, stage, layout, settings, reference, zero3_without_reuse, tmp_path):
    if layout.get("deepspeed") == "strict":
        layout = {**layout, "deepspeed": zero3_without_reuse}
    result = run(COSYVOICE, tmp_path, ranks=ranks, **layout, **settings)
    assert_layout(result, ranks, stage)
    assert_same_run(result, reference, TOLERANCE)


def test_the_comparison_can_fail(settings, reference, tmp_path):
    unclipped = run(COSYVOICE, tmp_path, **{**settings, "max_grad_norm": 0})
    with pytest.raises(AssertionError):
        assert_same_run(unclipped, reference, TOLERANCE)


@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero2", 2), ("zero2_offload", 2), ("zero3", 3)])
def test_bf16_follows_fp32(deepspeed, stage, settings, reference, tmp_path):
    layout = {"ranks": 2, "deepspeed": deepspeed, "gradient_accumulation_steps": 3, "precision": "bf16"}
    result = run(COSYVOICE, tmp_path, **layout, **settings)
    assert_layout(result, 2, stage, "bf16")
    assert result.series("loss") != reference.series("loss")
    for name in ("loss", "eval_loss", "grad_norm"):
        assert result.series(name) == pytest.approx(reference.series(name), rel=0.05)
    assert {tensor.dtype for tensor in result.weights.values()} == {torch.float32}


def test_bf16_under_zero_does_not_round_the_starting_weights(settings, tmp_path):
    frozen = {**settings, "learning_rate": 0, "max_steps": 1}
    weights = run(COSYVOICE, tmp_path, ranks=2, deepspeed="zero3", precision="bf16", **frozen).weights
    original = torch.load(GOLDEN / "model/llm.pt", weights_only=True)
    assert all(torch.equal(tensor, original[name]) for name, tensor in weights.items())


@pytest.mark.parametrize("deepspeed", [None, "zero0", "zero2", "zero3"])
def test_fp16_overflows_are_not_failures_and_resume_exactly(deepspeed, tmp_path):
    settings = {"ranks": 2, "deepspeed": deepspeed, "precision": "fp16", "before": faults.allow_fp16, "max_steps": 14}
    settings["max_nonfinite_steps"] = 1
    unbroken = run(TOY, tmp_path / "unbroken", **settings)
    last = unbroken.records[-2]
    assert last["overflow_steps"] >= 1 and last["loss_scale"] < 2**16 and "skipped_steps" not in last
    assert unbroken.series("eval_loss")[14] < unbroken.series("eval_loss")[0]
    run(TOY, tmp_path / "resumed", stop_at_step=2, **settings)
    assert_same_run(run(TOY, tmp_path / "resumed", **settings), unbroken)


def plain_toy_training(steps):
    """The toy's training as one padded-free batch a step, with nothing of the core but its plan and seeds."""
    split = toy_script.make_split(13, 0)
    plan = BatchPlan(split.lengths, 42, size=5)
    seed_torch(42)
    model = toy_script.Toy()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim == 2], "weight_decay": 0.1},
        {"params": [parameter for parameter in trainable if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, amsgrad=True)
    losses, norms = {}, {}
    for step in range(1, steps + 1):
        epoch, examples = plan.examples(step)
        generators = [np.random.default_rng([42, epoch + 1, example]) for example in examples]
        with torch.no_grad():
            batch = toy_script.add_targets(model, toy_script.collate([split.rows[i] for i in examples], generators))
        sums = toy_script.compute_loss(model, batch)
        loss = sums["value_loss"] / len(batch["points"]) + 0.5 * sums["class_loss"] / batch["masked"].sum()
        optimizer.zero_grad()
        (loss + 0 * model.never_used.sum()).backward()
        losses[step], norms[step] = loss.item(), torch.nn.utils.clip_grad_norm_(trainable, 1.0).item()
        optimizer.step()
    return losses, norms, model.state_dict()


TOY_SETTINGS = {"max_steps": 8, "weight_decay": 0.1, "amsgrad": True, "lr_scheduler_type": "constant"}


@pytest.fixture(scope="module")
def toy_reference(tmp_path_factory):
    return run(TOY, tmp_path_factory.mktemp("toy"), **TOY_SETTINGS)


@pytest.mark.parametrize(
    ("deepspeed", "stage"), [(None, None), ("zero0", 0), ("zero1", 1), ("zero2", 2), ("strict", 3)]
)
def test_several_terms_and_an_unused_parameter_follow_a_plain_loop(
    deepspeed, stage, toy_reference, zero3_without_reuse, tmp_path
):
    deepspeed = zero3_without_reuse if deepspeed == "strict" else deepspeed
    result = run(TOY, tmp_path, ranks=2, deepspeed=deepspeed, gradient_accumulation_steps=2, **TOY_SETTINGS)
    assert_layout(result, 2, stage)
    losses, norms, weights = plain_toy_training(8)
    assert result.series("loss") == pytest.approx(losses, rel=TOLERANCE)
    assert result.series("grad_norm") == pytest.approx(norms, rel=TOLERANCE)
    torch.testing.assert_close(result.weights, dict(weights), rtol=TOLERANCE, atol=1e-5)
    for record in result.records:
        prefix = "eval_" if "eval_loss" in record else ""
        assert record[f"{prefix}loss"] == pytest.approx(record[f"{prefix}value_loss"] + record[f"{prefix}class_loss"])
    assert set(result.series("eval_records").values()) == {7}
    assert_same_run(result, toy_reference, TOLERANCE)


run_equal_rows = partial(run, ROOT / "tests/equal_rows_script.py", global_batch_size=600, max_steps=1)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return run_equal_rows(tmp_path_factory.mktemp("exact"))


@pytest.mark.parametrize("deepspeed", [None, "zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload"])
def test_bf16_gradients_accumulate_in_fp32(deepspeed, exact, tmp_path):
    result = run_equal_rows(tmp_path, precision="bf16", deepspeed=deepspeed, max_tokens_per_device=1)
    assert result.status["precision"] == "bf16" and (result.status["zero_stage"] is None) == (deepspeed is None)
    assert result.series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.02)
