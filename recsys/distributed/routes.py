"""What a plan fixes about every call: which rank serves which feature, and in what order results return."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recsys.distributed.placement import Placement
from recsys.tables import MODES


class Maps(NamedTuple):
    """The parts of `Routes` that are looked up on the device."""

    rows: Tensor  # [features]
    padding: Tensor  # [features]: -1 for none
    block: Tensor  # [features]: id // block is the id's shard
    slots: Tensor  # [features, ranks]: by shard
    first_slots: Tensor
    mean_features: Tensor  # the feature of each column that is a mean over row shards
    to_output: Tensor | None  # the joined column for each output column; None if they are in order
    from_output: Tensor | None


class Routes:
    """Ids go to a stop: one for each rank, then "every rank" (column shards), then "here" (replicas).

    A slot is one feature at one stop. A rank pools its row shards, then its whole tables, then its column
    shards. The source joins the reduced row shards, the rest from each rank, and its replicated tables.

    Attributes:
        owned: For each rank, the tables it has by row or whole, as indices into the specs.
        widths: For each rank, the columns that it pools.
        means, maxima: The columns of row shards that pool that way. Sums come first, and maxima last.
    """

    def __init__(self, placements: Sequence[Placement]) -> None:
        self._placements = placements
        self._specs = specs = [placement.spec for placement in placements]
        self._first_features = list(accumulate((len(spec.features) for spec in specs), initial=0))
        self._maps: dict[torch.device, Maps] = {}
        ranks = range(placements[0].world_size)

        def having(sharding: str) -> list[int]:
            return [table for table, placement in enumerate(placements) if placement.sharding == sharding]

        self._row = sorted(having("row"), key=lambda table: MODES.index(specs[table].mode))
        whole = having("table")
        self._whole = [[table for table in whole if placements[table].owner == rank] for rank in ranks]
        self.column, self.replicated = having("column"), having("replicated")
        self.owned = [self._row + tables for tables in self._whole]
        self.travels = len(self.replicated) < len(specs)
        self._stops = [*self.owned, self.column, self.replicated]
        self.slot_counts = [len(self._features(tables)) for tables in self._stops]
        self.num_features, self.num_slots = self._first_features[-1], sum(self.slot_counts)
        self.widths = [self._width(self.owned[rank] + self.column, rank) for rank in ranks]
        self.replicated_width = self._width(self.replicated, 0)
        _, *ends = accumulate((self._width(self._pooling(mode), 0) for mode in MODES), initial=0)
        self.means, self.maxima, self.row_width = slice(*ends[:2]), slice(*ends[1:]), ends[-1]
        self.has_means, self.has_maxima = bool(self._pooling("mean")), bool(self._pooling("max"))
        tallest = max(placement.shard(placement.owner).rows for placement in placements)
        self.id_dtype = torch.int32 if tallest < 2**31 else torch.int64

    def _pooling(self, mode: str) -> list[int]:
        return [table for table in self._row if self._specs[table].mode == mode]

    def _features(self, tables: Iterable[int]) -> list[tuple[int, int]]:
        """Table and feature."""
        first = self._first_features
        return [(table, feature) for table in tables for feature in range(first[table], first[table + 1])]

    def _width(self, tables: Iterable[int], rank: int) -> int:
        return sum(self._placements[table].shard(rank).dim for table, _ in self._features(tables))

    def on(self, device: torch.device) -> Maps:
        if device not in self._maps:
            self._maps[device] = self._make_maps(device)
        return self._maps[device]

    def _make_maps(self, device: torch.device) -> Maps:
        def tensor(values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        placements = [self._placements[table] for table, _ in self._features(range(len(self._specs)))]
        specs = [placement.spec for placement in placements]
        slots: list[list[int]] = [[] for _ in specs]
        for slot, (_, feature) in enumerate(pair for stop in self._stops for pair in self._features(stop)):
            slots[feature].append(slot)

        first_columns = list(accumulate((spec.embedding_dim for spec in specs), initial=0))
        rest = [(tables + self.column, rank) for rank, tables in enumerate(self._whole)]
        columns: list[int] = []
        for tables, rank in [(self._row, 0), *rest, (self.replicated, 0)]:
            for table, feature in self._features(tables):
                shard = self._placements[table].shard(rank)
                first = first_columns[feature] + shard.first_column
                columns += range(first, first + shard.dim)
        from_output = None if columns == sorted(columns) else tensor(columns)

        averaged = [feature for _, feature in self._features(self._pooling("mean"))]
        return Maps(
            rows=tensor([spec.num_embeddings for spec in specs]),
            padding=tensor([-1 if spec.padding_idx is None else spec.padding_idx for spec in specs]),
            block=tensor([placement.shard(placement.owner).rows for placement in placements]),
            slots=tensor([own + [0] * (len(self.owned) - len(own)) for own in slots], torch.int32),
            first_slots=tensor(list(accumulate(self.slot_counts, initial=0)), torch.int32),
            mean_features=tensor(
                [feature for feature in averaged for _ in range(specs[feature].embedding_dim)]
            ),
            to_output=None if from_output is None else from_output.argsort(),
            from_output=from_output,
        )
