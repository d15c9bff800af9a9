"""Which card a process gets, and the environment that gives it one. This file must not import torch."""

import hashlib
import importlib.util
import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# The name, the compute capability and the memory in GB.
MODELS = {"h100": ("NVIDIA H100 80GB HBM3", 90, 80), "a10": ("NVIDIA A10", 86, 24), "t4": ("Tesla T4", 75, 16)}


@dataclass(frozen=True)
class Card:
    model: str = "h100"
    memory_gb: float | None = None
    builds_triton: bool = False
    """Also takes each compiled graph through Inductor, Triton and ptxas for this card."""
    traces_backward: bool = True
    """Without it, Dynamo's graphs run as they are. That halves a test whose graphs other tests trace in full."""

    def environment(self, count):
        """`LD_PRELOAD` counts only for an interpreter that starts with it."""
        name, capability, gigabytes = MODELS[self.model]
        return {
            "LD_PRELOAD": str(runtime_library()),
            "SIMULATED_NAME": name,
            "SIMULATED_CAPABILITY": str(capability),
            "SIMULATED_BYTES": str(int((self.memory_gb or gigabytes) * 2**30)),
            "SIMULATED_CARDS": str(count),
            "SIMULATED_TRITON": "1" if self.builds_triton else "",
            "SIMULATED_BACKEND": "aot_eager" if self.traces_backward else "eager",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
            "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's eager Triton kernels cannot run here
        }


@cache
def runtime_library():
    source = Path(__file__).with_name("runtime.c")
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    digest = hashlib.sha256(source.read_bytes() + bytes(packages)).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"simulated-card-{os.getuid()}-{digest}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    library = folder / "libcuda.so.1"
    if not library.exists():
        draft = folder / f"draft-{os.getpid()}"
        headers = [f"-I{packages}/nvidia/cu13/include", f"-I{packages}/triton/backends/nvidia/include"]
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, source, "-o", draft], check=True
        )
        draft.rename(library)
    return library
