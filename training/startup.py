"""Everything that is settled and checked before a script touches its data."""

import importlib.metadata
import logging
import os
import platform
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from training import command_line
from training.deepspeed_config import DeepSpeedConfig, load_deepspeed_config
from training.folder import Folder
from training.options import TrainingOptions
from training.world import World, supports, uses_gpu
from trainyard import __version__
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
Options = TypeVar("Options", bound=TrainingOptions)
_SAME_EVERYWHERE = ("torch", "accelerate", "deepspeed", "transformers", "datasets", "numpy")
VISIBILITY_SECONDS = 60.0  # NFS clients cache a missing file for this long


def resolve_options(
    options_class: type[Options], arguments: Sequence[str], script: str, description: str
) -> tuple[Options, DeepSpeedConfig | None]:
    """Flags, then config files, then the DeepSpeed JSON, then the launcher's precision, then defaults."""
    given = command_line.read_given(options_class, arguments, description)
    if "precision" not in given and (launched := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        if launched not in ("bf16", "fp16"):
            raise UserError(f"Accelerate's mixed_precision {launched} is not supported: use bf16 or fp16")
        given["precision"] = launched
    options, deepspeed = settle_options(options_class, given, script, int(os.environ.get("WORLD_SIZE", "1")))
    bf16_allowed = not deepspeed or deepspeed.get("bf16.enabled") is not False
    options.precision = options.precision or ("bf16" if uses_gpu() and supports("bf16") and bf16_allowed else "fp32")
    if not supports(options.precision):
        device, instead = ("GPU", "fp16 or fp32") if uses_gpu() else ("CPU", "bf16 or fp32")
        raise UserError(f"this {device} does not support {options.precision}. Use --precision {instead}")
    return options, deepspeed


def settle_options(
    options_class: type[Options], given: Mapping[str, Any], script: str, processes: int
) -> tuple[Options, DeepSpeedConfig | None]:
    """The part that does not depend on the device, which a launcher can check beforehand."""
    if deepspeed := load_deepspeed_config(given.get("deepspeed")):
        given = deepspeed.adopt_into(dict(given), processes)
    defaults = {"output_dir": str(Path("outputs", script)), **options_class.defaults_for(given)}
    options = command_line.build(options_class, command_line.overlay(options_class, defaults, given))
    options.output_dir = str(Path(options.output_dir).expanduser().resolve())
    if options.resume_from_checkpoint:  # spelled the same after it has been pruned
        options.resume_from_checkpoint = str(Path(options.resume_from_checkpoint).expanduser().resolve())
    return options, deepspeed


def check_ranks_agree(world: World, options: TrainingOptions, folder: Folder) -> None:
    """All ranks must see the same run folder, and run the same versions with the same options."""
    deadline = time.monotonic() + min(VISIBILITY_SECONDS, options.ddp_timeout / 4)
    while not (visible := folder.is_visible()) and time.monotonic() < deadline:
        time.sleep(0.2)
    facts: dict[str, Any] = {"python": platform.python_version(), "trainyard": __version__}
    facts.update({name: _version(name) for name in _SAME_EVERYWHERE})
    facts.update({f"--{name}": value for name, value in asdict(options).items()})
    reports = world.gather((socket.gethostname(), visible, facts))
    for rank, (host, sees_folder, theirs) in enumerate(reports):
        for name, ours in reports[0][2].items():
            if theirs.get(name) != ours:
                raise UserError(f"rank {rank} on {host} has {name} {theirs.get(name)}, but rank 0 has {ours}")
        if not sees_folder:
            raise UserError(
                f"rank {rank} on {host} does not see {folder.path}. --output_dir must be on a shared file system"
            )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
