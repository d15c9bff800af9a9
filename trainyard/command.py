"""The `trainyard` command: `accelerate launch` for a shipped script, from any folder."""

import os
import sys

from trainyard import __version__
from trainyard.errors import UserError, exit_on_explained_error
from trainyard.launcher_flags import complete_launcher_flags, whole_number, without_flag
from trainyard.shipped import ROOT, shipped_names
from trainyard.supervisor import supervise

USAGE = """usage: trainyard [launcher flags] SCRIPT [script flags]

scripts:   {scripts}
recipes:   {recipes}   (--config NAME)
DeepSpeed: {presets}   (--deepspeed NAME)
files in:  {root}

Launcher flags are those of `accelerate launch`, such as --num_processes and --num_machines, and:
  --requeue_status N   exit with N instead of 0 after SIGUSR1 has stopped the run
`trainyard SCRIPT --help` lists a script's flags."""


def run(arguments: list[str]) -> int:
    scripts = [name for name in shipped_names("scripts", ".py") if "/" not in name and name != "__init__"]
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
    is_launched = names[position].startswith("train_") or names[position] == "doctor"
    if not is_launched or {"-h", "--help"} & set(script_flags):
        if launcher_flags and not is_launched:
            raise UserError(f"{names[position]} runs in one process: its flags go after its name")
        os.execv(sys.executable, [sys.executable, script, *script_flags])
    if "--cpu" in launcher_flags:  # Accelerate would start one process, however many are asked for
        launcher_flags.remove("--cpu")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    requeue_status = whole_number(launcher_flags, "--requeue_status", 0)
    launcher_flags = complete_launcher_flags(without_flag(launcher_flags, "--requeue_status"))
    # -P keeps the current folder, which may hold its own `training/`, off the import path.
    launcher = [sys.executable, "-P", "-m", "accelerate.commands.launch"]
    return supervise([*launcher, *launcher_flags, script, *script_flags], requeue_status)


def main() -> None:
    with exit_on_explained_error():
        sys.exit(run(sys.argv[1:]))
