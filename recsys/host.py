"""How much memory and how many cores this machine has. Preparing rows needs these, and no torch."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from recsys import _address_limits

CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory(sharers: int = 1) -> int | None:
    """The most bytes that each of `sharers` processes can have. None if there is no telling."""
    limits = _address_limits()
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // sharers)
    for limit_file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(limit_file.read_text()) // sharers)
    return min(limits, default=None)


def available_cores(sharers: int | None = None) -> int:
    """How many threads each of `sharers` processes can keep busy. By default they are this host's ranks."""
    sharers = sharers or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(math.ceil(min([affinity(), *_cpu_quotas()])) // sharers, 1)


def affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quotas() -> Iterator[float]:
    """In cores, of this process's cgroup and those above it. A container may see its own as the root."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only version 1 of cgroups names its controllers.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        leaf = Path(group.lstrip("/"))
        for folder in (CGROUPS / controllers / level for level in (leaf, *leaf.parents)):
            with suppress(OSError, ValueError):  # No limit is "max", or in version 1 it is -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
