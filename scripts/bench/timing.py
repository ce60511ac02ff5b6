"""Clocks. All times are microseconds per call."""

import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.workloads import NUM_BATCHES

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
    """The median of five spans with the queue kept full. A profiler, once started, slows every launch."""
    rounds, spans = 4 if device.type == "cuda" else 1, []
    _warm_up(call, device, warm)
    for _ in range(5):
        start = time.perf_counter()
        _rounds(call, rounds, device)
        spans.append(time.perf_counter() - start)
    return statistics.median(spans) / (rounds * NUM_BATCHES) * 1e6


def kernel_times(call: Call, device: torch.device) -> dict[str, float]:
    """GPU time by kernel, copies and fills included, longest first."""
    return kernel_profile(call, device)[0]


def kernel_profile(call: Call, device: torch.device, *, warm: bool = False) -> tuple[dict[str, float], float]:
    """Those times, and the number of launches."""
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
    return dict(times.most_common()), len(events) / (rounds * NUM_BATCHES)


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written per microsecond by a large copy."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_time(lambda _: target.copy_(source), device)
