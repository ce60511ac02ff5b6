"""What a plan fixes about every call: which rank serves which feature, and where its vector ends up."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from recsys.distributed.placement import Placement
from recsys.kernels.common.arguments import index_dtype
from recsys.kernels.sharding.messages import COLUMNS, REPLICAS, ROWS, WHOLE, BlockMaps, RowMaps, Source
from recsys.tables import MODES

WIDEST_ALIGNMENT = 8


def kind_of(placement: Placement) -> int:
    """The section of the message that a table's ids travel in. A lone row shard is the whole table."""
    if placement.by_row:
        return ROWS if placement.world_size > 1 else WHOLE
    return {"table": WHOLE, "column": COLUMNS, "replicated": REPLICAS}[placement.sharding]


class Routes:
    """A plan as `rank` sees it.

    Attributes:
        served: For each kind that the plan has, and each rank, the tables that it serves to this rank.
        slots, widths: Likewise, the number of their features, and of their columns.
        unit: The greatest common divisor of the dims of row shards.
    """

    def __init__(self, placements: Sequence[Placement], rank: int) -> None:
        self.rank, self.ranks, self._placements = rank, placements[0].world_size, placements
        kinds = list(map(kind_of, placements))
        self.served = {kind: [[] for _ in range(self.ranks)] for kind in sorted(set(kinds))}  # type: ignore[var-annotated]
        for table, (kind, placement) in enumerate(zip(kinds, placements, strict=True)):
            for server in {WHOLE: [placement.owner], REPLICAS: [rank]}.get(kind, range(self.ranks)):
                self.served[kind][server].append(table)
        specs = [placement.spec for placement in placements]
        self._tables = [table for table, spec in enumerate(specs) for _ in range(spec.num_slots)]
        self._features = list(accumulate((spec.num_slots for spec in specs), initial=0))
        self._columns = list(accumulate((specs[table].embedding_dim for table in self._tables), initial=0))
        self.output_dim = self._columns[-1]
        self.slots = {kind: [len(self._slots(kind, at)) for at in range(self.ranks)] for kind in self.served}
        self.widths = {
            kind: [sum(dim for _, _, dim in self._slots(kind, at)) for at in range(self.ranks)]
            for kind in self.served
        }
        self._by_row = self.served[ROWS][rank] if ROWS in self.served else []
        self.unit = math.gcd(*(specs[table].embedding_dim for table in self._by_row))
        self.id_dtype = index_dtype(max(placement.shard(placement.owner).rows for placement in placements))
        self._maps: dict[torch.device, tuple[Tensor, dict[int, BlockMaps | RowMaps]]] = {}

    def _slots(self, kind: int, rank: int) -> list[tuple[int, int, int]]:
        """Each feature that `rank` serves, with its first column in the output and its dim."""
        return [
            (feature, self._columns[feature] + shard.first_column, shard.dim)
            for table in self.served[kind][rank]
            for shard in [self._placements[table].shard(rank)]
            for feature in range(*self._features[table : table + 2])
        ]

    def is_output(self, kind: int) -> bool:
        """Whether one rank's block is the whole output, so that there is nothing to unpack."""
        return kind != ROWS and self.output_dim in self.widths[kind]

    def senders(self, kind: int) -> range:
        return range(self.rank, self.rank + 1) if kind == REPLICAS else range(self.ranks)

    def on(self, device: torch.device) -> tuple[Tensor, dict[int, BlockMaps | RowMaps]]:
        """Each feature's `Source`, and the maps of each kind."""
        if device not in self._maps:
            sources = self._sources()
            matrix = torch.tensor(sources, device=device)
            self._maps[device] = matrix, {
                kind: self._row_maps(sources, matrix) if kind == ROWS else self._block_maps(kind, device)
                for kind in self.served
            }  # fmt: skip
        return self._maps[device]

    def _sources(self) -> list[Source]:
        sources, first_key, among_rows = [], 0, {table: at for at, table in enumerate(self._by_row)}
        for table, column in zip(self._tables, self._columns, strict=False):
            placement, spec = self._placements[table], self._placements[table].spec
            block = placement.shard(0).rows if table in among_rows else 0
            sources.append(
                Source(
                    rows=spec.num_embeddings,
                    padding=-1 if spec.padding_idx is None else spec.padding_idx,
                    dim=spec.embedding_dim,
                    column=column,
                    mode=MODES.index(spec.mode),
                    block=block,
                    interleaved=int(placement.sharding == "interleaved"),
                    shareable=int(not spec.scale_grad_by_freq),  # the shard must count every id
                    table=among_rows.get(table, 0),
                    first_key=first_key,
                )
            )
            first_key += block and block + 1
        return sources

    def _block_maps(self, kind: int, device: torch.device) -> BlockMaps:
        by_rank = [self._slots(kind, rank) for rank in range(self.ranks)]
        sizes = (size for served in by_rank for _, column, dim in served if dim for size in (column, dim))
        align, before = math.gcd(WIDEST_ALIGNMENT, self.output_dim, *sizes), 0
        slots: list[tuple[int, ...]] = []
        groups: list[tuple[int, ...]] = []
        for rank, (served, width) in enumerate(zip(by_rank, self.widths[kind], strict=True)):
            slots += [(feature, rank, len(slots), len(slots) + len(served) - 1) for feature, _, _ in served]
            columns = (at for _, column, dim in served for at in range(column, column + dim, align))
            groups += [(before, width, index * align, column) for index, column in enumerate(columns)]
            before += width
        slot_matrix, group_matrix = (
            torch.tensor(at, dtype=torch.int32, device=device) for at in (slots, groups)
        )
        return BlockMaps(kind, slot_matrix, group_matrix, align)

    def _row_maps(self, sources: Sequence[Source], matrix: Tensor) -> RowMaps:
        members = {feature: source for feature, source in enumerate(sources) if source.block}
        span = sum(source.block + 1 for source in members.values())
        modes = {MODES[source.mode] for source in members.values()}
        columns = (source.column for source in members.values())
        return RowMaps(
            matrix,
            matrix.new_tensor(list(members), dtype=torch.int32),
            matrix.new_tensor(range(0, (self.ranks + 1) * span, span), dtype=index_dtype(self.ranks * span)),
            span,
            tuple(source.dim for source in members.values()),
            self.unit,
            math.gcd(WIDEST_ALIGNMENT, self.output_dim, self.unit, *columns),
            "mean" in modes,
            "max" in modes,
        )
