"""How much of the host's memory this process may still take."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def local_world_size() -> int:
    """The ranks that share this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def available_bytes() -> int:
    """SLURM and Docker limit a job through control groups, which the host's own figure knows nothing of."""
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "":  # version 2
            yield from _room(_CGROUPS, group, "memory.max", ("anon", "shmem"))
        elif "memory" in controllers.split(","):
            yield from _room(_CGROUPS / "memory", group, "memory.limit_in_bytes", ("total_rss", "total_shmem"))


def _room(root: Path, group: str, limit_file: str, used_keys: tuple[str, ...]) -> Iterator[int]:
    """Gives the room in the group and in each limited one above it. Cached files give way, so they are room."""
    relative = Path(group.lstrip("/"))
    for folder in (relative, *relative.parents):
        with suppress(OSError, ValueError):  # no such group in this container, or the limit is "max"
            limit = int((root / folder / limit_file).read_text())
            usage = dict(line.split() for line in (root / folder / "memory.stat").read_text().splitlines())
            yield limit - sum(int(usage.get(key, 0)) for key in used_keys)
