"""How much memory a device has, and how amounts of it are written."""

import os
from contextlib import suppress
from pathlib import Path

import torch

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_memory(device: torch.device) -> int | None:
    """All of the device's memory in bytes, used or not. None if there is no telling."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    if device.type == "cpu":
        with suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        with suppress(OSError, ValueError):
            limits.append(int(CONTAINER_LIMIT.read_text()))
    return min(limits, default=None)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
