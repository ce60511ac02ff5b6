"""The time and memory that a call takes on a device. All times are microseconds per call."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.common.runner import Row
from benchmarks.common.workloads import NUM_BATCHES
from recsys.torch_private import clear_cublas_workspaces

Call = Callable[[int], object]  # takes the number of a batch


def _rounds(call: Call, rounds: int, device: torch.device) -> None:
    for index in range(rounds * NUM_BATCHES):
        call(index % NUM_BATCHES)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _warm_up(call: Call, device: torch.device, warm: bool) -> None:
    """Compile, then keep going: right after tables are freed and made, every contender runs slower."""
    _rounds(call, 1, device)
    end = time.perf_counter() + (0.15 if device.type == "cuda" and not warm else 0)
    while time.perf_counter() < end:
        _rounds(call, 1, device)


def wall_time(call: Call, device: torch.device, *, warm: bool = False) -> float:
    """The median of five spans with the queue kept full."""
    rounds, spans = 4 if device.type == "cuda" else 1, []
    _warm_up(call, device, warm)
    for _ in range(5):
        start = time.perf_counter()
        _rounds(call, rounds, device)
        spans.append(time.perf_counter() - start)
    return statistics.median(spans) / (rounds * NUM_BATCHES) * 1e6


def _profile(call: Call, device: torch.device, warm: bool, apart: str | None) -> Row:
    """GPU time by kernel, copies and fills included, longest first."""
    rounds = 2
    _warm_up(call, device, warm)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _rounds(call, rounds, device)
    times: Counter[str] = Counter()
    events = [
        at for at in profiler.events() if at.device_type == DeviceType.CUDA and not at.is_user_annotation
    ]
    for event in events:
        times[event.name[:100]] += event.device_time / (rounds * NUM_BATCHES)
    left_out = sum(us for name, us in times.items() if apart and apart in name.lower())
    row = {"gpu_us": sum(times.values()) - left_out, "launches": len(events) / (rounds * NUM_BATCHES)}
    return row | {"kernels": dict(times.most_common())} | ({f"{apart}_us": left_out} if left_out else {})


def measure(
    call: Call,
    device: torch.device,
    *,
    profiled: bool,
    warm: bool = False,
    baseline: int = 0,
    apart: str | None = None,
) -> Row:
    """GPU times if `profiled`, and otherwise the wall time and the peak memory.

    Args:
        warm: The caller has warmed the device up.
        baseline: The allocated bytes that the peak leaves out.
        apart: The kernels with this in their names are counted apart from the GPU time.
    """
    if profiled:
        return _profile(call, device, warm, apart)
    if device.type != "cuda":
        return {"wall_us": wall_time(call, device, warm=warm)}
    # The warm-up follows, so the peak covers the capture of a CUDA graph, and with it the graph's memory.
    torch.cuda.reset_peak_memory_stats(device)
    wall = wall_time(call, device, warm=warm)
    return {"wall_us": wall, "peak_mib": (torch.cuda.max_memory_allocated(device) - baseline) / 2**20}


def free_memory(device: torch.device) -> int:
    """Release the last contender, and return the bytes still allocated."""
    gc.collect()
    if device.type != "cuda":
        return 0
    # These would be charged to whoever first multiplied matrices.
    clear_cublas_workspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(device)


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written per microsecond by a large copy."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_time(lambda _: target.copy_(source), device)
