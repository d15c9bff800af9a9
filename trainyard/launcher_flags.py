"""Reads and completes the flags of `accelerate launch`."""

import os
import re
from pathlib import Path

from trainyard.errors import UserError


def _name_of(argument: str) -> str:
    """Accelerate takes `--num-processes=2` as well as `--num_processes 2`."""
    return argument[:2] + argument[2:].partition("=")[0].replace("-", "_")


def flag_value(arguments: list[str], flag: str) -> str | None:
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        if _name_of(argument) == flag:
            return argument.partition("=")[2] if "=" in argument else following
    return None


def whole_number(arguments: list[str], flag: str, default: int) -> int:
    value = flag_value(arguments, flag)
    if value is not None and not value.isdecimal():
        raise UserError(f"{flag} needs a whole number, not {value!r}")
    return default if value is None else int(value)


def without_flag(arguments: list[str], flag: str) -> list[str]:
    names = list(map(_name_of, arguments))
    if flag not in names:
        return arguments
    start = names.index(flag)
    return arguments[:start] + arguments[start + (1 if "=" in arguments[start] else 2) :]


def _config_chooses_an_engine(flags: list[str]) -> bool:
    """Whether Accelerate's config file asks for something that --multi_gpu would switch off."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = Path(flag_value(flags, "--config_file") or Path(home, "accelerate/default_config.yaml")).expanduser()
    text = path.read_text(errors="replace") if path.is_file() else ""
    return bool(re.search(r"""(?m)^[\s"{]*distributed_type["\s:']+(DEEPSPEED|FSDP|MEGATRON_LM)""", text))


def complete_launcher_flags(flags: list[str]) -> list[str]:
    """Adds what Accelerate needs to really start the processes that were asked for."""
    names = set(map(_name_of, flags))
    machines = whole_number(flags, "--num_machines", 1)
    added = []
    if whole_number(flags, "--num_processes", machines) > 1:
        if not (names & {"--multi_gpu", "--use_deepspeed", "--use_fsdp"} or _config_chooses_an_engine(flags)):
            added.append("--multi_gpu")  # only means "use torchrun"; it needs no GPU
        if machines == 1 and "--main_process_port" not in names:
            added += ["--main_process_port", "0"]
    if machines > 1 and "--machine_rank" not in names and "SLURM_NODEID" in os.environ:
        added += ["--machine_rank", os.environ["SLURM_NODEID"]]
    if machines > 1 and "--deepspeed_multinode_launcher" not in names:
        # The default starts the other nodes itself, and writes the environment, tokens included, to a file.
        added += ["--deepspeed_multinode_launcher", "standard"]
    return ["--quiet", *flags, *added]
