"""A request's lookups on the CPU. The context's are made once.

The layers make a dozen calls of torch for each table, which is most of a small request's time. Here NumPy
gathers each feature's rows as they are stored, and the layers' own pooling runs once for each kind of table.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from recsys.data.encode.records import Column
from recsys.data.encode.request import joined_weights
from recsys.layers import Embeddings, JaggedVectors, QuantizedEmbeddingBagCollection
from recsys.ops.embedding.torch_pooling import max_bags, packed_bags, sum_bags
from recsys.ops.layout import Table


class _Kind(NamedTuple):
    dim: int
    mode: str
    dtype: torch.dtype
    bits: int | None


class _Source(NamedTuple):
    """A feature's table as bytes, which NumPy can hold whatever their type, and its place in the output."""

    feature: int
    rows: np.ndarray
    index_map: np.ndarray | None
    padding_idx: int | None
    columns: slice | str  # An unpooled feature has its name instead.

    def bags(self, column: Column) -> Column:
        """Without padding. Each id of an unpooled feature is a bag."""
        if isinstance(self.columns, str):
            column = column._replace(lengths=np.ones(len(column.values), np.int64))
        return column if self.padding_idx is None else column.only(column.values != self.padding_idx)

    def gather(self, ids: np.ndarray) -> np.ndarray:
        if self.index_map is None:
            return self.rows.take(ids, axis=0)
        stored = self.index_map.take(ids)
        found = np.zeros((len(ids), self.rows.shape[1]), np.uint8)  # A pruned row has scale and bias 0.
        found[stored >= 0] = self.rows[stored[stored >= 0]]
        return found


class HostLookup:
    """It shares the memory of `tables`, a float or quantized collection on the CPU."""

    def __init__(self, tables: Any) -> None:
        self._sources: dict[_Kind, list[_Source]] = defaultdict(list)
        is_packed = isinstance(tables, QuantizedEmbeddingBagCollection)
        bits, feature, self._width = tables.bits if is_packed else {}, 0, 0
        for spec in tables.specs:
            weight = tables.table(spec.name).detach()
            index_map = tables.index_map(spec.name) if is_packed else None
            kind = _Kind(spec.embedding_dim, spec.mode, weight.dtype, bits.get(spec.name))
            stored = weight.view(torch.uint8).numpy(), None if index_map is None else index_map.numpy()
            for name in spec.features:
                columns = name if name in spec.unpooled else slice(self._width, self._width + kind.dim)
                self._sources[kind].append(_Source(feature, *stored, spec.padding_idx, columns))
                feature, self._width = feature + 1, self._width if isinstance(columns, str) else columns.stop

    def __call__(self, features: Sequence[Column], rows: int, *, repeat: bool = True) -> Tensor | Embeddings:
        """What the collection would give, in float32. Without `repeat`, only row 0 gets the context."""
        pooled, unpooled, ones = np.empty((rows, self._width), np.float32), {}, np.ones(rows, np.int64)
        for kind, sources in self._sources.items():
            gathered, lengths, weights = [], [], {}
            for at, source in enumerate(sources):
                ids, counts, scales = source.bags(features[source.feature])
                gathered.append(source.gather(ids))
                lengths.append(ones[: len(ids)] if counts is None else counts)
                if scales is not None:
                    weights[at] = scales
            offsets = np.concatenate([[0], *lengths]).cumsum()
            vectors = _pool(kind, np.concatenate(gathered), offsets, joined_weights(gathered, weights))
            start = 0
            for source, counts in zip(sources, lengths, strict=True):
                feature_vectors = vectors[start : (start := start + len(counts))]
                if isinstance(source.columns, str):
                    unpooled[source.columns] = _for_each_row(feature_vectors, features[source.feature], rows)
                else:
                    pooled[: rows if repeat else len(feature_vectors), source.columns] = feature_vectors
        return Embeddings(torch.from_numpy(pooled), unpooled) if unpooled else torch.from_numpy(pooled)


def _for_each_row(vectors: np.ndarray, lists: Column, rows: int) -> JaggedVectors:
    offsets = np.zeros(rows + 1, np.int64)
    offsets[1:] = cast(np.ndarray, lists.lengths)
    values = np.tile(vectors.astype(np.float32, copy=False), (rows // lists.rows, 1))
    return JaggedVectors(torch.from_numpy(values), torch.from_numpy(offsets.cumsum()))


def _pool(kind: _Kind, gathered: np.ndarray, bounds: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Each of the `gathered` rows is read once, in order."""
    if len(gathered) == 0:
        return np.zeros((len(bounds) - 1, kind.dim), np.float32)
    rows, offsets, ids = torch.from_numpy(gathered), torch.from_numpy(bounds), torch.arange(len(gathered))
    scales = None if weights is None else torch.from_numpy(weights)
    if kind.bits is not None:
        table = Table("", len(gathered), kind.dim, mode=kind.mode)
        return packed_bags(table, rows, kind.bits, None, ids, offsets, scales).numpy()
    if scales is not None and kind.dtype == torch.float64:
        scales = scales.double()
    if kind.mode == "max":
        return max_bags(rows.view(kind.dtype), ids, offsets, scales)[0].numpy()
    sums = sum_bags(rows.view(kind.dtype), ids, offsets[:-1], scales)
    return (sums / offsets.diff().clamp_(min=1)[:, None] if kind.mode == "mean" else sums).numpy()
