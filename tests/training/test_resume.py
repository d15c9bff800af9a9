"""A run survives: kills, damage, another layout; and refuses to go on as something else."""

import json
import os
import random
import shutil
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import yaml

import training.train
from tests import faults
from tests.launching import COSYVOICE, GOLDEN, ROWS, TOY, Launch, assert_layout, assert_same_run, run, wait_until
from tests.speech_files import write_jsonl
from trainyard import atomic_files

pytestmark = pytest.mark.slow

# Three steps an epoch; records, evaluations and saves all fall on different steps.
SPEECH = {
    "model": GOLDEN / "model",
    "train_data": ROWS,
    "eval_data": ROWS,
    "train_on_eval_data": True,
    "global_batch_size": 5,
    "gradient_accumulation_steps": 2,
    "max_steps": 10,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "logging_steps": 3,
    "eval_steps": 4,
    "save_steps": 2,
    "save_total_limit": 1,
}
SHORT = {"max_steps": 6, "save_steps": 2, "save_total_limit": 0}


@pytest.mark.parametrize(
    ("ranks", "deepspeed", "stage", "precision"),
    [(1, None, None, "fp32"), (2, None, None, "fp32"), (2, "zero2", 2, "fp32"), (2, "zero3", 3, "fp32")],
)
def test_kills_change_nothing(ranks, deepspeed, stage, precision, tmp_path):
    settings = {**SPEECH, "ranks": ranks, "deepspeed": deepspeed, "precision": precision, "attention_dropout": 0.2}
    unbroken = run(COSYVOICE, tmp_path / "unbroken", **settings)
    folder, chance = tmp_path / "killed", random.Random(f"{ranks}{deepspeed}")

    early = run(COSYVOICE, folder, before=partial(faults.at_step, 2, ranks - 1, faults.die), expect=None, **settings)
    assert early.checkpoints == []
    # A save flushes four times on rank 0, so this falls inside the second one.
    inside = partial(faults.die_at_disk_flush, chance.randint(5, 8), 0)
    assert run(COSYVOICE, folder, before=inside, expect=None, **settings).checkpoints == [2]
    assert list(folder.glob(".checkpoint-4*"))
    anywhere = Launch(COSYVOICE, folder, **settings)
    wait_until(lambda: anywhere.reached(6))
    time.sleep(chance.uniform(0, 0.1))
    anywhere.kill()
    assert not (
        run(COSYVOICE, folder, before=faults.die_while_exporting, expect=None, **settings).path / "final"
    ).exists()

    resumed = run(COSYVOICE, folder, **settings)
    assert_layout(resumed, ranks, stage, precision)
    assert_same_run(resumed, unbroken)
    assert not list(folder.glob(".*partial"))


@pytest.mark.parametrize(
    ("ranks", "deepspeed", "precision"),
    [
        (3, None, "fp32"),
        (2, "zero0", "bf16"),
        (2, "zero1", "bf16"),
        (3, "zero2_offload", "fp32"),
        (2, "zero3_offload", "bf16"),
    ],
)
def test_a_stop_changes_nothing(ranks, deepspeed, precision, tmp_path):
    settings = {"ranks": ranks, "deepspeed": deepspeed, "precision": precision, "max_steps": 7, "logging_steps": 3}
    settings |= {"dropout": 0.3, "batch_norm": precision == "fp32", "amsgrad": True, "weight_decay": 0.1}
    unbroken = run(TOY, tmp_path / "unbroken", **settings)
    stopped = run(TOY, tmp_path / "stopped", stop_at_step=4, before=faults.use_tiny_shards, **settings)
    assert (stopped.status["state"], stopped.status["step"], stopped.checkpoints) == ("stopped", 4, [4])
    assert len(list(stopped.path.glob("checkpoint-4/optimizer-*"))) > ranks
    resumed = run(TOY, stopped.path, stop_at_step=4, **settings)
    assert resumed.status["world_size"] == ranks
    assert_same_run(resumed, unbroken)


def test_a_run_moves_between_layouts(tmp_path):
    unbroken = run(COSYVOICE, tmp_path / "unbroken", **SPEECH)
    folder = tmp_path / "moved"
    assert_layout(run(COSYVOICE, folder, ranks=2, deepspeed="zero3", stop_at_step=4, **SPEECH), 2, 3)
    assert_layout(run(COSYVOICE, folder, stop_at_step=7, max_tokens_per_device=100, **SPEECH), 1, None)
    last = run(COSYVOICE, folder, ranks=2, deepspeed="zero2", **SPEECH)
    assert_layout(last, 2, 2)
    assert_same_run(last, unbroken, 1e-4)


def test_the_global_batch_is_kept_on_fewer_devices(tmp_path):
    batch = {"per_device_train_batch_size": 3, **SHORT}
    unbroken = run(TOY, tmp_path / "unbroken", global_batch_size=6, **SHORT)
    run(TOY, tmp_path / "moved", ranks=2, stop_at_step=2, **batch)
    assert "global batch of 6" in run(TOY, tmp_path / "moved", stop_at_step=4, **batch).console
    assert (
        "--per_device_train_batch_size"
        in run(TOY, tmp_path / "moved", expect=2, **{**batch, "per_device_train_batch_size": 4}).console
    )
    assert_same_run(run(TOY, tmp_path / "moved", **batch), unbroken, 1e-4)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(TOY, tmp_path_factory.mktemp("unbroken"), **SHORT)


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    return run(TOY, tmp_path_factory.mktemp("stopped"), stop_at_step=4, **SHORT).path


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edit_text(old, new, path):
    path.write_text(path.read_text().replace(old, new))


def edit_step_of_a_manifest_without_checksum(path):
    manifest = json.loads(path.read_text())
    del manifest["crc32"]
    manifest["progress"]["step"] = 3
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer-00001.safetensors", flip_last_byte),
        ("model-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("model-00000.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text("{")),
        ("checkpoint.json", partial(edit_text, '"step": 4', '"step": 3')),
        ("checkpoint.json", partial(edit_text, '"skipped_steps": 0', '"skipped_steps": 1')),
        ("checkpoint.json", partial(edit_text, '"total_steps"', '"total_stops"')),
        ("checkpoint.json", edit_step_of_a_manifest_without_checksum),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(name, damage, stopped, unbroken):
    damage(stopped / "checkpoint-4" / name)
    with (stopped / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    resumed = run(TOY, stopped, **SHORT)
    assert f"checkpoint-4 is damaged: {name}" in resumed.console
    assert f"Resuming from {stopped / 'checkpoint-2'}" in resumed.console
    assert (stopped / "unused-checkpoint-4").is_dir()
    assert_same_run(resumed, unbroken)


def test_a_copied_checkpoint_resumes_unless_its_name_says_another_step(stopped, tmp_path):
    backup = shutil.copytree(stopped / "checkpoint-4", tmp_path / "backup")
    assert f"Resuming from {backup}" in run(TOY, tmp_path / "branch", resume_from_checkpoint=backup, **SHORT).console
    shutil.copytree(backup, stopped / "checkpoint-99")
    resumed = run(TOY, stopped, **SHORT)
    assert "call it checkpoint-4" in resumed.console and (stopped / "unused-checkpoint-99").is_dir()


def test_without_a_whole_checkpoint_nothing_restarts_silently(stopped):
    for step in (2, 4):
        flip_last_byte(stopped / f"checkpoint-{step}/model-00000.safetensors")
    assert "no earlier checkpoint" in run(TOY, stopped, expect=2, **SHORT).console


def test_a_newer_format_is_refused(stopped):
    manifest = stopped / "checkpoint-4/checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    assert "newer Trainyard" in run(TOY, stopped, expect=2, **SHORT).console


def test_a_full_disk_keeps_what_was_there(unbroken, tmp_path):
    settings = {**SHORT, "save_total_limit": 1, "ranks": 2}
    failed = run(TOY, tmp_path, before=partial(faults.fill_disk_at, "checkpoint-4", 1), expect=1, **settings)
    assert failed.status["state"] == "failed" and "No space left" in failed.status["message"]
    assert failed.checkpoints == [2] and not list(tmp_path.glob(".*partial")) and "Traceback" not in failed.console
    assert_same_run(run(TOY, tmp_path, **settings), unbroken, 1e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.5}, "--learning_rate was 0.01, now 0.5"),
        ({"seed": 0}, "--seed"),
        ({"dropout": 0.1}, "--dropout"),
        ({"global_batch_size": 4}, "--global_batch_size"),
        ({"global_batch_tokens": 40}, "--global_batch_tokens"),
        ({"data_seed": 1}, "--train_data"),
        ({"max_steps": 5}, "--max_steps"),
    ],
)
def test_another_course_is_refused_by_name(change, named, stopped):
    before = {path: path.read_bytes() for path in (stopped / "config.yaml", stopped / "metrics.jsonl")}
    refused = run(TOY, stopped, expect=2, **{**SHORT, **change})
    assert named in refused.console and named in refused.status["message"]
    assert (refused.status["state"], refused.status["step"], refused.checkpoints) == ("failed", 4, [2, 4])
    assert before == {path: path.read_bytes() for path in before}


def test_a_finished_run_says_so_and_can_grow(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.path, tmp_path / "run")
    again = run(TOY, folder, **SHORT)
    assert "already finished" in again.console and again.records == unbroken.records
    assert run(TOY, folder, expect=2, seed=1, **SHORT).status["state"] == "finished"

    longer = run(TOY, folder, **{**SHORT, "max_steps": 9, "logging_steps": 2})
    assert "schedule is recomputed" in longer.console
    assert list(longer.series("loss")) == [1, 2, 3, 4, 5, 6, 8, 9]
    assert not torch.equal(longer.weights["body.0.weight"], unbroken.weights["body.0.weight"])

    for step in longer.checkpoints:
        shutil.rmtree(folder / f"checkpoint-{step}")
    assert "already finished" in run(TOY, folder, max_steps=9).console
    assert "no checkpoint" in run(TOY, folder, max_steps=12, expect=2).console


def test_the_stored_config_repeats_the_run(tmp_path):
    first = run(TOY, tmp_path / "first", per_device_train_batch_size=2, gradient_accumulation_steps=2, warmup_ratio=0.5)
    assert yaml.safe_load((first.path / "config.yaml").read_text())["global_batch_size"] == 4
    assert_same_run(run(TOY, tmp_path / "second", config=first.path / "config.yaml"), first)


def test_a_named_checkpoint_branches_off_or_goes_back(unbroken, tmp_path):
    start = unbroken.path / "checkpoint-2"
    branch = {**SHORT, "resume_from_checkpoint": start}
    run(TOY, tmp_path / "same", stop_at_step=4, **branch)
    same = run(TOY, tmp_path / "same", **branch)
    assert f"Resuming from {same.path / 'checkpoint-4'}" in same.console
    torch.testing.assert_close(same.weights, unbroken.weights, rtol=0, atol=0)
    assert "--learning_rate changes" in run(TOY, tmp_path / "slower", learning_rate=1e-3, **branch).console
    assert "not a checkpoint" in run(TOY, tmp_path / "typo", expect=2, resume_from_checkpoint=tmp_path / "no").console

    folder = shutil.copytree(unbroken.path, tmp_path / "back")
    back = run(TOY, folder, resume_from_checkpoint=folder / "checkpoint-2", **SHORT)
    assert (folder / "unused-checkpoint-6").is_dir()
    assert_same_run(back, unbroken)


@pytest.mark.parametrize("take_best", [False, True])
def test_the_best_checkpoint_is_kept_and_can_be_exported(take_best, tmp_path):
    settings = {"max_steps": 12, "eval_steps": 1, "learning_rate": 0.5, "lr_scheduler_type": "constant"}
    saving = {"save_steps": 0 if take_best else 1, "save_total_limit": 1, "load_best_model_at_end": take_best}
    run(TOY, tmp_path / "run", stop_at_step=11, **settings, **saving)
    result = run(TOY, tmp_path / "run", **settings, **saving)
    losses = result.series("eval_loss")
    best = min(range(1, 13), key=losses.get)
    assert best < 11, "the test needs a run that gets worse"
    assert result.checkpoints == [best, 12]
    ended_there = run(TOY, tmp_path / "short", **{**settings, "max_steps": best if take_best else 12})
    torch.testing.assert_close(result.weights, ended_there.weights, rtol=0, atol=0)


def test_the_same_command_outlives_the_checkpoint_that_it_names(stopped):
    settings = {"max_steps": 8, "save_steps": 1, "save_total_limit": 1, "eval_steps": 0}
    settings["resume_from_checkpoint"] = os.path.relpath(stopped / "checkpoint-2") + "/"
    assert run(TOY, stopped, stop_at_step=5, **settings).checkpoints == [5]
    assert "checkpoint-5" in run(TOY, stopped, **settings).console
    assert "already finished" in run(TOY, stopped, **settings).console


def test_a_moved_run_does_not_go_back_again(stopped, tmp_path):
    run(TOY, stopped, resume_from_checkpoint=stopped / "checkpoint-2", stop_at_step=5, **SHORT)
    moved = stopped.rename(tmp_path / "moved")
    settings = {**SHORT, "resume_from_checkpoint": moved / "checkpoint-2"}
    assert f"Resuming from {moved / 'checkpoint-5'}" in run(TOY, moved, **settings).console
    moved = moved.rename(tmp_path / "moved again")
    assert "already finished" in run(TOY, moved, resume_from_checkpoint=moved / "checkpoint-2", **SHORT).console


def export_slowly(rank):
    def signal_and_linger(_draft, folder):
        if folder.name == "final":
            os.kill(os.getpid(), signal.SIGUSR1)
            faults.hang()

    faults._wrap(atomic_files, "publish_folder", signal_and_linger)


def test_a_stop_is_heard_during_the_export(unbroken, tmp_path):
    stopped = run(TOY, tmp_path, ranks=2, before=export_slowly, **SHORT)
    assert (stopped.status["state"], stopped.status["stopped_by"]) == ("stopped", "SIGUSR1")
    assert not (tmp_path / "final").exists()
    assert_same_run(run(TOY, tmp_path, **SHORT), unbroken, 1e-4)


def die_after_exporting(rank):
    publish = atomic_files.publish_folder

    def publish_and_die(draft, folder):
        publish(draft, folder)
        if folder.name == "final":
            faults.die()

    atomic_files.publish_folder = publish_and_die


def test_a_final_that_the_user_changed_is_kept(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.path, tmp_path / "run", copy_function=shutil.copy)  # with new times, as `cp -r`
    run(TOY, folder, max_steps=7, before=die_after_exporting, expect=None)
    run(TOY, folder, max_steps=7)
    assert not (folder / "unused-final").exists()
    (folder / "final/notes.txt").write_text("mine")
    run(TOY, folder, max_steps=8)
    assert (folder / "unused-final/notes.txt").read_text() == "mine"


def export_with_links(base_file, rank):
    def link(folder):
        os.link(base_file, folder / "hard.bin")
        (folder / "soft.bin").symlink_to(base_file)

    def train_with_links(run, task):
        train(run, replace(task, export=lambda _weights, folder: link(folder), export_kit=link))

    train = training.train.train
    training.train.train = train_with_links


def test_links_to_the_base_stay_links_and_are_never_written(tmp_path):
    base_file = tmp_path / "base.bin"
    base_file.write_bytes(b"weights")
    for steps in (1, 2):
        result = run(TOY, tmp_path / "run", max_steps=steps, before=partial(export_with_links, base_file))
    for folder in (result.path / "final", result.path / "export_kit"):
        assert (folder / "hard.bin").samefile(base_file) and (folder / "soft.bin").is_symlink()
    assert base_file.read_bytes() == b"weights" and base_file.stat().st_nlink == 3


def test_scores_on_other_evaluation_data_do_not_compete(tmp_path):
    easy, hard = ROWS, write_jsonl(tmp_path / "hard.jsonl", [{"text": "Unseen.", "speech_tokens": list(range(30))}])
    settings = {**SPEECH, "max_steps": 4, "eval_steps": 2, "load_best_model_at_end": True}
    run(COSYVOICE, tmp_path / "run", stop_at_step=2, **{**settings, "eval_data": easy})
    assert "model of step 4" in run(COSYVOICE, tmp_path / "run", **{**settings, "eval_data": hard}).console
