"""What to start: a script with its flags, devices and environment, as a list of arguments and as a line to paste."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainyard.errors import UserError
from trainyard.shipped import ROOT

CPU, PASSWORD = "cpu", "TRAINYARD_WEBUI_PASSWORD"
_DEVICES = "CUDA_VISIBLE_DEVICES"
_MOST_PROCESSES = 64
_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|(API)?KEY|SECRET|PASS(WORD|WD)?|CREDENTIALS?|AUTH)(_|$)")
_SECRET_VALUE = re.compile(r"://[^/\s]*:[^/\s]*@|^hf_\w{20}")


@dataclass
class Launch:
    script: str
    flags: list[str]
    devices: list[str]
    processes: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    """Without secrets."""
    directory: str = field(default_factory=os.getcwd)

    @property
    def command(self) -> list[str]:
        # -P keeps the current folder off the import path.
        return [
            sys.executable,
            "-P",
            "-m",
            "trainyard",
            "--num_processes",
            str(self.processes),
            self.script,
            *self.flags,
        ]

    @property
    def variables(self) -> dict[str, str]:
        return {**self.environment, _DEVICES: ",".join(device for device in self.devices if device != CPU)}

    @property
    def assignments(self) -> str:
        return _assigning(self.environment)

    def line(self) -> str:
        return self._line(self.variables, self.command)

    def sbatch_line(self) -> str:
        """SLURM chooses the GPUs. The batch file needs the `trainyard` command on the PATH."""
        variables = {
            **(self.variables if CPU in self.devices else self.environment),
            "PROCESSES_PER_NODE": str(self.processes),
        }
        gpus = [] if CPU in self.devices else ["--gpus-per-node", str(self.processes)]
        return self._line(
            variables, ["sbatch", "--nodes", "1", *gpus, str(ROOT / "slurm/train.sbatch"), self.script, *self.flags]
        )

    def _line(self, variables: Mapping[str, str], command: Sequence[str]) -> str:
        return f"cd {shlex.quote(self.directory)} && {_assigning(variables)} {shlex.join(command)}"


def _assigning(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def gpu_names() -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them. Counting makes no CUDA context."""
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get(_DEVICES)
    return visible.replace(" ", "").split(",")[:count] if visible else [*map(str, range(count))]


def count_processes(devices: Sequence[str], typed: str) -> int:
    if not devices or (CPU in devices and len(devices) > 1):
        raise UserError("choose either the CPU, or one or more GPUs")
    if (
        not re.fullmatch("[0-9]{1,3}", typed := typed.strip() or str(len(devices)))
        or not 0 < int(typed) <= _MOST_PROCESSES
    ):
        raise UserError(f"the number of processes must be from 1 to {_MOST_PROCESSES}")
    if CPU not in devices and int(typed) != len(devices):
        raise UserError(f"{typed} processes need as many GPUs, but {len(devices)} are chosen")
    return int(typed)


def split_words(text: str, what: str) -> list[str]:
    """Quotes group words as in a shell, but nothing is expanded."""
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise UserError(f"{what}: {str(error).lower()}") from None


def read_variables(plain: str, secret: str) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that may be shown, and the secrets. One that looks secret is one, wherever it was typed."""
    shown, secrets = _assignments(plain, "environment"), _assignments(secret, "secrets")
    secrets = {name: value for name, value in shown.items() if is_secret(name, value)} | secrets
    return {name: value for name, value in shown.items() if name not in secrets}, secrets


def _assignments(text: str, what: str) -> dict[str, str]:
    variables = {}
    for number, word in enumerate((word for word in split_words(text, what) if word != "export"), 1):
        if not (found := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=([^\0]*)", word)):
            raise UserError(f"{what}: item {number} is not NAME=value. Put quotes around a value with spaces")
        if found[1] == _DEVICES:
            raise UserError(f"{what}: {_DEVICES} follows from the devices that are chosen")
        variables[found[1]] = found[2]
    return variables


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def child_environment(*additions: Mapping[str, str]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != PASSWORD}
    for variables in additions:
        environment.update(variables)
    # An installed copy keeps `webui` and the rest in its bundle.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONUNBUFFERED": "1"}


def secret_values(environment: Mapping[str, str], secret_names: Sequence[str] = ()) -> list[str]:
    """Without short ones: the 1 of a switch with TOKEN in its name would blot out the whole log."""
    return [
        value
        for name, value in environment.items()
        if (name in secret_names or is_secret(name, value)) and len(value) >= 6
    ]


def masked(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
