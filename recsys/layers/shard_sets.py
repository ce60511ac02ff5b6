"""One rank's shards, grouped into the sets that the engine looks up and updates together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.distributed.routes import Routes
from recsys.layers.base import TableSet
from recsys.layers.replicas import layout_of_sums
from recsys.ops.layout import Layout, Table, layout_of


@dataclass(eq=False)
class ShardSet:
    members: Sequence[int]  # as indices into the layer's tables
    lookup: Layout
    tables: TableSet  # what optimizers see


class ShardSets(NamedTuple):
    """None where the rank has no such table."""

    owned: ShardSet | None  # row shards and whole tables
    column: ShardSet | None  # every rank sees all their ids, so row sums line up across ranks
    replicated: ShardSet | None
    absent: ShardSet | None  # whole tables on other ranks, which optimizers must accept all the same


def block_of(placement: Placement, rank: int) -> Table:
    """A rank's shard as the engine sees it."""
    spec, shard = placement.spec, placement.shard(rank)
    padding = -1 if spec.padding_idx is None else spec.padding_idx - shard.first_row
    return Table.from_spec(spec)._replace(
        rows=shard.rows,
        dim=shard.dim,
        # A row shard sees only part of a bag, so the source takes the mean.
        mode="sum" if placement.sharding == "row" and spec.mode == "mean" else spec.mode,
        padding_idx=padding if 0 <= padding < shard.rows else None,
        first_row=shard.first_row,
        first_column=shard.first_column,
        other_columns=spec.embedding_dim - shard.dim,
    )


def group_shards(placements: Sequence[Placement], routes: Routes, ranks: Ranks) -> ShardSets:
    def group(
        members: Sequence[int], *, by_column: bool = False, replicated: bool = False
    ) -> ShardSet | None:
        if not members:
            return None
        blocks = [block_of(placements[member], ranks.rank) for member in members]
        # Ids have been checked at their source.
        lookup = layout_of(blocks, out_of_range="ignore")
        layout = layout_of_sums(blocks) if replicated else lookup
        return ShardSet(
            members, lookup, TableSet(layout, ranks=ranks, by_column=by_column, replicated=replicated)
        )

    owned = routes.owned[ranks.rank]
    present = {*owned, *routes.column, *routes.replicated}
    return ShardSets(
        group(owned),
        group(routes.column, by_column=True),
        group(routes.replicated, replicated=True),
        group([table for table in range(len(placements)) if table not in present]),
    )
