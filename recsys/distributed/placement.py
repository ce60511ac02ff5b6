"""How one table is cut into shards."""

from dataclasses import dataclass
from typing import NamedTuple

from recsys.tables import TableSpec

SHARDINGS = ("table", "replicated", "row", "column")


class Shard(NamedTuple):
    """The block of a table that one rank holds. `rows` or `dim` may be zero."""

    first_row: int
    rows: int
    first_column: int
    dim: int
    replicated: bool = False

    @property
    def region(self) -> tuple[slice, slice]:
        """Selects the block from the whole table."""
        return (
            slice(self.first_row, self.first_row + self.rows),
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

    def shard(self, rank: int) -> Shard:
        rows, dim = self.spec.num_embeddings, self.spec.embedding_dim
        if self.sharding == "row":
            return Shard(*_cut(rows, self.world_size, rank), 0, dim)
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
