"""Check and time sharded tables. docs/performance.md gives the method.

Under torchrun it compares every rank with one process, then times the step. Alone, it does that on one rank,
or with --simulate it runs one rank's share of a larger plan and projects the step from it.
"""

import argparse
import gc
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

from bench import sharding, simulation, timing
from bench.workloads import MAIN, UNUSUAL, Workload
from recsys.distributed.placement import SHARDINGS

Row = dict[str, Any]


def _profile(step: timing.Call, device: torch.device) -> Row:
    kernels, launches = timing.kernel_profile(step, device)
    in_nccl = sum(time for name, time in kernels.items() if "nccl" in name.lower())
    return {
        "GPU µs": sum(kernels.values()) - in_nccl,
        "NCCL µs": in_nccl,
        "launches": launches,
        "kernels": kernels,
    }


def measure(workload: Workload, kind: str, device: torch.device, options: Any, profiled: bool) -> Row:
    """Walls and profiles are taken in separate passes, because a profiler slows every later launch."""
    layer, plain, row = {"message_dtype": options.message_dtype}, kind == sharding.PLAIN, {}
    if not (plain or profiled):
        error = torch.tensor(sharding.disagreement(workload, kind, device, **layer), device=device)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        row["error"] = float(error)
        if not row["error"] < (
            1e-5 if options.message_dtype is None and workload.dtype.itemsize > 2 else 1e-2
        ):
            raise SystemExit(f"with {kind!r}, the ranks differ from one process by {row['error']:.2g}")
    tables = sharding.tables_for(workload, kind, device, **layer)
    batches = workload.batches(device, seed=dist.get_rank())
    if options.whole_step:
        step = sharding.whole_step(workload, tables, batches)
    else:
        step = sharding.lookup_step(
            workload, tables, batches, workload.output_gradient(device), prefetch=not plain
        )
    if profiled:
        return _profile(step, device)
    if device.type != "cuda":
        return {**row, "wall µs": timing.wall_time(step, device)}
    torch.cuda.reset_peak_memory_stats(device)
    row["wall µs"] = timing.wall_time(step, device)
    return {**row, "peak MiB": torch.cuda.max_memory_allocated(device) / 2**20}


def simulate(workload: Workload, kind: str, ranks: int, device: torch.device, options: Any) -> Row:
    workload = replace(workload, batch_size=max(options.batch_size // ranks, 1))
    plan = sharding.plan_for(workload, kind, ranks)
    step, traffic = simulation.share_of_a_step(workload, plan, device, message_dtype=options.message_dtype)
    row = {
        "sent MB": sum(sent for sent, _ in traffic) / 1e6,
        "mean sent MB, planned": plan.bytes_per_step / 1e6,
    }
    if device.type == "cuda":
        row |= {key: value for key, value in _profile(step, device).items() if key != "NCCL µs"}
        for name, network in simulation.NETWORKS.items():
            row[f"projected µs, {name}"] = row["GPU µs"] + simulation.on_the_wire(traffic, network)
    return row


def run(workloads: dict[str, Workload], device: torch.device, options: Any) -> Iterator[tuple[Row, Row]]:
    """Each case, and figures for it."""
    # Whole tables might not fit on one of several ranks.
    kinds = [sharding.PLAIN] * (not options.simulate and dist.get_world_size() == 1) + options.shardings
    for variant in options.simulate or [False, True][: 1 + (device.type == "cuda")]:
        for name, workload in workloads.items():
            for kind in kinds:
                case = {"workload": name, "sharding": kind}
                if options.simulate:
                    yield {**case, "ranks": variant}, simulate(workload, kind, variant, device, options)
                elif workload.tower or not options.whole_step:
                    yield case, measure(workload, kind, device, options, bool(variant))
                gc.collect()


def _cell(value: object) -> object:
    return format(value, ",.0f" if value >= 100 else ".3g") if isinstance(value, float) else value


def main(arguments: list[str] | None = None) -> None:
    known = MAIN | UNUSUAL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=list(known), default=["kaggle", "onehot", "multihot"]
    )
    parser.add_argument(
        "--shardings", nargs="+", choices=["auto", *SHARDINGS], default=["auto", "table", "row"]
    )
    parser.add_argument("--message-dtype", choices=["bfloat16", "float16"])
    parser.add_argument("--whole-step", action="store_true", help="time the trainer's step, with its tower")
    parser.add_argument("--simulate", nargs="+", type=int, metavar="RANKS")
    parser.add_argument("--batch-size", type=int, default=65536, help="over all simulated ranks")
    parser.add_argument("--json", type=Path, help="also write the results, with each kernel's time, here")
    options = parser.parse_args(arguments)
    options.message_dtype = options.message_dtype and getattr(torch, options.message_dtype)

    device, workloads = torch.device("cpu"), {name: known[name] for name in options.workloads}
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    else:
        workloads = {name: workload.capped(2000, 32) for name, workload in workloads.items()}
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as folder:
        alone: Row = {"init_method": f"file://{folder}/store", "rank": 0, "world_size": 1}
        dist.init_process_group(
            "gloo" if device.type == "cpu" else "nccl", **{} if "RANK" in os.environ else alone
        )
        for case, figures in run(workloads, device, options):
            rows.setdefault(str(case), case).update(figures)
        is_first = dist.get_rank() == 0
        dist.destroy_process_group()
    if is_first:
        shown = [
            {key: _cell(value) for key, value in row.items() if key != "kernels"} for row in rows.values()
        ]
        print(tabulate(shown, "keys", "github", disable_numparse=True))
        if device.type == "cpu":
            print("Scaled down to at most 2,000 rows a table.")
        if options.json:
            options.json.write_text(json.dumps(list(rows.values()), indent=1) + "\n")


if __name__ == "__main__":
    main()
