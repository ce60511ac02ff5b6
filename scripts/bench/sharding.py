"""Sharded steps beside plain ones, on the ranks of the process group."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench import training
from bench.lookups import LEARNING_RATE, Job
from bench.timing import Call
from bench.workloads import Workload
from recsys import JaggedBatch, layers, optim
from recsys.distributed import Plan, plan_sharding
from recsys.training.world import ALONE, World

OPTIMIZERS = {"rowwise_adagrad": optim.RowWiseAdagrad, "adam": optim.SparseAdam}
PLAIN, AUTO = "plain", "auto"


def plan_for(workload: Workload, sharding: str, ranks: int) -> Plan:
    """The workload's batch is that of one rank."""
    specs = workload.specs()
    return plan_sharding(
        specs,
        world_size=ranks,
        batch_size=ranks * workload.batch_size,
        bag_sizes={spec.name: size for spec, size in zip(specs, workload.bags, strict=True)},
        dtype=workload.dtype,
        optimizer=workload.optimizer,
        overrides=None if sharding == AUTO else sharding,
    )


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
    """The trainer's step, replayed on a GPU."""
    sharded = isinstance(tables, layers.ShardedEmbeddingBagCollection)
    world = World(dist.get_rank(), dist.get_world_size(), dist.group.WORLD) if sharded else ALONE
    return training.ours(Job("train", workload, batches, batches[0].device), tables, world).call


def _joined(batches: list[JaggedBatch]) -> JaggedBatch:
    def by_feature(tensors: list[Any]) -> Tensor:
        runs = [own.split(batch.lengths.sum(1).tolist()) for own, batch in zip(tensors, batches, strict=True)]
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
    for kind, own, gradient in (
        (sharding, batches[rank], gradients.chunk(ranks)[rank] * ranks),
        (PLAIN, [_joined(list(parts)) for parts in zip(*batches, strict=True)], gradients),
    ):
        tables = tables_for(workload, kind, device, **options)
        step = lookup_step(workload, tables, own, gradient, prefetch=kind != PLAIN)
        step(0)
        step(1)
        outputs.append(tables(own[2]).detach().double())
    expected = outputs[1].chunk(ranks)[rank]
    return float((outputs[0] - expected).norm() / expected.norm())
