"""Runs each contender on each case: first agreement, wall time and memory, then GPU time."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from bench import lookups, quantized, timing, training
from bench.lookups import Entry, Job
from bench.workloads import DROP_IN, Workload
from recsys import layers
from recsys.torch_private import clear_cublas_workspaces

Contenders = dict[str, Callable[[Job], Entry]]

_FUSED: Contenders = {
    "recsys": lookups.ours,
    "fbgemm": lookups.fbgemm,
    "torchrec-triton": lookups.torchrec_triton,
}
_LOOKUPS: Contenders = _FUSED | {"pytorch": lookups.pytorch}
_DROP_INS: Contenders = {"recsys": partial(lookups.drop_in, layers), "pytorch": partial(lookups.drop_in, nn)}
_QUANTIZED: Contenders = {"recsys": quantized.ours, "fbgemm": quantized.fbgemm}
DROP_IN_CASES = ("bag", "bag-freq", "embedding", "embedding-freq")
CASES: dict[str, Contenders] = {
    "forward": _LOOKUPS,
    "step": _LOOKUPS,
    "step-fp16": _FUSED,
    **dict.fromkeys(("int8", "int4"), _QUANTIZED),
    "train": {"recsys": training.ours, "torchrec": training.torchrec},
    **dict.fromkeys(DROP_IN_CASES, _DROP_INS),
}
PEER_MODULES = {
    "fbgemm": "fbgemm_gpu",
    "torchrec": "torchrec",
    "torchrec-triton": "torchrec.distributed.triton_tbe",
}
# Relative error. On a GPU, FBGEMM decodes quantized rows to fp16. Updates to fp16 are rounded at random.
TOLERANCES = {"step-fp16": 1e-3, "int8": 2e-3, "int4": 2e-3, "train": 1e-3}
# FBGEMM computes a gradient for per-sample weights even if nobody asks for one.
UNREQUESTED_KERNEL = "grad_indice_weights"


@dataclass
class Measurement:
    workload: str
    case: str
    contender: str
    absent: bool = False
    floor_us: float | None = None
    error: float | None = None  # relative to our result
    wall_us: float | None = None
    peak_bytes: int | None = None
    gpu_us: float | None = None  # without `unrequested_us`
    unrequested_us: float = 0.0
    kernels: dict[str, float] = field(default_factory=dict)


def _applies(case: str, name: str, workload: Workload) -> bool:
    return (case in DROP_IN_CASES) == (name in DROP_IN) and (case != "train" or workload.tower is not None)


def _can_run(contender: str, device: torch.device) -> bool:
    if contender == "torchrec-triton" and (device.type != "cuda" or not _can_run("torchrec", device)):
        return False
    return contender not in PEER_MODULES or find_spec(PEER_MODULES[contender]) is not None


def _jobs(
    workloads: dict[str, Workload], cases: list[str], device: torch.device
) -> Iterator[tuple[str, Job]]:
    for name, workload in workloads.items():
        batches = workload.batches(device)
        yield from (
            (name, Job(case, workload, batches, device)) for case in cases if _applies(case, name, workload)
        )


def _free_memory(device: torch.device) -> int:
    """Release the last contender, and return the bytes still allocated."""
    gc.collect()
    if device.type != "cuda":
        return 0
    # These would be charged to whoever first multiplied matrices.
    clear_cublas_workspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(device)


def _check_and_time(row: Measurement, job: Job, expected: Tensor | None) -> Tensor | None:
    """Fill in `row`. Returns the result that later contenders must agree with."""
    baseline, on_gpu = _free_memory(job.device), job.device.type == "cuda"
    entry = CASES[job.case][row.contender](job)
    if entry.result is not None:
        result = entry.result().detach().float()
        if expected is None:
            expected = result
            baseline += result.nbytes
        else:
            row.error = float((result - expected).norm() / expected.norm())
            if not row.error <= TOLERANCES.get(job.case, 1e-4):
                raise AssertionError(
                    f"{row.contender} differs by {row.error:.2g} on {row.workload} {row.case}"
                )
        del result
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(job.device)
    # The warm-up is inside, so the peak covers the capture of a CUDA graph, and with it the graph's memory.
    row.wall_us = timing.wall_time(entry.call, job.device)
    if on_gpu:
        row.peak_bytes = torch.cuda.max_memory_allocated(job.device) - baseline
    return expected


def measure(
    workloads: dict[str, Workload], cases: list[str], contenders: list[str], device: torch.device
) -> Iterator[Measurement]:
    """Yields each row when its wall time is known. GPU times are filled in after the last one."""
    rate, rows = timing.copy_rate(device), {}
    for name, job in _jobs(workloads, cases, device):
        expected, floor = None, job.workload.floor_bytes(job.case, job.batches[0])
        for contender in (contender for contender in CASES[job.case] if contender in contenders):
            row = Measurement(name, job.case, contender, floor_us=floor and floor / rate)
            row.absent = not _can_run(contender, device)
            if not row.absent:
                expected = _check_and_time(row, job, expected)
                rows[name, job.case, contender] = row
            yield row

    for name, job in _jobs(workloads, cases, device) if device.type == "cuda" else ():
        for contender, build in CASES[job.case].items():
            if (timed := rows.get((name, job.case, contender))) is not None:
                _free_memory(device)
                timed.kernels = timing.kernel_times(build(job).call, device)
                timed.unrequested_us = sum(
                    us for kernel, us in timed.kernels.items() if UNREQUESTED_KERNEL in kernel
                )
                timed.gpu_us = sum(timed.kernels.values()) - timed.unrequested_us
