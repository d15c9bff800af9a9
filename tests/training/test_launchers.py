"""Real launches through `accelerate launch` and `trainyard`. Each takes many seconds, so there are few."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from accelerate.commands.launch import launch_command_parser
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config

from tests.launching import (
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
from training.launch import startup
from training.launch.launcher import Launcher
from training.options import TrainingOptions
from trainyard.errors import UserError
from trainyard.launcher_flags import complete_launcher_flags

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
LAUNCH = [BIN / "accelerate", "launch"]


@pytest.fixture
def start(tmp_path):
    """Starts a command, and leaves none of its processes behind."""
    started = []

    def start(*command, **environment):
        console = tmp_path / f"console-{len(started)}.txt"
        # The toy's folder has a `training/` of its own, which must stay off the import path.
        environment = {**os.environ, "PYTHONSAFEPATH": "1", **environment}
        with console.open("w") as file:
            process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment)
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
    cluster = complete_launcher_flags([*cluster, "--multi_gpu"])
    script = [TOY, *flags(output_dir=tmp_path / "nodes", deepspeed="zero2")]
    for node in [start(*LAUNCH, *cluster, "--machine_rank", str(rank), *script) for rank in (0, 1)]:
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
    script = flags(output_dir=folder.path, max_steps=10**7)
    command = start(BIN / "trainyard", "--num_processes", "2", TOY, *script)
    wait_until(lambda: folder.reached(1) or command.poll() is not None)
    command.terminate()  # as `docker stop` does
    finish(command)
    assert_layout(folder, 2, None)
    assert folder.status["state"] == "stopped" and folder.checkpoints[-1] == folder.status["step"]


def as_accelerate_reads(*typed):
    return launch_command_parser().parse_args([*complete_launcher_flags(list(typed)), "script.py"])


def test_the_command_completes_launcher_flags(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_NODEID", "3")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    alone = as_accelerate_reads()
    assert alone.quiet and not alone.multi_gpu
    one_node = as_accelerate_reads("--num-processes=2")
    assert one_node.multi_gpu and one_node.main_process_port == 0
    nodes = as_accelerate_reads("--num_machines", "4", "--num_processes", "8")
    assert nodes.multi_gpu and nodes.machine_rank == 3 and nodes.deepspeed_multinode_launcher == "standard"
    assert int(_parse_rendezvous_config(nodes.rdzv_conf)["timeout"]) > 900, "torchrun's own wait"
    for typed in (["--zero_stage", "3"], ["--deepspeed-config-file=ds.json"], ["--use_deepspeed"]):
        sharded = as_accelerate_reads(*typed, "--num_processes", "2")
        assert sharded.use_deepspeed and not sharded.multi_gpu
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text("debug: false\ndistributed_type: DEEPSPEED\n")
    assert not as_accelerate_reads("--num_processes", "2").multi_gpu


def test_a_hostfile_that_nobody_would_read_is_refused(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_NODEID", raising=False)
    config = tmp_path / "accelerate.yaml"
    config.write_text("distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_hostfile: /job/hosts\n")
    nodes = ["--use_deepspeed", "--num_machines", "2"]
    for hostfile in (["--deepspeed_hostfile", "hosts"], ["--config_file", str(config)]):
        with pytest.raises(UserError, match="deepspeed_hostfile"):
            complete_launcher_flags([*nodes, *hostfile])
        assert "standard" not in complete_launcher_flags([*nodes, *hostfile, "--deepspeed_multinode_launcher", "pdsh"])


def test_deepspeed_flags_that_accelerate_passes_over_are_refused(start, tmp_path):
    console = finish(start(*LAUNCH, "--zero_stage", "3", TOY, "--output_dir", tmp_path / "run"), expected=1)
    assert "--zero_stage does nothing without --use_deepspeed" in console


@pytest.mark.parametrize("local_rank", [["--local_rank=1"], ["--local-rank", "1"]])
def test_the_flag_of_deepspeeds_launcher_is_passed_over(local_rank):
    assert startup.resolve_options(TrainingOptions, [*local_rank, "--seed", "3"], "", "")[0].seed == 3


@pytest.mark.parametrize(("typed", "precision"), [([], "bf16"), (["--mixed_precision", "no"], "fp32")])
def test_an_explicit_no_to_mixed_precision_holds_on_a_gpu(typed, precision, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(sys, "argv", ["script.py"])
    monkeypatch.setattr("training.launch.launcher._launcher", lambda: Launcher(["accelerate", *typed, "script.py"], {}))
    monkeypatch.setattr(startup, "uses_gpu", lambda: True)
    assert startup.resolve_options(TrainingOptions, [], "", "")[0].precision == precision


WORKER = """
import pathlib, signal, sys
pathlib.Path(sys.argv[1]).touch()
sys.exit(signal.sigwait([signal.SIGUSR1, signal.SIGTERM]))
"""


def test_a_warning_file_reaches_the_workers_as_sigusr1(start, tmp_path):
    launcher = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {WORKER!r}, sys.argv[1]]))"
    supervisor = "import sys; from trainyard.supervisor import supervise; sys.exit(supervise(sys.argv[1:], 75))"
    warning = tmp_path / "warned"
    command = [sys.executable, "-c", supervisor, sys.executable, "-c", launcher, warning]
    finish(start(*command, TRAINYARD_WARNING_FILE=str(warning)), expected=signal.SIGUSR1)
