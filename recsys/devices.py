"""Which device a setting stands for, how much memory it has, and how torch uses the cores."""

import os
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

from recsys.errors import ConfigError
from recsys.host import affinity, available_cores, format_bytes, host_memory

Device = torch.device | str | int | None
HOST = torch.device("cpu")
# Tables that would take more of a GPU than this go to the host, of which they may pin as much.
USABLE_SHARE = 0.9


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
    return host_memory(sharers) if device.type == "cpu" else None


def free_memory(device: torch.device) -> int:
    """The bytes of a GPU that nobody holds, and that this process may take."""
    allowed = (device_memory(device) or 0) - torch.cuda.memory_reserved(device)
    return min(torch.cuda.mem_get_info(device)[0], allowed)


@contextmanager
def threads_that_fit() -> Iterator[None]:
    """Within the block torch has no more threads than there are cores, unless the user chose their number."""
    threads, cores = torch.get_num_threads(), available_cores()
    # torch does not say whether its number was set. Its own choice is the affinity or the physical cores.
    is_chosen = threads not in (affinity(), torch.get_num_interop_threads())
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
        for _ in range(affinity() // workers if workers and not is_chosen else 0):
            # A thread gets a team at its first parallel op, and keeps it until it ends.
            leader = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="recsys-idle"))
            leader.submit(lambda: torch.ones(1 << 17, device=HOST)).result()
        yield


def check_host_memory(need: int, memory: float | None, what: str) -> None:
    """Pinned memory cannot be swapped out, so asking for too much could take the machine down."""
    if memory is not None and need > memory:
        raise ValueError(
            f"{what} do not fit on the host: they need {format_bytes(need)}, and it has "
            f"{format_bytes(memory)}; use fewer rows or columns, a 16-bit type, or more hosts"
        )
