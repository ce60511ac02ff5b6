"""The tables and batches that are measured, and the fewest bytes that each case must move."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from recsys import JaggedBatch, TableSpec
from recsys.distributed import Plan, plan_sharding
from recsys.layers import EmbeddingBagCollection

NUM_BATCHES = 8
LEARNING_RATE, EPS = 0.01, 1e-8

# fmt: off
# Criteo Kaggle's cardinalities; those of MLPerf's DLRM-DCNv2, capped at 10 million; its bag sizes.
KAGGLE_ROWS = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10,
    5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)
MLPERF_ROWS = (
    10000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10000000, 3067956, 405282, 10, 2209, 11938, 155,
    4, 976, 14, 10000000, 10000000, 10000000, 590152, 12973, 108, 36,
)
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on


@dataclass(frozen=True)
class Tower:
    """Widths after the 13 dense features, without the final logit. With cross layers it is DCN-v2."""

    bottom: tuple[int, ...]
    top: tuple[int, ...]
    cross_layers: int = 0
    cross_rank: int = 0


@dataclass(frozen=True)
class Workload:
    rows: tuple[int, ...]
    dim: int
    bags: tuple[int, ...]  # per table
    batch_size: int
    alpha: float  # of the ids' power law: 0 is uniform, and infinity repeats one id
    ragged: bool = False  # bag sizes are then the means of geometric distributions
    weighted: bool = False
    tower: Tower | None = None
    # Only the sharding benchmark varies these.
    other_dims: tuple[int, ...] = ()  # the tables take `dim` and these in turn
    dtype: torch.dtype = torch.float32
    optimizer: str = "rowwise_adagrad"

    def specs(self) -> list[TableSpec]:
        dims = (self.dim, *self.other_dims)
        return [
            TableSpec(f"t{index}", num_embeddings=rows, embedding_dim=dims[index % len(dims)])
            for index, rows in enumerate(self.rows)
        ]

    def plan(self, ranks: int, **options: Any) -> Plan:
        """The workload's batch is that of one rank."""
        specs = self.specs()
        return plan_sharding(
            specs,
            world_size=ranks,
            batch_size=ranks * self.batch_size,
            bag_sizes={spec.name: size for spec, size in zip(specs, self.bags, strict=True)},
            dtype=self.dtype,
            optimizer=self.optimizer,
            **options,
        )

    def capped(self, rows: int, batch_size: int | None = None) -> Self:
        batch_size = min(self.batch_size, batch_size or self.batch_size)
        return replace(self, rows=tuple(min(size, rows) for size in self.rows), batch_size=batch_size)

    def batches(self, device: torch.device, seed: int = 0, count: int = NUM_BATCHES) -> list[JaggedBatch]:
        generator = torch.Generator(device).manual_seed(seed)
        return [self._batch(generator) for _ in range(count)]

    def _batch(self, generator: torch.Generator) -> JaggedBatch:
        device = generator.device
        lengths = torch.tensor(self.bags, device=device)[:, None].repeat(1, self.batch_size)
        if self.ragged:
            for row, mean in zip(lengths, self.bags, strict=True):
                row.geometric_(1 / mean, generator=generator)
        counts = lengths.sum(1).tolist()
        ids = torch.cat([self._ids(*pair, generator) for pair in zip(self.rows, counts, strict=True)])
        weights = torch.rand(ids.shape, device=device, generator=generator) if self.weighted else None
        return JaggedBatch.from_lengths(ids.int(), lengths.int(), weights)

    def _ids(self, rows: int, count: int, generator: torch.Generator) -> Tensor:
        uniform = torch.rand(count, dtype=torch.float64, device=generator.device, generator=generator)
        power = 1 - self.alpha
        ranks = (1 + uniform * ((rows + 1) ** power - 1)) ** (1 / power)
        return (ranks.long() - 1).clamp(0, rows - 1) * 2654435761 % rows

    def fill(self, weight: Tensor, table: int) -> None:
        """Give a table the values that it has for every contender."""
        weight.detach().uniform_(-0.1, 0.1, generator=torch.Generator(weight.device).manual_seed(table))

    def output_gradient(self, device: torch.device) -> Tensor:
        shape = (self.batch_size, sum(spec.embedding_dim for spec in self.specs()))
        generator = torch.Generator(device).manual_seed(1)
        return torch.randn(shape, dtype=self.dtype, device=device, generator=generator)

    def floor_bytes(self, case: str, batch: JaggedBatch) -> int | None:
        """Ids, offsets, weights, the output or its gradient, each distinct row and its state: once a pass."""
        distinct = sum(len(ids.unique()) for ids in batch.values.split(batch.lengths.sum(1).tolist()))
        inputs = 4 * (len(batch.values) * (1 + self.weighted) + len(batch.offsets))
        one_pass = inputs + 4 * self.batch_size * len(self.rows) * self.dim
        return {
            "forward": one_pass + distinct * 4 * self.dim,
            "step": 2 * one_pass + distinct * (12 * self.dim + 8),
            "step-fp16": 2 * one_pass + distinct * (6 * self.dim + 8),
            "int8": one_pass + distinct * (self.dim + 8),
            "int4": one_pass + distinct * (self.dim // 2 + 4),
        }.get(case)


def scaled_down(
    workloads: dict[str, Workload], rows: int, batch_size: int
) -> tuple[dict[str, Workload], str]:
    """The workloads for a CPU, and a note that says so."""
    note = f"Scaled down to at most {rows:,} rows a table and batches of {batch_size}."
    return {name: workload.capped(rows, batch_size) for name, workload in workloads.items()}, note


class Job(NamedTuple):
    case: str
    workload: Workload
    batches: list[JaggedBatch]
    device: torch.device

    @property
    def table_dtype(self) -> torch.dtype:
        """Outputs and their gradients are fp32 either way."""
        return torch.float16 if self.case.endswith("fp16") else torch.float32

    def our_tables(self, **options: Any) -> EmbeddingBagCollection:
        with torch.device("meta"):
            tables = EmbeddingBagCollection(self.workload.specs(), **options)
        for index, weight in enumerate(tables.to_empty(device=self.device).parameters()):
            self.workload.fill(weight, index)
        return tables


class Entry(NamedTuple):
    """A contender that is ready for a job."""

    call: Callable[[int], object]  # what is timed, given the number of a batch
    result: Callable[[], Tensor] | None  # what contenders must agree on; None if this one does other work


_MLPERF_TOWER = Tower((512, 256, 128), (1024, 1024, 512, 256))
_DCN_TOWER = replace(_MLPERF_TOWER, cross_layers=3, cross_rank=512)
MAIN = {
    "kaggle": Workload(KAGGLE_ROWS, 16, (1,) * 26, 4096, 1.05, tower=Tower((512, 256, 64, 16), (512, 256))),
    "onehot": Workload(MLPERF_ROWS, 128, (1,) * 26, 16384, 1.05, tower=_MLPERF_TOWER),
    "multihot": Workload(MLPERF_ROWS, 128, MLPERF_BAGS, 8192, 1.05, tower=_DCN_TOWER),
    "ragged": Workload((4_000_000,) * 16, 64, (20,) * 16, 8192, 0, ragged=True, weighted=True),
}

_VARIATIONS: dict[str, dict[str, float]] = {
    "dim8": {"dim": 8},
    "dim48": {"dim": 48},
    "dim256": {"dim": 256},
    "batch256": {"batch_size": 256},
    "batch65536": {"batch_size": 65536},
    "uniform": {"alpha": 0},
    "one-id": {"alpha": float("inf")},
}
# These show whether a rule only suits the main shapes. Their tables are capped so that the widest fit.
OTHERS = {
    f"{base}-{name}": replace(MAIN[base].capped(2_000_000), tower=None, **change)  # type: ignore[arg-type]
    for base in ("onehot", "multihot")
    for name, change in _VARIATIONS.items()
}
_SMALLER, _SMALL_TOWER = MAIN["multihot"].capped(2_000_000), MAIN["kaggle"].tower
# Likewise for sharding, and for the whole step.
UNUSUAL = {
    "mixed": Workload(
        (100_000, 3_000, 500_000) * 100, 16, (1, 1, 4, 1, 2) * 60, 4096, 1.05, other_dims=(32, 8, 64)
    ),
    "many": Workload(
        (100_000, 3_000, 500_000) * 100, 16, (1, 1, 4, 1, 2) * 60, 4096, 1.05, tower=_SMALL_TOWER
    ),
    "long-bags": Workload((2_000_000,) * 2, 64, (1000, 1000), 1024, 1.05, tower=_SMALL_TOWER),
    "bf16": replace(_SMALLER, dtype=torch.bfloat16),
    "adam": replace(_SMALLER, optimizer="adam"),
    "one-table": Workload((10_000_000,), 128, (1,), 16384, 0),
}
# One table, against the torch layers that ours replace.
DROP_IN = {"single": Workload((1_000_000,), 128, (20,), 16384, 1.05)}
