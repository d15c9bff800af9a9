"""Stops, non-finite steps, and failures that must end every rank with their cause."""

import shutil
import signal
import threading
import time
from functools import partial

import pytest
import torch

from tests import faults
from tests.launching import TOY, Launch, RunFolder, assert_layout, assert_same_run, run, wait_until
from training import loader
from training.launch import startup, world
from trainyard import atomic_files

pytestmark = pytest.mark.slow

ENDLESS = {"max_steps": 10**7, "logging_steps": 5}


@pytest.mark.parametrize(("number", "on_rank"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0)])
def test_a_repeated_signal_to_one_rank_and_its_workers_stops_all(number, on_rank, tmp_path):
    settings = {"ranks": 2, "deepspeed": "zero3", "max_steps": 6, "eval_steps": 3, "dataloader_num_workers": 2}
    send = partial(faults.at_step, 3, on_rank, partial(faults.signal_self_and_workers, number))
    stopped = run(TOY, tmp_path / "run", before=send, **settings)
    assert (stopped.status["state"], stopped.status["step"], stopped.checkpoints) == ("stopped", 3, [3])
    assert number.name in stopped.status["message"]
    assert 3 not in stopped.series("eval_loss"), "the save must not wait for an evaluation"
    assert_same_run(run(TOY, stopped.path, **settings), run(TOY, tmp_path / "unbroken", **settings))


def test_the_stop_file_and_the_lock(tmp_path):
    live = Launch(TOY, tmp_path, ranks=2, **ENDLESS)
    wait_until(lambda: live.reached(5))
    assert "another run is using" in run(TOY, tmp_path, ranks=2, expect=2, **ENDLESS).console
    assert live.status["state"] == "running"
    (tmp_path / "STOP").touch()
    live.wait(0)
    step = live.status["step"]
    assert live.status["state"] == "stopped" and live.checkpoints[-1] == step and not (tmp_path / "STOP").exists()

    killed = Launch(TOY, tmp_path, dataloader_num_workers=1, **ENDLESS)
    wait_until(lambda: killed.reached(step // 5 * 5 + 10))
    killed.kill()
    assert "--max_minutes" in run(TOY, tmp_path, max_minutes=0.01, **ENDLESS).status["message"]


@pytest.mark.parametrize(("options", "state"), [({"stop_at_step": 2}, "stopped"), ({}, "finished")])
def test_a_rank_that_aborts_when_all_is_stored_does_not_fail_the_run(options, state, tmp_path):
    aborting = partial(faults.abort_on_leaving, 1)
    result = run(TOY, tmp_path, ranks=2, max_steps=3, before=aborting, expect=[0, -signal.SIGABRT], **options)
    assert (result.status["state"], result.status["exit_status"]) == (state, 0)


def let_the_last_collective_linger(note, rank):
    """As gloo's thread does when it is descheduled. Had the interpreter begun to end, its release would abort."""
    close = world.World.close
    all_reduce = torch.distributed.all_reduce

    def hold(_tensor):
        time.sleep(0.5)

    def lingering(tensor, **settings):
        all_reduce(tensor, **settings)
        threading.Thread(target=hold, args=(tensor,), daemon=True).start()

    def timed_close(self):
        torch.distributed.all_reduce = lingering
        started = time.monotonic()
        close(self)
        (note / str(rank)).write_text(str(time.monotonic() - started))

    world.World.close = timed_close


def test_a_rank_leaves_only_when_its_last_collective_is_released(tmp_path):
    run(TOY, tmp_path / "run", ranks=2, max_steps=1, before=partial(let_the_last_collective_linger, tmp_path))
    assert all(float((tmp_path / rank).read_text()) >= 0.5 for rank in "01")


def send_what_cannot_be_pickled(_rank):
    loader._in_one_buffer = lambda _micro_batches: [lambda: None]


def test_a_worker_that_cannot_send_its_batch_ends_the_run(tmp_path):
    result = run(TOY, tmp_path, dataloader_num_workers=1, ddp_timeout=2, before=send_what_cannot_be_pickled, expect=1)
    assert "--dataloader_num_workers 0" in result.status["message"]


def test_the_clock_asks_for_saves(tmp_path):
    assert run(TOY, tmp_path, max_steps=3, save_steps=0, save_minutes=1e-9, save_total_limit=0).checkpoints[-3:] == [
        1,
        2,
        3,
    ]


def test_a_signal_ends_a_long_preparation(tmp_path):
    launch = Launch(TOY, tmp_path, ranks=2, before=partial(faults.prepare_slowly, 600))
    wait_until((tmp_path / "logs/rank-1.log").exists)
    launch.processes[1].terminate()
    assert launch.wait(0).status["state"] == "stopped"


def test_a_long_preparation_trips_no_timeout(tmp_path):
    result = run(TOY, tmp_path, ranks=2, max_steps=1, ddp_timeout=6, before=partial(faults.prepare_slowly, 8))
    assert result.status["state"] == "finished"


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("deepspeed", "stage"), [(None, None), ("zero0", 0), ("zero2", 2), ("zero3", 3)])
def test_a_nan_on_one_rank_is_named_and_skipped_by_all(deepspeed, stage, direction, tmp_path):
    plant = partial(faults.plant_nan, "body.1", [3], direction, 1)
    result = run(TOY, tmp_path, ranks=2, deepspeed=deepspeed, gradient_accumulation_steps=2, max_steps=5, before=plant)
    assert_layout(result, 2, stage)
    where = "output" if direction == "forward" else "gradient"
    assert (
        f"step 3 is not finite and was skipped: rank 1: NaN in the {where} of body.1 (Tanh), {direction}"
        in result.console
    )
    assert "examples row" in result.console and "rank 0:" not in result.console
    assert result.series("loss")[3] is None and result.series("skipped_steps") == {3: 1, 4: 1, 5: 1}
    assert all(tensor.isfinite().all() for tensor in result.weights.values())


@pytest.mark.parametrize("deepspeed", [None, "zero1", "zero2_offload", "zero3"])
def test_the_replay_leaves_no_trace(deepspeed, tmp_path):
    """A replay that comes out finite must not update, and neither kind may disturb what follows."""
    settings = {"ranks": 2, "deepspeed": deepspeed, "max_steps": 5, "dropout": 0.3, "batch_norm": True}
    passing = partial(faults.plant_nan, "body.0", [3], "backward", 0, once=True)
    lasting = partial(faults.plant_nan, "frozen", [3], "forward", 0)
    clean_replay = run(TOY, tmp_path / "passing", before=passing, **settings)
    assert "showed no NaN" in clean_replay.console
    assert_same_run(run(TOY, tmp_path / "lasting", before=lasting, **settings), clean_replay)


def test_many_scattered_nan_steps_end_the_run(tmp_path):
    plant = partial(faults.plant_nan, "body.3", [2, 4, 6], "forward", 0)
    failed = run(TOY, tmp_path, max_steps=8, max_nonfinite_steps=2, before=plant, expect=1)
    assert "3 steps were not finite" in failed.status["message"] and failed.checkpoints == [6]


def test_an_average_that_would_be_mostly_untrained_is_refused(tmp_path):
    assert "A decay of 0.97" in run(TOY, tmp_path, max_steps=100, ema_decay=0.999, expect=2).status["message"]


def test_a_run_of_nan_steps_ends_with_a_good_checkpoint(tmp_path):
    settings = {"ranks": 2, "deepspeed": "zero2", "max_steps": 8, "max_nonfinite_steps": 3}
    failed = run(
        TOY, tmp_path, before=partial(faults.plant_nan, "body.3", range(3, 9), "forward", 1), expect=1, **settings
    )
    assert failed.status["state"] == "failed" and "body.3" in failed.status["message"] and failed.checkpoints == [5]
    assert all(tensor.isfinite().all() for tensor in run(TOY, tmp_path, **settings).weights.values())


@pytest.mark.parametrize("deepspeed", [None, "zero3"])
@pytest.mark.parametrize(
    ("action", "statuses", "cause"),
    [
        (faults.crash, [1, 1], "rank 1: ZeroDivisionError: planted"),
        (faults.exhaust_memory, [1, 1], "lower --max_tokens_per_device"),
        (faults.die, [1, -signal.SIGKILL], "rank 1 died without a message"),
    ],
)
def test_a_failing_rank_ends_all_with_the_cause(action, statuses, cause, deepspeed, tmp_path):
    plant = partial(faults.at_step, 2, 1, action)
    failed = run(TOY, tmp_path, ranks=2, deepspeed=deepspeed, before=plant, expect=statuses)
    assert failed.status["state"] == "failed" and cause in failed.status["message"]
    assert cause in (tmp_path / "logs/rank-0.log").read_text()


def test_a_stall_dumps_every_stack_and_ends(tmp_path):
    failed = run(TOY, tmp_path, ranks=2, ddp_timeout=6, before=partial(faults.at_step, 2, 1, faults.hang), expect=1)
    assert "no progress for 6 seconds" in failed.status["message"]
    assert "in hang" in (tmp_path / "logs/rank-1.log").read_text()
    assert "most recent call first" in (tmp_path / "logs/rank-0.log").read_text()


def older_torch(rank):
    real = startup._version
    startup._version = lambda package: "1.0" if rank == 1 and package == "torch" else real(package)


def unshared_folder(rank):
    startup.VISIBILITY_SECONDS = 0.2
    if rank == 1:
        atomic_files.read_object = lambda path: {}


@pytest.mark.parametrize(("fault", "cause"), [(older_torch, "has torch 1.0"), (unshared_folder, "shared file system")])
def test_ranks_that_differ_are_refused(fault, cause, tmp_path):
    assert cause in run(TOY, tmp_path, ranks=2, before=fault, expect=2).status["message"]


@pytest.mark.parametrize("name", ["config.yaml", "final/mine.txt", "checkpoint-5/mine.txt"])
def test_a_folder_with_the_users_files_is_refused(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert "no Trainyard run made" in run(TOY, tmp_path, expect=2).console
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def one_dies_while_the_other_waits(rank):
    faults.at_step(2, rank, faults.die if rank else faults.hang, rank)


def test_a_dead_rank_is_noticed_without_a_broken_connection(tmp_path):
    """As under NCCL, where the others would wait in their collective."""
    failed = run(TOY, tmp_path, ranks=2, before=one_dies_while_the_other_waits, expect=[1, -signal.SIGKILL])
    assert failed.status["state"] == "failed" and "rank 1 died" in failed.status["message"]


def nan_under_fp16(rank):
    faults.allow_fp16(rank)
    faults.plant_nan("body.1", range(9), "backward", 0, rank)


def test_overflows_are_failures_once_the_scale_cannot_fall(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 2}, "fp16": {"enabled": true, "loss_scale": 64}}'
    )
    settings = {"deepspeed": tmp_path / "ds.json", "max_nonfinite_steps": 2, "before": nan_under_fp16}
    assert "body.1" in run(TOY, tmp_path / "run", expect=1, **settings).status["message"]


def out_of_gpu_memory(*_arguments, **_keywords):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def model_does_not_fit(rank):
    torch.nn.Module.to = out_of_gpu_memory


def optimizer_does_not_fit(rank):
    torch.optim.AdamW._init_group = out_of_gpu_memory


@pytest.mark.parametrize("fault", [model_does_not_fit, optimizer_does_not_fit])
def test_a_model_that_does_not_fit_is_not_blamed_on_the_batch(fault, tmp_path):
    message = run(TOY, tmp_path, before=fault, expect=1).status["message"]
    assert "do not fit on the GPU" in message and "zero3" in message
    assert "max_tokens_per_device" not in message and "accumulation" not in message


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_folder_that_is_moved_under_its_run_says_where_to_go_on(ranks, tmp_path):
    settings = {"ranks": ranks, "save_steps": 5, "save_total_limit": 0, **ENDLESS}
    live = Launch(TOY, tmp_path / "before", **settings)
    wait_until(lambda: 5 in live.checkpoints)
    moved = RunFolder(live.path.rename(tmp_path / "after"))
    assert "Traceback" not in live.wait(1).console
    assert moved.status["state"] == "failed" and f"--output_dir {moved.path}" in moved.status["message"]
    shutil.rmtree(live.path, ignore_errors=True)
    assert run(TOY, moved.path, stop_at_step=moved.checkpoints[-1] + 1, **settings).status["state"] == "stopped"


def crash_with_an_escape():
    raise ValueError("column \x1b]0;title\x07 and \x9b2J, 你好")


def test_escape_sequences_reach_neither_the_console_nor_the_log(tmp_path):
    failed = run(TOY, tmp_path, before=partial(faults.at_step, 1, 0, crash_with_an_escape), expect=1)
    for text in (failed.console, (tmp_path / "logs/rank-0.log").read_text()):
        assert r"column \x1b]0;title\x07 and \x9b2J, 你好" in text and "\x1b" not in text
