"""What a worker can find out about the launcher that started it, and the launches that it must refuse."""

import os
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainyard.errors import UserError
from trainyard.launcher_flags import deepspeed_flag_among, flag_value, without_flag
from trainyard.supervisor import FOLDER_NOTE, SUPERVISOR_PID


@dataclass
class Launcher:
    arguments: list[str]
    environment: dict[str, str]

    @property
    def flags(self) -> list[str]:
        """Its own arguments, without the script's."""
        return self.arguments[: len(self.arguments) - len(sys.argv[1:])]


def under_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or _one_process_launcher() is not None


def _one_process_launcher() -> Launcher | None:
    """The `accelerate launch` that started this script without torchrun, if there is one."""
    return None if "RANK" in os.environ else _launcher()


def _launcher() -> Launcher | None:
    """The `accelerate launch` or `torchrun` that started this script, with the environment that it was given."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and "ACCELERATE_DYNAMO_BACKEND" not in os.environ:
        return None
    try:
        parent = psutil.Process(os.getppid())
        return Launcher(parent.cmdline(), parent.environ())
    except psutil.Error:
        return None


def launcher_flag(flag: str) -> str | None:
    """The value that the user typed for one of the launcher's flags. Its variables do not tell that from a default."""
    launcher = _launcher()
    return flag_value(launcher.flags, flag) if launcher else None


def without_local_rank(arguments: list[str]) -> list[str]:
    """DeepSpeed's launcher adds this flag. LOCAL_RANK says the same."""
    return without_flag(arguments, "--local_rank")


def check_deepspeed_flags_apply() -> None:
    """Checks a run without DeepSpeed. Accelerate passes over its DeepSpeed flags unless it has --use_deepspeed."""
    launcher = _launcher()
    flag = deepspeed_flag_among(launcher.flags) if launcher else None
    if flag:
        raise UserError(
            f"the launcher's {flag} does nothing without --use_deepspeed. Add that, in place of --multi_gpu"
        )


def check_launch() -> None:
    """Stops a launch that would train in one process, or in unconnected copies, without saying so."""
    for mode in ("FSDP", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{mode}", "").lower() == "true":
            raise UserError(f"Accelerate is set up for {mode}, which Trainyard does not use. Shard with --deepspeed")
    if "RANK" in os.environ:
        return
    script = shlex.join(sys.argv)
    for variable in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"):
        if int(os.environ.get(variable) or 1) > 1:
            raise UserError(
                f"{variable} is {os.environ[variable]}, but RANK is not set, so each process would train its own copy. "
                "Start one `accelerate launch --multi_gpu` per node, as slurm/train.sbatch does"
            )
    launcher = _one_process_launcher()
    if launcher:
        asked = flag_value(launcher.arguments, "--num_processes")
        # For a count from a config file, the only trace is the rendezvous address that the launcher adds.
        if int(asked or 1) > 1 or ("MASTER_ADDR" in os.environ and "MASTER_ADDR" not in launcher.environment):
            raise UserError(
                "several processes were asked for, but Accelerate started only one. Use --multi_gpu, which also "
                f"works without GPUs:\n  accelerate launch --multi_gpu --num_processes {asked or 'N'} {script}"
            )


def launcher_limited_threads() -> bool:
    """Whether OMP_NUM_THREADS=1 is only the launcher's default, and not the user's choice."""
    launcher = _launcher()
    return (
        launcher is not None
        and os.environ.get("OMP_NUM_THREADS") == "1"
        and "OMP_NUM_THREADS" not in launcher.environment
        and flag_value(launcher.arguments, "--num_cpu_threads_per_process") is None
    )


def supervisor() -> psutil.Process | None:
    """The `trainyard` command, if it started this run."""
    wanted = os.environ.get(SUPERVISOR_PID)
    return (
        next((parent for parent in psutil.Process().parents() if str(parent.pid) == wanted), None) if wanted else None
    )


def tell_supervisor(folder: Path) -> None:
    """Lets the `trainyard` command find out how the run ended."""
    note = os.environ.get(FOLDER_NOTE)
    if note:
        with suppress(OSError):
            Path(note).write_bytes(bytes(folder))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
