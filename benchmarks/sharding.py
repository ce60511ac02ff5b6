"""Check and time sharded tables beside plain ones.

Under torchrun it compares every rank with one process, then times the step. Alone, it does that on one rank.
"""

import gc
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import training
from benchmarks.common import runner, timing
from benchmarks.common.runner import Options, Result, Row
from benchmarks.common.timing import Call
from benchmarks.common.workloads import LEARNING_RATE, MAIN, NUM_BATCHES, UNUSUAL, Job, Workload, scaled_down
from recsys import JaggedBatch, layers, optim, torch_private
from recsys.distributed import Plan
from recsys.distributed.placement import SHARDINGS
from recsys.training.world import ALONE, World

OPTIMIZERS = {"rowwise_adagrad": optim.RowWiseAdagrad, "adam": optim.SparseAdam}
PLAIN, AUTO = "plain", "auto"


def plan_for(workload: Workload, sharding: str, ranks: int) -> Plan:
    return workload.plan(ranks, overrides=None if sharding == AUTO else sharding)


def tables_for(workload: Workload, sharding: str, device: torch.device, **options: Any) -> Any:
    torch.manual_seed(0)
    if sharding == PLAIN:
        return layers.EmbeddingBagCollection(workload.specs(), device=device, dtype=workload.dtype)
    options = {"process_group": dist.group.WORLD, "device": device, "dtype": workload.dtype, **options}
    if "plan" not in options:
        options["plan"] = plan_for(workload, sharding, dist.get_world_size())
    return layers.ShardedEmbeddingBagCollection(workload.specs(), **options)


def lookup_step(
    workload: Workload, tables: Any, batches: list[JaggedBatch], gradient: Tensor, *, prefetch: bool
) -> Call:
    """Lookup, backward and update."""
    optimizer = OPTIMIZERS[workload.optimizer](tables.parameters(), lr=LEARNING_RATE, seed=0)

    def step(index: int) -> None:
        if prefetch:
            tables.prefetch(batches[(index + 1) % len(batches)])
        tables(batches[index % len(batches)]).backward(gradient)
        optimizer.step()

    return step


def whole_step(workload: Workload, tables: Any, batches: list[JaggedBatch]) -> Call:
    """The trainer's step, as a CUDA graph on a GPU."""
    sharded = isinstance(tables, layers.ShardedEmbeddingBagCollection)
    world = World(dist.get_rank(), dist.get_world_size(), dist.group.WORLD) if sharded else ALONE
    return training.ours(Job("train", workload, batches, batches[0].device), tables, world).call


def _joined(batches: list[JaggedBatch]) -> JaggedBatch:
    def by_feature(tensors: list[Any]) -> Tensor:
        runs = [
            part.split(batch.lengths.sum(1).tolist()) for part, batch in zip(tensors, batches, strict=True)
        ]
        return torch.cat([run for feature in zip(*runs, strict=True) for run in feature])

    return JaggedBatch.from_lengths(
        by_feature([batch.values for batch in batches]),
        torch.cat([batch.lengths for batch in batches], 1),
        None if batches[0].weights is None else by_feature([batch.weights for batch in batches]),
    )


def disagreement(workload: Workload, sharding: str, device: torch.device, **options: Any) -> float:
    """The relative error of this rank's output after two steps, against one process on the joined batches."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    workload = workload.capped(100_000, 1024)
    batches = [workload.batches(device, seed=other, count=3) for other in range(ranks)]
    gradients = replace(workload, batch_size=ranks * workload.batch_size).output_gradient(device)
    outputs = []
    for kind, inputs, gradient in (
        (sharding, batches[rank], gradients.chunk(ranks)[rank] * ranks),
        (PLAIN, [_joined(list(parts)) for parts in zip(*batches, strict=True)], gradients),
    ):
        tables = tables_for(workload, kind, device, **options)
        step = lookup_step(workload, tables, inputs, gradient, prefetch=kind != PLAIN)
        step(0)
        step(1)
        outputs.append(tables(inputs[2]).detach().double())
    expected = outputs[1].chunk(ranks)[rank]
    return float((outputs[0] - expected).norm() / expected.norm())


def bare_collectives(step: Call) -> Call:
    """The all-to-alls of a step alone, as calls of `torch.distributed` on tensors that are ready."""
    for index in range(NUM_BATCHES):  # The capacities settle.
        step(index)
    with mock.patch("recsys.distributed.ranks.all_to_all", wraps=torch_private.all_to_all) as spy:
        step(0)
    calls = [call.args for call in spy.call_args_list]
    return lambda _: [dist.all_to_all_single(*arguments) for arguments in calls]


def _time(workload: Workload, sharding: str, options: Options, profiled: bool) -> Row:
    device, layer, row = options.device, {"message_dtype": options.message_dtype}, {}
    if sharding != PLAIN and not profiled:
        error = torch.tensor(disagreement(workload, sharding, device, **layer), device=device)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        row["error"] = float(error)
        is_exact = options.message_dtype is None and workload.dtype.itemsize > 2
        if not row["error"] < (1e-5 if is_exact else 1e-2):
            raise SystemExit(f"with {sharding!r}, the ranks differ from one process by {row['error']:.2g}")
    tables = tables_for(workload, sharding, device, **layer)
    batches = workload.batches(device, seed=dist.get_rank())
    if options.whole_step:
        step = whole_step(workload, tables, batches)
    else:
        gradient = workload.output_gradient(device)
        step = lookup_step(workload, tables, batches, gradient, prefetch=sharding != PLAIN)
    row |= timing.measure(step, device, profiled=profiled, apart="nccl")
    if sharding != PLAIN and not (profiled or options.whole_step):
        row["collectives_wall_us"] = timing.wall_time(bare_collectives(step), device)
    return row


def measure(workloads: dict[str, Workload], options: Options) -> Iterator[Result]:
    # Whole tables might not fit on one of several ranks.
    shardings = [PLAIN] * (dist.get_world_size() == 1) + options.shardings
    for profiled, name, sharding in product(runner.passes(options.device), workloads, shardings):
        if workloads[name].tower or not options.whole_step:
            yield (
                {"workload": name, "sharding": sharding},
                _time(workloads[name], sharding, options, profiled),
            )
        gc.collect()


def parse(parser: runner.Parser, arguments: list[str] | None) -> tuple[Options, dict[str, Workload], str]:
    """The options that the simulation has too, the workloads that they choose, and a note on their size."""
    parser.add_choices("--workloads", MAIN | UNUSUAL, ["kaggle", "onehot", "multihot"])
    parser.add_choices("--shardings", [AUTO, *SHARDINGS], [AUTO, "table", "row"])
    parser.add_argument("--message-dtype", choices=["bfloat16", "float16"])
    options = parser.parse_args(arguments)
    options.message_dtype = options.message_dtype and getattr(torch, options.message_dtype)
    workloads = {name: (MAIN | UNUSUAL)[name] for name in options.workloads}
    if options.device.type == "cpu":
        return options, *scaled_down(workloads, 2000, 32)
    options.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", options.device.index or 0)))
    torch.cuda.set_device(options.device)
    return options, workloads, ""


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("--whole-step", action="store_true", help="time the trainer's step, with its tower")
    options, workloads, note = parse(parser, arguments)
    backend = "gloo" if options.device.type == "cpu" else "nccl"
    with tempfile.TemporaryDirectory() as folder:
        alone: Row = {"init_method": f"file://{folder}/store", "rank": 0, "world_size": 1}
        dist.init_process_group(backend, **{} if "RANK" in os.environ else alone)
        runner.report(measure(workloads, options), options, note)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
