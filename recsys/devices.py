"""Which device a setting stands for, and how much memory and how many cores there are."""

import math
import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from recsys import _address_limits
from recsys.errors import ConfigError

Device = torch.device | str | int | None
HOST = torch.device("cpu")
# Tables that would take more of a GPU than this go to the host, of which they may pin as much.
USABLE_SHARE = 0.9
CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def choose_device(setting: str) -> torch.device:
    """Under a launcher, `auto` and `cuda` give each process of a host its own GPU."""
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if setting == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", setting)
    if match is None:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {setting!r}")
    found = torch.cuda.device_count()
    index = int(match[1] or int(os.environ.get("LOCAL_RANK", 0)) % max(found, 1))
    if index >= found:
        raise ConfigError(f"device is {setting!r}, but PyTorch finds {found} CUDA devices")
    return torch.device("cuda", index)


@contextmanager
def plain_modes() -> Iterator[None]:
    """The caller's default type and device, and any autocast, do not reach the block."""
    with ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # Otherwise it would slow every call for nothing.
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def identify(device: torch.device) -> str:
    """Equal for processes that use the same memory. A scheduler may show each its own GPU as number 0."""
    is_gpu = device.type == "cuda"
    return str(torch.cuda.get_device_properties(device).uuid) if is_gpu else socket.gethostname()


def device_memory(device: torch.device, sharers: int = 1) -> int | None:
    """The most bytes that each of `sharers` processes can have on a device. None if there is no telling."""
    if device.type == "cuda":
        allowed = torch.cuda.get_per_process_memory_fraction(device.index)
        total = torch.cuda.get_device_properties(device).total_memory
        return min(total // sharers, int(total * allowed))
    limits = []
    if device.type == "cpu":
        with suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // sharers)
        for limit_file in CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                limits.append(int(limit_file.read_text()) // sharers)
        limits += _address_limits()
    return min(limits, default=None)


def free_memory(device: torch.device) -> int:
    """The bytes of a GPU that nobody holds, and that this process may take."""
    allowed = (device_memory(device) or 0) - torch.cuda.memory_reserved(device)
    return min(torch.cuda.mem_get_info(device)[0], allowed)


def available_cores(sharers: int | None = None) -> int:
    """How many threads each of `sharers` processes can keep busy. By default they are this host's ranks."""
    sharers = sharers or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(math.ceil(min([_affinity(), *_cpu_quotas()])) // sharers, 1)


@contextmanager
def threads_that_fit() -> Iterator[None]:
    """Within the block torch has no more threads than there are cores, unless the user chose their number."""
    threads, cores = torch.get_num_threads(), available_cores()
    # torch does not say whether its number was set. Its own choice is the affinity or the physical cores.
    is_chosen = threads not in (_affinity(), torch.get_num_interop_threads())
    with ExitStack() as stack:
        if threads > cores and not (is_chosen or os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}):
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(cores)
        yield


@contextmanager
def without_spinning() -> Iterator[None]:
    """Within the block OpenMP's waiting threads soon sleep, unless the environment says how they wait.

    By default they spin for milliseconds, on a core that the thread which they wait for may need. The policy
    is fixed as torch is imported. But GNU's runtime spins only briefly while it has more threads than there
    are cores, so this holds enough idle teams for that. See GOMP_SPINCOUNT in its manual.
    """
    workers, is_chosen = (
        torch.get_num_threads() - 1,
        os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"},
    )
    with ExitStack() as stack:
        for _ in range(_affinity() // workers if workers and not is_chosen else 0):
            # A thread gets a team at its first parallel op, and keeps it until it ends.
            leader = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="recsys-idle"))
            leader.submit(lambda: torch.ones(1 << 17, device=HOST)).result()
        yield


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quotas() -> Iterator[float]:
    """In cores, of this process's cgroup and those above it. A container may see its own as the root."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only version 1 of cgroups names its controllers.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / controllers / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No limit is "max", or in version 1 it is -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


def check_host_memory(need: int, memory: float | None, what: str) -> None:
    """Pinned memory cannot be swapped out, so asking for too much could take the machine down."""
    if memory is not None and need > memory:
        raise ValueError(
            f"{what} do not fit on the host: they need {format_bytes(need)}, and it has "
            f"{format_bytes(memory)}; use fewer rows or columns, a 16-bit type, or more hosts"
        )


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
