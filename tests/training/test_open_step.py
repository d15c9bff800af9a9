"""A script's own step, several optimizers, further state and the average of the weights."""

import runpy
from dataclasses import replace
from functools import partial

import pytest
import torch

import training.train
from tests import faults
from tests.launching import LLM, ROOT, TOY, assert_layout, assert_same_run, run
from tests.promises import assert_survives_a_kill
from training.checkpoint_format import read_checkpoint

pytestmark = pytest.mark.slow

GAN = ROOT / "examples/train_gan.py"
SHORT = {"max_steps": 6, "logging_steps": 1, "eval_steps": 3, "report_to": "none"}
GAN_SETTINGS = {**SHORT, "global_batch_size": 7, "discriminator_updates": 2}


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    return run(GAN, tmp_path_factory.mktemp("gan"), ema_decay=0.5, **GAN_SETTINGS)


def note_batches(path, rank):
    batches = []

    def note(_step, _engine, _task, _number, micro_batches):
        batches.append(micro_batches[0].batch)
        torch.save(batches, path)

    faults._wrap(training.step.Step, "__init__", note)


def test_the_gan_trains_like_a_plain_loop_with_two_optimizers(tmp_path):
    start = run(GAN, tmp_path / "start", **{**GAN_SETTINGS, "max_steps": 0}).weights
    noting = partial(note_batches, tmp_path / "batches.pt")
    result = run(GAN, tmp_path / "run", lr_scheduler_type="constant", max_grad_norm=0.3, before=noting, **GAN_SETTINGS)

    script = runpy.run_path(str(GAN))
    model = script["Gan"]()
    model.load_state_dict(start)
    optimizers = {
        name: torch.optim.Adam(part.parameters(), 3e-3, (0.5, 0.999)) for name, part in model.named_children()
    }
    for batch in torch.load(tmp_path / "batches.pt"):
        for name in ("discriminator", "discriminator", "generator"):
            model.zero_grad()
            (script[f"{name}_loss"](model, batch)[f"{name}_loss"] / len(batch["real"])).backward()
            torch.nn.utils.clip_grad_norm_(model.get_submodule(name).parameters(), 0.3)
            optimizers[name].step()
    torch.testing.assert_close(result.weights, dict(model.state_dict()))


def test_the_gan_finds_its_data(tmp_path):
    script = runpy.run_path(str(GAN))
    model = script["Gan"]()
    model.load_state_dict(run(GAN, tmp_path, report_to="none").weights)
    points = model.generator(torch.randn(1000, script["NOISE_SIZE"], generator=torch.Generator().manual_seed(0)))
    assert points.mean(0).tolist() == pytest.approx(script["CENTRE"], abs=0.3)


@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero1", 1), ("zero2", 2)])
def test_the_gan_and_its_average_agree_across_layouts_and_survive_a_kill(deepspeed, stage, gan, tmp_path):
    layout = {"ranks": 2, "deepspeed": deepspeed, "gradient_accumulation_steps": 2}
    result = assert_survives_a_kill(GAN, tmp_path, ema_decay=0.5, **layout, **GAN_SETTINGS)
    assert_layout(result, 2, stage)
    assert_same_run(result, gan, 1e-4)


def test_the_gan_resumes_on_another_layout(gan, tmp_path):
    run(GAN, tmp_path, ema_decay=0.5, ranks=2, deepspeed="zero2", stop_at_step=2, **GAN_SETTINGS)
    parts = {path.name.split("-")[0] for path in tmp_path.glob("checkpoint-2/*.safetensors")}
    assert parts == {"model", "ema", "optimizer.generator", "optimizer.discriminator"}
    assert_same_run(run(GAN, tmp_path, ema_decay=0.5, **GAN_SETTINGS), gan, 1e-4)


def test_several_optimizers_are_refused_under_zero3(tmp_path):
    assert "Use zero2" in run(GAN, tmp_path, deepspeed="zero3", expect=2, **GAN_SETTINGS).console


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    return run(TOY, tmp_path_factory.mktemp("averaged"), ema_decay=0.7, save_steps=1, save_total_limit=0, **SHORT)


def test_the_average_is_the_plain_formula_and_does_not_touch_training(averaged, tmp_path):
    plain = run(TOY, tmp_path / "plain", **SHORT)
    assert averaged.series("loss") == plain.series("loss")
    assert averaged.series("eval_loss")[6] != plain.series("eval_loss")[6]

    expected = run(TOY, tmp_path / "start", **{**SHORT, "max_steps": 0}).weights
    for step in range(1, 7):
        weights = read_checkpoint(averaged.path / f"checkpoint-{step}").model
        expected.update({name: 0.7 * expected[name] + 0.3 * weights[name] for name in weights})
    torch.testing.assert_close(averaged.weights, expected)


@pytest.mark.parametrize(("deepspeed", "stage"), [("zero0", 0), ("zero2_offload", 2), ("zero3", 3)])
def test_the_average_agrees_across_layouts_and_survives_a_kill(deepspeed, stage, averaged, tmp_path):
    result = assert_survives_a_kill(TOY, tmp_path, ema_decay=0.7, ranks=2, deepspeed=deepspeed, **SHORT)
    assert_layout(result, 2, stage)
    assert_same_run(result, averaged, 1e-4)


@pytest.mark.parametrize(("deepspeed", "precision"), [(None, "fp32"), ("zero2", "bf16"), ("zero3", "bf16")])
def test_the_exported_average_is_the_one_that_was_evaluated(deepspeed, precision, tmp_path):
    shared = {"precision": precision, "deepspeed": deepspeed, "report_to": "none"}
    shared.update(train_data=ROOT / "data_prep/samples/timetable.jsonl", columns="rejected_response=_")
    settings = {"hidden_size": 32, "num_hidden_layers": 1, "max_steps": 4, "learning_rate": 0.01, "ema_decay": 0.8}
    trained = run(LLM, tmp_path / "run", **settings, **shared)
    exported = run(LLM, tmp_path / "eval", model=trained.path / "final", train_type="full", eval_only=True, **shared)
    assert exported.series("eval_loss")[0] == pytest.approx(trained.series("eval_loss")[4], rel=1e-5)
    assert "leaves 41% of the starting weights" in trained.console


def with_task(change, rank):
    """Lets `change` replace fields of the task that the script hands to `train`."""
    train = training.train.train
    training.train.train = lambda run, task: train(run, replace(task, **change(task)))


def with_running_mean(task):
    """Centres the targets on a running mean, which only the further state remembers."""
    mean = torch.zeros((), dtype=torch.float64)

    def step(trainer, micro_batches):
        batches = list(task.prepare_evaluation(trainer, micro_batches))
        sums = trainer.sum(
            lambda each: {"sum": each.batch["values"].sum(), "count": len(each.batch["values"])}, batches
        )
        mean.mul_(0.5).add_(0.5 * sums["sum"] / sums["count"])
        for each in batches:
            each.batch["values"] -= mean
        trainer.update(task.compute_loss, batches)

    return {"step": step, "further_state": {"mean": mean}}


def test_further_state_is_restored_on_a_resume(tmp_path):
    settings = {**SHORT, "before": partial(with_task, with_running_mean)}
    unbroken = run(TOY, tmp_path / "unbroken", **settings)
    run(TOY, tmp_path / "stopped", stop_at_step=3, **settings)
    assert_same_run(run(TOY, tmp_path / "stopped", **settings), unbroken)
    assert_same_run(run(TOY, tmp_path / "two", ranks=2, **settings), unbroken, 1e-4)


def with_sum(name, shape, task):
    return {"compute_loss": lambda *inputs: {**task.compute_loss(*inputs), name: torch.ones(shape)}, "assess": None}


def with_weights(weights, task):
    return {"loss_weights": weights, "step": None, "compute_loss": without_targets}


def without_targets(model, batch):
    total = model(batch["points"]).sum()
    return {"value_loss": total, "class_loss": total}


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (partial(with_sum, "z_loss", ()), 2, 'gives "z_loss", but batch["counts"] has only'),
        (partial(with_sum, "accuracy", (3,)), 2, '"accuracy" has the shape [3]'),
        (partial(with_weights, {"value_loss": 1, "clas_loss": 1}), 2, 'loss_weights names "clas_loss"'),
        (partial(with_weights, {"value_loss": 1}), 0, '"class_loss" is logged but not optimised'),
    ],
    ids=["no count", "no sum", "no such term", "no weight"],
)
def test_sums_counts_and_weights_are_checked_against_each_other(change, status, message, tmp_path):
    result = run(TOY, tmp_path, before=partial(with_task, partial(without_evaluation, change)), expect=status, **SHORT)
    assert result.console.count(message) == 1


def without_evaluation(change, task):
    return {**change(task), "eval": None}
