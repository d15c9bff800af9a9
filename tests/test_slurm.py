"""The shipped batch files under a real one-node SLURM on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.launching import (
    COSYVOICE,
    GOLDEN,
    ROOT,
    ROWS,
    RunFolder,
    assert_layout,
    assert_same_run,
    flags,
    free_port,
    run,
    wait_until,
)

pytestmark = pytest.mark.slurm
SETTINGS = {"model": GOLDEN / "model", "train_data": ROWS, "global_batch_size": 2, "logging_steps": 1, "save_steps": 0}
CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=60
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
SelectType=select/cons_tres
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=test Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.environment = {
            **os.environ,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": path,
            "MASTER_ADDR": "127.0.0.1",
        }

    def __call__(self, *command, check=True, **environment):
        options = {"env": {**self.environment, **environment}, "cwd": ROOT, "check": check, "timeout": 60}
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, **options).stdout.strip()

    def submit(self, batch_file, folder, environment, **options):
        arguments = flags(output_dir=folder.path, **SETTINGS, **options)
        output = f"--output={folder.path.parent}/job.out"
        return self("sbatch", "--parsable", output, batch_file, "train_cosyvoice", *arguments, **environment)

    def job(self, number):
        return dict(item.partition("=")[::2] for item in self("scontrol", "show", "job", number).split())

    def wait_for(self, number, *states):
        wait_until(lambda: self.job(number)["JobState"] in (*states, "FAILED"), pause=0.5)
        return self.job(number)


@pytest.fixture(scope="module")
def cluster():
    if not (shutil.which("slurmctld") and shutil.which("munged") and os.geteuid() == 0):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the sockets
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, ports=ports))
        cluster = Cluster(folder)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start_daemon(*command):
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        cluster("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start_daemon(
            "munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items())
        )
        wait_until((folder / "munge.sock").exists, 30)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: cluster("sinfo", "--noheader", "--format=%t", check=False) == "idle", 60, pause=0.5)
        yield cluster
        cluster("scancel", "--signal=KILL", "--partition=test", check=False)


def test_a_warned_job_saves_is_requeued_and_finishes(cluster, tmp_path):
    folder, options = RunFolder(tmp_path / "my run"), {"max_steps": 150, "deepspeed": "zero2"}
    job = cluster.submit("slurm/train.sbatch", folder, {"PROCESSES_PER_NODE": "2"}, **options)
    wait_until(lambda: folder.reached(1) or cluster.job(job)["JobState"] == "FAILED", pause=0.2)
    cluster("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@300 does
    assert cluster.wait_for(job, "PENDING", "COMPLETED")["Restarts"] == "1", (tmp_path / "job.out").read_text()
    assert folder.status["state"] == "stopped" and folder.checkpoints == [folder.status["step"]]

    assert cluster.wait_for(job, "COMPLETED")["ExitCode"] == "0:0", (tmp_path / "job.out").read_text()
    assert_layout(folder, 2, 2)
    assert_same_run(folder, run(COSYVOICE, tmp_path / "unbroken", ranks=2, **SETTINGS, **options))


def test_a_cancelled_container_job_outlasts_the_launchers_kill_timer(cluster, tmp_path):
    apptainer = tmp_path / "apptainer"  # a stand-in that notes its arguments and runs the command
    apptainer.write_text('#!/bin/bash\necho "${@:1:5}" > "$0.arguments"\nexec "${@:6}"\n')
    apptainer.chmod(0o755)
    environment = {
        "IMAGE": "image.sif",
        "MOUNTS": "/shared",
        "PATH": f"{tmp_path}{os.pathsep}{cluster.environment['PATH']}",
        "PYTHONPATH": str(ROOT / "tests/slow_disk"),
    }
    folder = RunFolder(tmp_path / "run")
    job = cluster.submit("slurm/container.sbatch", folder, environment, max_steps=10**6)
    wait_until(lambda: folder.reached(1) or cluster.job(job)["JobState"] == "FAILED", pause=0.2)
    cluster("scancel", job)  # SIGTERM to every process, as on preemption
    assert cluster.wait_for(job, "CANCELLED")["Restarts"] == "0"
    assert folder.status["state"] == "stopped", (tmp_path / "job.out").read_text()
    assert folder.checkpoints == [folder.status["step"]]
    assert (tmp_path / "apptainer.arguments").read_text() == f"exec --nv --bind {ROOT},/shared image.sif\n"
