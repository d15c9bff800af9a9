"""Which device a rank computes on, and the GPUs that it must not pass over in silence."""

import os
import subprocess
import warnings

import torch

from trainyard.errors import UserError

_NO_GPUS = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES; the last is SLURM's
_SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # lists of GPU numbers, which may be "0"
_FIRST_GPU_FILE = "/dev/nvidia0"
_WAYS_OUT = "See docs/clusters.md for drivers and wheels. To train on the CPU all the same, add --use_cpu true"


def keep_to_cpu() -> None:
    """Hides the GPUs from every library in this process, and from the processes that it starts."""
    os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")


def asked_for_cpu() -> bool:
    by_accelerate = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return by_accelerate or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS


def uses_gpu() -> bool:
    return not asked_for_cpu() and torch.cuda.is_available()


def unusable_gpus() -> str | None:
    """Why this process would compute on the CPU, although it has GPUs and nobody asked for that."""
    if asked_for_cpu() or torch.cuda.is_available():
        return None
    evidence = _sign_of_gpus()
    if evidence is None:
        return None
    return f"there are GPUs ({evidence}), but torch cannot use them: {_why_cuda_fails()}. {_WAYS_OUT}"


def claim_device() -> torch.device:
    problem = unusable_gpus()
    if problem:
        raise UserError(problem)
    if not uses_gpu():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"more processes than the {torch.cuda.device_count()} GPU(s) of this node: lower --num_processes"
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=device).item()  # a wheel without kernels for this GPU fails only here
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {index}: {_first_line(error)}. {_WAYS_OUT}"
        ) from None
    return device


def _sign_of_gpus() -> str | None:
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0"):
        return f"SLURM_GPUS_ON_NODE={os.environ['SLURM_GPUS_ON_NODE']}"
    for variable in (*_SLURM_GPUS, "CUDA_VISIBLE_DEVICES"):
        if os.environ.get(variable):
            return f"{variable}={os.environ[variable]}"
    listed = _gpus_of_the_driver()
    if listed:
        return f"nvidia-smi lists {listed}"
    # A job without GPUs on a GPU node sees this file too, but may not open it.
    return f"{_FIRST_GPU_FILE} exists" if os.access(_FIRST_GPU_FILE, os.R_OK | os.W_OK) else None


def _gpus_of_the_driver() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _why_cuda_fails() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    cause = "it finds none"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()  # unlike `is_available`, it says what is wrong
    except RuntimeError as error:
        cause = _first_line(error)
    needed = " and needs driver 580 or later" if torch.version.cuda.startswith("13.") else ""
    return f"{cause} (torch {torch.__version__} is built for CUDA {torch.version.cuda}{needed})"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
