"""How one table is cut into shards."""

from dataclasses import dataclass
from typing import NamedTuple

from recsys.tables import TableSpec

SHARDINGS = ("table", "replicated", "row", "column", "interleaved")


class Shard(NamedTuple):
    """The block of a table that one rank holds. `rows` or `dim` may be zero."""

    first_row: int
    rows: int
    first_column: int
    dim: int
    replicated: bool = False
    row_step: int = 1  # how far apart its rows lie in the whole table

    @property
    def region(self) -> tuple[slice, slice]:
        """Selects the block from the whole table."""
        step = self.row_step
        return (
            slice(self.first_row, self.first_row + self.rows * step, step if step > 1 else None),
            slice(self.first_column, self.first_column + self.dim),
        )


@dataclass(frozen=True)
class Placement:
    spec: TableSpec
    sharding: str
    world_size: int
    owner: int = 0  # of a table that is kept whole

    def __post_init__(self) -> None:
        if self.sharding not in SHARDINGS:
            raise ValueError(
                f"table {self.spec.name!r}: sharding must be one of {SHARDINGS}, got {self.sharding!r}"
            )
        if self.sharding == "replicated" and self.spec.cache_rows:
            raise ValueError(
                f'table {self.spec.name!r}: cache_rows cannot go with "replicated" sharding, which sums '
                "a dense gradient of the whole table on the device"
            )

    @property
    def by_row(self) -> bool:
        return self.sharding in ("row", "interleaved")

    def shard(self, rank: int) -> Shard:
        rows, dim = self.spec.num_embeddings, self.spec.embedding_dim
        if self.sharding == "row":
            return Shard(*_cut(rows, self.world_size, rank), 0, dim)
        if self.sharding == "interleaved":
            step = self.world_size
            return Shard(min(rank, rows), len(range(rank, rows, step)), 0, dim, row_step=step)
        if self.sharding == "column":
            return Shard(0, rows, *_cut(dim, self.world_size, rank))
        if self.sharding == "table":
            return Shard(0, rows if rank == self.owner else 0, 0, dim)
        return Shard(0, rows, 0, dim, replicated=True)


def _cut(size: int, world_size: int, rank: int) -> tuple[int, int]:
    """Start and length of a rank's part. These are the blocks of `DTensor`'s `Shard`."""
    block = -(-size // world_size)
    start = min(rank * block, size)
    return start, min(block, size - start)
