"""What a placement costs: memory, bytes between ranks, and an estimate of each rank's work."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from recsys.distributed.placement import Placement
from recsys.kernels.sharding.messages import shared_requests
from recsys.tables import SLOTS, TableSpec

# Numbers of state for each weight, and for each row.
OPTIMIZER_STATE = {
    None: (0, 0),
    "sgd": (0, 0),
    "adagrad": (1, 0),
    "rowwise_adagrad": (0, 1),
    "adam": (2, 0),
}
INDEX_BYTES, REQUEST_BYTES = 4, 12
SLOT_BYTES = 24  # in the map of a raw-id table or a cache
COUNT_BYTES = 4  # more, for an id that waits for a row
# Picoseconds, fitted to kernel times on an H100: for an id that a rank serves, a byte of a distinct row,
# and a byte of a pooled vector; for an id and a byte of an answer on the rank that asks row shards.
PER_ID, PER_ROW_BYTE, PER_VECTOR_BYTE, PER_ID_ASKED, PER_ANSWER_BYTE = 90, 1.13, 0.6, 105, 1.0
NARROWEST_READ = 64  # a narrower row is no cheaper
PER_BYTE_SENT = 12  # assumed: about 80 GB/s, between NVLink and InfiniBand
# For having a kind of sharding in a plan at all: its launches on an H100, and an assumed 25 µs a collective.
PER_KIND = {"table": 90e6, "replicated": 90e6, "row": 115e6, "column": 125e6}


@dataclass(frozen=True)
class Workload:
    """A training step. `batch_size` is over all ranks; `bag_sizes` has each feature's mean ids per bag."""

    batch_size: int
    bag_sizes: Mapping[str, float]
    dtype: torch.dtype
    optimizer: str | None
    raw: Mapping[str, TableSpec] = field(default_factory=dict)  # the tables that are placed `as_rows`

    @property
    def sum_bytes(self) -> int:
        """Of one number in a pooled vector, a gradient or an optimizer's state."""
        return max(self.dtype.itemsize, 4)

    def ids(self, spec: TableSpec) -> float:
        return self.batch_size * sum(self.bag_sizes[feature] for feature in spec.features)

    def vectors(self, spec: TableSpec) -> float:
        """That a lookup of the whole table gives."""
        unpooled = sum(max(self.bag_sizes[feature], SLOTS) for feature in spec.unpooled)
        return float(self.batch_size * (len(spec.features) - len(spec.unpooled) + unpooled))


def _shapes(placement: Placement) -> tuple[np.ndarray, np.ndarray]:
    shards = np.array([placement.shard(rank) for rank in range(placement.world_size)], dtype=np.int64)
    return shards[:, 1], shards[:, 3]


def memory(placement: Placement, workload: Workload) -> np.ndarray:
    """Bytes of weights, optimizer state and maps on each rank's device."""
    (rows, dim), spec, maps = _shapes(placement), placement.spec, 0
    if (raw := workload.raw.get(spec.name)) is not None:
        maps = raw.num_embeddings * SLOT_BYTES + raw.waiting_room * (SLOT_BYTES + COUNT_BYTES)
    if spec.cache_rows:
        return np.minimum(rows, spec.cache_rows) * (_row_bytes(dim, workload) + SLOT_BYTES) + maps
    return rows * _row_bytes(dim, workload) + maps


def host_memory(placement: Placement, workload: Workload) -> np.ndarray:
    """Bytes that each rank keeps behind a cache."""
    rows, dim = _shapes(placement)
    return rows * _row_bytes(dim, workload) * bool(placement.spec.cache_rows)


def _row_bytes(dim: np.ndarray, workload: Workload) -> np.ndarray:
    per_weight, per_row = OPTIMIZER_STATE[workload.optimizer]
    return dim * workload.dtype.itemsize + (dim * per_weight + per_row) * workload.sum_bytes


def _requests(placement: Placement, workload: Workload) -> tuple[float, float]:
    """The vectors that all ranks ask of a table's row shards, and the ids that they send. Ids are uniform."""
    spec, ranks, requests, ids = placement.spec, placement.world_size, 0.0, 0.0
    for feature in spec.features:
        size = workload.bag_sizes[feature]
        count = workload.batch_size * size
        alone = feature in spec.unpooled or spec.mode == "max"
        sums = count if alone else workload.batch_size * _hit(ranks, size)
        shared = shared_requests(count, ranks * _hit(spec.num_embeddings, count / ranks))
        if shared <= sums and not spec.scale_grad_by_freq:
            count = sums = shared
        requests, ids = requests + sums, ids + count
    return requests, ids


def _hit(targets: int, throws: float) -> float:
    """How many of the `targets` so many random throws reach."""
    return min(targets * (1 - (1 - 1 / targets) ** throws), throws)


def traffic(placement: Placement, workload: Workload) -> float:
    """Bytes that a rank sends to others in a step, averaged over ranks. All-reduces count as rings.

    For an fp32 table of R rows and D columns, and W ranks that each have b bags of L ids and request V
    vectors from row shards:

        table               (W-1)/W * b * (4 + 4L + 8D)
        row, interleaved    at most (W-1)/W * (4bL + V * (12 + 8D))
        column              (W-1) * b * (4 + 4L + 8D/W), with 12L under row-wise Adagrad
        replicated          (W-1)/W * 8R * (D + 1)

    Headers add 48(W-1), and unused capacity travels too.
    """
    spec, ranks, number = placement.spec, placement.world_size, workload.sum_bytes
    bags = workload.vectors(spec)
    lengths, ids = bags * INDEX_BYTES, workload.ids(spec) * INDEX_BYTES
    vectors = 2 * bags * spec.embedding_dim * number  # forward and backward
    if placement.sharding == "table":
        total = lengths + ids + vectors
    elif placement.by_row:
        requests, sent_ids = _requests(placement, workload)
        total = requests * (REQUEST_BYTES + 2 * spec.embedding_dim * number) + sent_ids * INDEX_BYTES
    elif placement.sharding == "column":
        squares = 2 * workload.ids(spec) * number if workload.optimizer == "rowwise_adagrad" else 0
        total = ranks * (lengths + ids + squares) + vectors
    else:
        total = ranks * 2 * spec.num_embeddings * (spec.embedding_dim + 1) * number
    return total * (ranks - 1) / ranks**2


def work(placement: Placement, workload: Workload) -> np.ndarray:
    """Each rank's share of a step's time, in picoseconds. Ids are taken to be uniform."""
    spec, ranks = placement.spec, placement.world_size
    rows, dim = _shapes(placement)
    ids, vectors, asking = workload.ids(spec), workload.vectors(spec), 0.0
    if placement.by_row:
        vectors, served = _requests(placement, workload)
        asking = ids * PER_ID_ASKED + vectors * spec.embedding_dim * workload.sum_bytes * PER_ANSWER_BYTE
        ids = served
    per_row = PER_ROW_BYTE * np.maximum(dim * workload.dtype.itemsize, NARROWEST_READ)
    serving = ids * PER_ID + vectors * dim * workload.sum_bytes * PER_VECTOR_BYTE
    serving = (serving + _hit(spec.num_embeddings, ids) * per_row) * rows / spec.num_embeddings
    share = np.ones(ranks)
    if placement.sharding == "replicated":
        serving = serving / ranks + rows * (PER_ID + per_row)
    elif placement.sharding == "table":
        # The owner is at one end of all the traffic, and the others share the other end.
        share = np.where(rows > 0, 1, 1 / max(ranks - 1, 1)) * ranks / 2
    return serving + asking / ranks + share * traffic(placement, workload) * PER_BYTE_SENT
