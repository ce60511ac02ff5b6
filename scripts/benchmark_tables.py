"""Time raw-id tables and host tables beside FBGEMM. docs/performance.md gives the method."""

import argparse
import gc
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import torch
from tabulate import tabulate

from bench import timing
from bench.arriving import CASES, Entry
from bench.lookups import Job
from bench.workloads import MAIN, Workload

# More than any clock takes after the warm-up.
TIMED_BATCHES = 170


@dataclass
class Measurement:
    workload: str
    case: str
    contender: str
    wall_us: float | None = None
    gpu_us: float | None = None
    new_rows: float | None = None  # admitted or fetched in a step
    evicted_rows: float | None = None
    kernels: dict[str, float] = field(default_factory=dict)


def _moved(entry: Entry) -> torch.Tensor:
    tables = entry.tables
    counters = [] if tables is None else [tables.counters(spec.name) for spec in tables.specs]
    return torch.tensor([list(own.values())[1:] for own in counters if own] or [[0, 0]]).sum(0)


def _time(row: Measurement, job: Job, warm_up: int, *, profiled: bool) -> torch.Tensor | None:
    """Returns what the tables then give for the first batch, if they are ours and have been trained."""
    gc.collect()
    torch.cuda.empty_cache()
    entry, turns = CASES[row.case][row.contender](job), count()

    def call(_: int) -> None:
        entry.call(next(turns))

    for index in range(warm_up):
        call(index)
    before = _moved(entry)
    if profiled:
        row.kernels = timing.kernel_profile(call, job.device, warm=True)[0]
        row.gpu_us = sum(row.kernels.values())
        return None
    row.wall_us = timing.wall_time(call, job.device, warm=True)
    if entry.tables is None:
        return None
    row.new_rows, row.evicted_rows = ((_moved(entry) - before) / (next(turns) - warm_up)).tolist()
    with torch.no_grad():
        return entry.tables.eval()(job.batches[0]) if row.case in ("plain", "cached") else None


def measure(
    workloads: dict[str, Workload], wanted: list[tuple[str, str]], device: torch.device, warm_up: int
) -> Iterator[Measurement]:
    """All wall times come first, because a profiler slows every later launch."""
    rows = {name: [Measurement(name, *pair) for pair in wanted] for name in workloads}
    for profiled in (False, True) if device.type == "cuda" else (False,):
        for name, workload in workloads.items():
            job, outputs = (
                Job("step", workload, workload.batches(device, count=warm_up + TIMED_BATCHES), device),
                [],
            )
            # A cache's kernels wait for the bus, and overlap.
            for row in (row for row in rows[name] if not (profiled and row.case == "cached")):
                if (output := _time(row, job, warm_up, profiled=profiled)) is not None:
                    outputs.append(output)
                    assert torch.equal(output, outputs[0]), f"{row} differs from the other tables"
                if not profiled:
                    yield row


def main() -> None:
    contenders = sorted({contender for case in CASES.values() for contender in case})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=("onehot", "multihot"), default=("onehot", "multihot")
    )
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--warm-up", type=int, default=300, help="steps before the clock starts")
    parser.add_argument("--json", type=Path, help="also write the results, with each kernel's time, here")
    options = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workloads = {name: MAIN[name] for name in options.workloads}
    if device.type == "cpu":
        workloads = {name: workload.capped(20_000, 16) for name, workload in workloads.items()}
        print("Scaled down to at most 20,000 rows a table and batches of 16.")
    absent = (
        {"fbgemm", "recsys-graph"}
        if device.type == "cpu"
        else set()
        if find_spec("fbgemm_gpu")
        else {"fbgemm"}
    )
    wanted = [
        (case, own)
        for case in options.cases
        for own in CASES[case]
        if own in set(options.contenders) - absent
    ]
    rows = []
    for row in measure(workloads, wanted, device, options.warm_up):
        print(*astuple(row)[:-1], file=sys.stderr)
        rows.append(row)
    headers = ("Workload", "Case", "Contender", "Wall µs", "GPU µs", "New rows", "Evicted")
    print(tabulate([astuple(row)[:-1] for row in rows], headers, "github", floatfmt=",.0f"))
    if options.json:
        options.json.write_text(json.dumps(list(map(asdict, rows)), indent=1) + "\n")


if __name__ == "__main__":
    main()
