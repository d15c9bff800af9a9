"""Real launches through `accelerate launch` and `trainyard`. Each takes many seconds, so there are few."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.launching import (
    COSYVOICE,
    GOLDEN,
    ROWS,
    TIMEOUT,
    TOY,
    RunFolder,
    assert_layout,
    assert_same_run,
    flags,
    free_port,
    run,
    wait_until,
)
from trainyard.launcher_flags import complete_launcher_flags

BIN = Path(sys.executable).parent
LAUNCH = [BIN / "accelerate", "launch"]


@pytest.fixture
def start(tmp_path):
    """Starts a command, and leaves none of its processes behind."""
    started = []

    def start(*command, **environment):
        console = tmp_path / f"console-{len(started)}.txt"
        with console.open("w") as file:
            process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env={**os.environ, **environment})
        started.append(process)
        process.console = console
        return process

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def finish(process, expected=0):
    assert process.wait(TIMEOUT) == expected, process.console.read_text()
    return process.console.read_text()


def test_two_nodes_equal_one(start, tmp_path):
    cluster = flags(num_machines=2, num_processes=2, main_process_ip="127.0.0.1", main_process_port=free_port())
    script = [TOY, *flags(output_dir=tmp_path / "nodes", deepspeed="zero2")]
    for node in [start(*LAUNCH, "--multi_gpu", *cluster, "--machine_rank", str(rank), *script) for rank in (0, 1)]:
        finish(node)
    assert_layout(RunFolder(tmp_path / "nodes"), 2, 2)
    assert_same_run(RunFolder(tmp_path / "nodes"), run(TOY, tmp_path / "node", ranks=2, deepspeed="zero2"))


def test_accelerates_own_deepspeed_settings_apply(start, tmp_path):
    launcher = flags(
        zero_stage=3,
        gradient_clipping=0.25,
        gradient_accumulation_steps=2,
        num_processes=2,
        main_process_port=free_port(),
    )
    finish(start(*LAUNCH, "--use_deepspeed", *launcher, TOY, "--output_dir", tmp_path / "run"))
    assert_layout(RunFolder(tmp_path / "run"), 2, 3)
    assert_same_run(RunFolder(tmp_path / "run"), run(TOY, tmp_path / "plain", max_grad_norm=0.25), 1e-4)


@pytest.mark.parametrize("asked_by", ["flag", "config"])
def test_a_launch_that_would_be_one_process_gives_the_right_command(asked_by, start, tmp_path):
    config = tmp_path / "accelerate.yaml"
    config.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_CPU\nnum_processes: 2\nuse_cpu: true\n"
    )
    launcher = ["--num_processes", "2"] if asked_by == "flag" else ["--config_file", config]
    console = finish(start(*LAUNCH, *launcher, TOY, "--output_dir", tmp_path / "run"), expected=1)
    assert "accelerate launch --multi_gpu --num_processes" in console
    assert RunFolder(tmp_path / "run").status["state"] == "failed"


@pytest.mark.parametrize("environment", [{"SLURM_STEP_NUM_TASKS": "2"}, {"ACCELERATE_USE_FSDP": "true"}], ids=str)
def test_unsynchronised_copies_are_refused(environment, tmp_path):
    assert run(TOY, tmp_path, environment=environment, expect=2).status["state"] == "failed"


def test_workers_whose_launcher_dies_save_and_leave(start, tmp_path):
    folder = RunFolder(tmp_path / "run")
    launcher = start(*LAUNCH, TOY, *flags(output_dir=folder.path, max_steps=10**7))
    wait_until(lambda: folder.reached(2))
    workers = launcher.children()
    launcher.send_signal(signal.SIGUSR1)  # kills the launcher, and reaches no worker
    try:
        wait_until(lambda: folder.status["state"] == "stopped", 60)
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    assert folder.checkpoints[-1] == folder.status["step"]


def test_the_command_passes_a_signal_on_to_real_ranks(start, tmp_path):
    folder = RunFolder(tmp_path / "run")
    script = flags(model=GOLDEN / "model", train_data=ROWS, output_dir=folder.path, max_steps=10**6, logging_steps=1)
    command = start(BIN / "trainyard", "--num_processes", "2", COSYVOICE.stem, *script)
    wait_until(lambda: folder.reached(1) or command.poll() is not None)
    command.terminate()  # as `docker stop` does
    finish(command)
    assert_layout(folder, 2, None)
    assert folder.status["state"] == "stopped" and folder.checkpoints[-1] == folder.status["step"]


def test_the_command_completes_launcher_flags(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_NODEID", "3")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert complete_launcher_flags([]) == ["--quiet"]
    assert complete_launcher_flags(["--num-processes=2"])[2:] == ["--multi_gpu", "--main_process_port", "0"]
    added = complete_launcher_flags(["--num_machines", "4", "--num_processes", "8"])[5:]
    assert added == ["--multi_gpu", "--machine_rank", "3", "--deepspeed_multinode_launcher", "standard"]
    assert "--multi_gpu" not in complete_launcher_flags(["--use_deepspeed", "--num_processes", "2"])
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text("debug: false\ndistributed_type: DEEPSPEED\n")
    assert "--multi_gpu" not in complete_launcher_flags(["--num_processes", "2"])
