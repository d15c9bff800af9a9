"""The `trainyard` command: `accelerate launch` for a shipped script, from any folder."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from types import FrameType

import psutil

from trainyard import __version__
from trainyard.errors import UserError, exit_on_explained_error
from trainyard.shipped import ROOT, shipped_names
from trainyard.signals import STOP_SIGNALS, ignore_stop_signals, stop_signals_blocked

_MODE_FLAGS = {"--multi_gpu", "--use_deepspeed", "--use_fsdp", "--config_file"}
USAGE = """usage: trainyard [launcher flags] SCRIPT [script flags]

scripts:   {scripts}
recipes:   {recipes}   (--config NAME)
DeepSpeed: {presets}   (--deepspeed NAME)
files in:  {root}

Launcher flags are those of `accelerate launch`, such as --num_processes and --num_machines, and:
  --requeue_status N   exit with N instead of 0 after SIGUSR1 has stopped the run
`trainyard SCRIPT --help` lists a script's flags."""


def flag_value(arguments: list[str], flag: str) -> str | None:
    """The value of a launcher flag, in any of the spellings that Accelerate accepts."""
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        name, equals, value = argument.partition("=")
        if _spelled_plainly(name) == flag:
            return value if equals else following
    return None


def _spelled_plainly(flag: str) -> str:
    return flag[:2] + flag[2:].replace("-", "_")


def _whole_number(arguments: list[str], flag: str, default: int) -> int:
    value = flag_value(arguments, flag)
    if value is not None and not value.isdecimal():
        raise UserError(f"{flag} needs a whole number, not {value!r}")
    return default if value is None else int(value)


def complete_launcher_flags(flags: list[str]) -> list[str]:
    """Adds what Accelerate needs to really start the processes that were asked for."""
    names = {_spelled_plainly(flag.partition("=")[0]) for flag in flags}
    machines = _whole_number(flags, "--num_machines", 1)
    added = []
    if _whole_number(flags, "--num_processes", machines) > 1 and not names & _MODE_FLAGS:
        added.append("--multi_gpu")  # only means "use torchrun"; it needs no GPU
        if "--cpu" in flags:
            flags = [flag for flag in flags if flag != "--cpu"]
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if machines == 1 and "--main_process_port" not in names:
            added += ["--main_process_port", "0"]
    if machines > 1 and "--machine_rank" not in names and "SLURM_NODEID" in os.environ:
        added += ["--machine_rank", os.environ["SLURM_NODEID"]]
    return ["--quiet", *flags, *added]


def supervise(command: list[str], requeue_status: int) -> int:
    """Runs the launcher deaf to stop signals, and passes them to its workers.

    A launcher that hears SIGTERM kills its workers after 5 or 30 seconds, saved or not, and SIGUSR1 kills the
    launcher itself. The workers inherit the blocked signals and unblock them once they can act on them.
    """
    received: list[int] = []

    def remember(number: int, _frame: FrameType | None) -> None:
        received.append(number)

    for number in STOP_SIGNALS:
        signal.signal(number, remember)
    with stop_signals_blocked():
        launcher = subprocess.Popen(command, env={**os.environ, "TRAINYARD_SUPERVISOR": str(os.getpid())})
    while True:
        with suppress(subprocess.TimeoutExpired):
            status = launcher.wait(timeout=0.2)
            break
        if received:  # again and again, since the workers may not exist yet
            with suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(launcher.pid).children():
                    worker.send_signal(_passed_on(received))
    ignore_stop_signals()
    if status == 0 and signal.SIGUSR1 in received:
        return requeue_status
    return status if status >= 0 else 128 - status


def _passed_on(received: list[int]) -> int:
    if received.count(signal.SIGINT) > 1:
        return signal.SIGKILL  # a second Ctrl-C does not wait for the save
    return signal.SIGUSR1 if signal.SIGUSR1 in received else signal.SIGTERM


def _without(arguments: list[str], flag: str) -> list[str]:
    names = [_spelled_plainly(argument.partition("=")[0]) for argument in arguments]
    if flag not in names:
        return arguments
    start = names.index(flag)
    return arguments[:start] + arguments[start + (1 if "=" in arguments[start] else 2) :]


def run(arguments: list[str]) -> int:
    scripts = shipped_names("scripts", ".py")
    names = [argument.removeprefix("scripts/").removesuffix(".py") for argument in arguments]
    position = next((index for index, name in enumerate(names) if name in scripts), None)
    if position is None:
        if arguments == ["--version"]:
            print(__version__)
        elif not arguments or arguments[0] in ("-h", "--help"):
            recipes, presets = shipped_names("recipes", ".yaml"), shipped_names("ds_configs", ".json")
            listed = {"scripts": scripts, "recipes": recipes, "presets": presets}
            print(USAGE.format(root=ROOT, **{key: ", ".join(value) for key, value in listed.items()}))
        else:
            raise UserError(f"name one of the scripts: {', '.join(scripts)}")
        return 0

    launcher_flags, script_flags = arguments[:position], arguments[position + 1 :]
    script = str(ROOT / "scripts" / f"{names[position]}.py")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if not names[position].startswith("train_") or {"-h", "--help"} & set(script_flags):
        if launcher_flags and not names[position].startswith("train_"):
            raise UserError(f"{names[position]} runs in one process: its flags go after its name")
        os.execv(sys.executable, [sys.executable, script, *script_flags])
    requeue_status = _whole_number(launcher_flags, "--requeue_status", 0)
    launcher_flags = complete_launcher_flags(_without(launcher_flags, "--requeue_status"))
    # -P keeps the current folder, which may hold its own `training/`, off the import path.
    launcher = [sys.executable, "-P", "-m", "accelerate.commands.launch"]
    return supervise([*launcher, *launcher_flags, script, *script_flags], requeue_status)


def main() -> None:
    with exit_on_explained_error():
        sys.exit(run(sys.argv[1:]))
