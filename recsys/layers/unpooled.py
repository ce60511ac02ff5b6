"""Features that give a vector for each id, through the same lookup as those that are pooled.

The engine sees such a feature as `SLOTS` features of one-id bags, which its ids fill one after another,
whatever example they belong to. If they need more bags, the batch gains examples, whose pooled features are
empty. Only the offsets change, so backends, shardings and optimizers know nothing of it.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import Bags
from recsys.ops.faults import UNFIT_OFFSET
from recsys.tables import SLOTS, TableSpec


class JaggedVectors(NamedTuple):
    """Example `b` has the vectors `values[offsets[b]:offsets[b + 1]]`. Any after the last offset are zero."""

    values: Tensor  # [ids or capacity, dim]
    offsets: Tensor  # [batch + 1], from 0


class Embeddings(NamedTuple):
    """What a collection with unpooled features returns."""

    pooled: Tensor  # [batch, output_dim]: the other features
    unpooled: dict[str, JaggedVectors]

    def to(self, device: torch.device | str) -> "Embeddings":
        moved = {
            name: JaggedVectors(*(part.to(device) for part in parts)) for name, parts in self.unpooled.items()
        }
        return Embeddings(self.pooled.to(device), moved)


class Unpooling:
    """Turns a batch into the engine's bags, and the engine's output into `Embeddings`."""

    def __init__(self, specs: Sequence[TableSpec]) -> None:
        features = tuple(feature for spec in specs for feature in spec.features)
        self._names = [feature for spec in specs for feature in spec.features if feature in spec.unpooled]
        self._places = [features.index(name) for name in self._names]
        dims = [spec.embedding_dim for spec in specs for _ in spec.features]
        # An unpooled feature, or neighbouring pooled ones: its name or None, first feature and end.
        self._runs: list[tuple[str | None, int, int]] = []
        for name, run in groupby(features, lambda name: name if name in self._names else None):
            first = self._runs[-1][2] if self._runs else 0
            self._runs.append((name, first, first + len(list(run))))
        self._widths = [
            sum(dims[first:end]) * (1 if name is None else SLOTS) for name, first, end in self._runs
        ]

    def bags(self, batch: JaggedBatch) -> Bags:
        size, offsets, bounds = batch.batch_size, batch.offsets, self._bounds(batch)
        starts, counts = bounds[:, :1], bounds[:, -1:] - bounds[:, :1]
        capacity = self._capacity(batch)
        if capacity is None:
            capacity = max(self._exact_counts(batch, counts))
        examples = -(-capacity // SLOTS)
        if not (batch.padded or torch.compiler.is_compiling()):
            # Few distinct batch sizes, because sharded tables agree on their messages anew for each.
            examples += -examples % (1 << max(examples.bit_length() - 4, 0))
        examples = max(examples, size)
        slots = starts + torch.arange(SLOTS * examples, dtype=offsets.dtype, device=offsets.device).minimum(
            counts
        )
        # The engine does not see these features' own offsets, so it is given a bad one in their place.
        unfit = (bounds[:, :-1] > bounds[:, 1:]).any(1) | (counts[:, 0] > capacity)
        slots[:, 1].masked_fill_(unfit, UNFIT_OFFSET)
        pooled = offsets[:-1].view(-1, size)
        if examples > size:
            pooled = torch.cat([pooled, offsets[size::size, None].expand(-1, examples - size)], 1)
        parts = [
            pooled[first:end].flatten() if name is None else slots[self._names.index(name)]
            for name, first, end in self._runs
        ]
        return Bags(batch.values, torch.cat([*parts, offsets[-1:]]), batch.weights, examples, batch.padded)

    def embeddings(self, batch: JaggedBatch, output: Tensor) -> Embeddings:
        bounds, capacity = self._bounds(batch), self._capacity(batch)
        offsets = bounds - bounds[:, :1]
        rows = self._exact_counts(batch, offsets[:, -1:]) if capacity is None else [capacity] * len(offsets)
        pooled, unpooled = [], {}
        for (name, _, _), part in zip(self._runs, output.split(self._widths, 1), strict=True):
            if name is None:
                pooled.append(part[: batch.batch_size])
            else:
                at, by_slot = self._names.index(name), part.unflatten(1, (SLOTS, -1)).transpose(0, 1)
                values = by_slot.flatten(0, 1)[: rows[at]].contiguous()
                # A GPU reports bad offsets later. Until then they must not lead anyone outside the vectors.
                unpooled[name] = JaggedVectors(values, offsets[at].clamp(0, values.shape[0]))
        return Embeddings(torch.cat(pooled or [output[: batch.batch_size, :0]], 1), unpooled)

    def _bounds(self, batch: JaggedBatch) -> Tensor:
        """The offsets of each unpooled feature, `[features, batch + 1]`."""
        size = batch.batch_size
        return torch.stack([batch.offsets[at * size : (at + 1) * size + 1] for at in self._places])

    @staticmethod
    def _capacity(batch: JaggedBatch) -> int | None:
        """The vectors that each feature gets if the host is not to wait for their numbers."""
        if batch.feature_capacity is not None:
            return batch.feature_capacity
        return batch.values.shape[0] if batch.padded or torch.compiler.is_compiling() else None

    @staticmethod
    def _exact_counts(batch: JaggedBatch, counts: Tensor) -> list[int]:
        return [min(max(count, 0), batch.values.shape[0]) for (count,) in counts.tolist()]
