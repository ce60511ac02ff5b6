"""What a placement costs: memory, bytes between ranks, and an estimate of each rank's work."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from recsys.distributed.placement import Placement
from recsys.tables import TableSpec

# Numbers of state for each weight, and for each row.
OPTIMIZER_STATE = {
    None: (0, 0),
    "sgd": (0, 0),
    "adagrad": (1, 0),
    "rowwise_adagrad": (0, 1),
    "adam": (2, 0),
}
INDEX_BYTES = 4
# Assumptions, which only steer the planner: a byte of device memory moves this much faster than one between
# ranks, a step passes over a looked-up row three times, and a narrower row is no cheaper to read.
MEMORY_SPEEDUP = 10
PASSES = 3
NARROWEST_READ = 64


@dataclass(frozen=True)
class Workload:
    """A training step. `batch_size` is over all ranks; `bag_sizes` has each feature's mean ids per bag."""

    batch_size: int
    bag_sizes: Mapping[str, float]
    dtype: torch.dtype
    optimizer: str | None

    @property
    def sum_bytes(self) -> int:
        """Of one number in a pooled vector, a gradient or an optimizer's state."""
        return max(self.dtype.itemsize, 4)

    def ids(self, spec: TableSpec) -> float:
        return self.batch_size * sum(self.bag_sizes[feature] for feature in spec.features)


def _shapes(placement: Placement) -> tuple[np.ndarray, np.ndarray]:
    shards = np.array([placement.shard(rank) for rank in range(placement.world_size)], dtype=np.int64)
    return shards[:, 1], shards[:, 3]


def memory(placement: Placement, workload: Workload) -> np.ndarray:
    """Bytes of weights and optimizer state on each rank."""
    (rows, dim), (per_weight, per_row) = _shapes(placement), OPTIMIZER_STATE[workload.optimizer]
    return rows * (dim * workload.dtype.itemsize + (dim * per_weight + per_row) * workload.sum_bytes)


def traffic(placement: Placement, workload: Workload) -> float:
    """Bytes that a rank sends to others in a step, averaged over ranks. All-reduces count as rings."""
    spec, ranks, number = placement.spec, placement.world_size, workload.sum_bytes
    bags = workload.batch_size * len(spec.features)
    lengths, ids = bags * INDEX_BYTES, workload.ids(spec) * INDEX_BYTES
    vectors = 2 * bags * spec.embedding_dim * number  # forward and backward
    if placement.sharding == "table":
        total = lengths + ids + vectors
    elif placement.sharding == "row":
        winners = bags * spec.embedding_dim * INDEX_BYTES if spec.mode == "max" else 0
        total = ranks * (lengths + vectors + winners) + ids
    elif placement.sharding == "column":
        squares = 2 * workload.ids(spec) * number if workload.optimizer == "rowwise_adagrad" else 0
        total = ranks * (lengths + ids + squares) + vectors
    else:
        total = ranks * 2 * spec.num_embeddings * (spec.embedding_dim + 1) * number
    return total * (ranks - 1) / ranks**2


def work(placement: Placement, workload: Workload) -> np.ndarray:
    """Each rank's share of a step's time, in units of a byte sent. Ids are taken to be uniform."""
    spec, ranks = placement.spec, placement.world_size
    rows, dim = _shapes(placement)
    ids = workload.ids(spec) * rows / spec.num_embeddings
    if placement.sharding == "replicated":
        ids = ids / ranks + rows
    reads = PASSES * ids * np.maximum(dim * workload.dtype.itemsize, NARROWEST_READ)
    share = np.ones(ranks)
    if placement.sharding == "table":
        # The owner is at one end of all the traffic, and the others share the other end.
        share = np.where(rows > 0, 1, 1 / max(ranks - 1, 1)) * ranks / 2
    return reads / MEMORY_SPEEDUP + share * traffic(placement, workload)
