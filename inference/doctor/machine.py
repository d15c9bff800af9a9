"""What any run needs of the nodes: the same software, cards, a compiler, a network and a shared folder."""

import fcntl
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from inference.doctor.report import Finding
from training.launch.startup import VISIBILITY_SECONDS, versions
from training.launch.world import World
from training.options import DTYPES, Precision
from trainyard.compiled import obstacle_to_triton

_ALL_REDUCE_BYTES = {"cuda": 2**28, "cpu": 2**24}
_MATRIX_SIZE = 2048


def seconds_each(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The mean time of a call, after one that warms up."""
    work()
    _wait_for(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    _wait_for(device)
    return (time.perf_counter() - started) / repeats


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_rate(device: torch.device, precision: str, size: int = _MATRIX_SIZE) -> float:
    """Operations a second, in the product of two square matrices."""
    left, right = torch.randn(2, size, size, device=device, dtype=DTYPES[precision])
    return 2 * size**3 / seconds_each(lambda: torch.nn.functional.linear(left, right), device, repeats=2)


def check_versions(world: World) -> list[Finding]:
    by_rank = world.gather((socket.gethostname(), versions()))
    _, on_main = by_rank[0]
    for rank, (host, theirs) in enumerate(by_rank):
        for name, version in on_main.items():
            if theirs[name] != version:
                detail = f"rank {rank} on {host} has {name} {theirs[name]}, but rank 0 has {version}"
                return [Finding("versions", "failed", detail)]
    return [Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in on_main.items()))]


def check_cards(world: World, precision: Precision) -> list[Finding]:
    """`World` has already refused GPUs that torch cannot use."""
    if world.device.type != "cuda":
        return [Finding("cards", "skipped", f"no GPU is in use, so {world.size} process(es) run on the CPU")]
    card = torch.cuda.get_device_properties(world.device)
    free, _ = torch.cuda.mem_get_info(world.device)
    kinds = Counter(world.gather(f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GB)"))
    detail = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    detail += f", CUDA {torch.version.cuda}, {precision}"
    if free < card.total_memory / 2:
        advice = "Other programs hold that memory. nvidia-smi lists them: end them, or choose other GPUs"
        return [Finding("cards", "failed", f"{detail}. Only {free / 2**30:.1f} GB are free", advice)]
    return [Finding("cards", "ok", detail)]


def check_compiler(world: World) -> list[Finding]:
    if world.device.type != "cuda":
        return [Finding("compiler", "skipped", "a run on the CPU does not compile unless it is asked to")]
    obstacle = obstacle_to_triton()
    if obstacle:
        return [Finding("compiler", "failed", obstacle)]
    return [Finding("compiler", "ok", "Triton has a C compiler and Python's headers")]


def check_all_reduce(world: World) -> list[Finding]:
    if world.size == 1:
        return [Finding("all_reduce", "skipped", "there is one process. Start the doctor as you start your runs")]
    size = _ALL_REDUCE_BYTES[world.device.type]
    values = torch.full((size // 4,), world.rank + 1.0, device=world.device)
    dist.all_reduce(values)
    is_right = bool((values == world.size * (world.size + 1) / 2).all())
    seconds = world.max([seconds_each(lambda: dist.all_reduce(values.zero_()), world.device, repeats=3)])[0]
    if not is_right:
        return [Finding("all_reduce", "failed", "the sum over the ranks is wrong")]
    # As nccl-tests counts it: each byte goes round the ring twice.
    bandwidth = size / seconds * 2 * (world.size - 1) / world.size / 1e9
    nodes = len(set(world.gather(socket.gethostname())))
    detail = f"{world.size} ranks on {nodes} node(s) sum {size // 2**20} MB at a bus bandwidth of {bandwidth:.1f} GB/s"
    return [Finding("all_reduce", "ok", detail, figures={"bus_gigabytes_per_second": bandwidth})]


def check_shared_folder(world: World, folder: Path) -> list[Finding]:
    """Each rank writes a file into `folder`, and looks for those of the others."""
    files = [folder / f"rank-{rank}" for rank in range(world.size)]
    try:
        with files[world.rank].open("w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        problem = None
    except OSError as error:
        problem = f"a file in {folder.parent} cannot be written and locked: {error.strerror}"
    if any(world.gather(problem)):
        return [Finding("run_folder", "failed", problem)] if problem else []

    deadline = time.monotonic() + VISIBILITY_SECONDS
    while not all(map(Path.exists, files)) and time.monotonic() < deadline:
        time.sleep(0.2)
    unseen = [rank for rank, file in enumerate(files) if not file.exists()]
    if unseen:
        detail = f"{socket.gethostname()} does not see what rank {unseen[0]} wrote into {folder.parent}"
        return [Finding("run_folder", "failed", detail)]
    free = shutil.disk_usage(folder).free / 1e9
    detail = f"{world.size} rank(s) share {folder.parent}, which has file locks and {free:.0f} GB free"
    return [Finding("run_folder", "ok", detail, figures={"free_gigabytes": free})]
