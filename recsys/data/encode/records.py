"""Encoded rows as fixed-size records with their bags beside them, and the batches made of them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.arrays import bag_lengths, bag_values, kept_lengths, make_bags
from recsys.data.batch import Batch
from recsys.data.encode.lookups import TableLookup
from recsys.jagged import JaggedBatch

_empty = partial(torch.empty, device="cpu")


class Column(NamedTuple):
    """A feature's table row for each row, or with `lengths` a list. A request's context has one row."""

    values: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def only(self, kept: np.ndarray) -> "Column":
        """Lists of the values that the mask `kept` marks."""
        if kept.all():
            return self
        lengths = kept.astype(np.int64) if self.lengths is None else kept_lengths(kept, self.lengths)
        return Column(self.values[kept], lengths, None if self.weights is None else self.weights[kept])

    def cut(self, start: int, stop: int) -> "Column":
        if self.rows == 1:
            return self
        if self.lengths is None:
            return Column(self.values[start:stop])
        items = slice(self.lengths[:start].sum(), self.lengths[:stop].sum())
        weights = None if self.weights is None else self.weights[items]
        return Column(self.values[items], self.lengths[start:stop], weights)


class Bags(NamedTuple):
    """A feature's lists in several batches: their `[batches, batch]` lengths, and each batch's items."""

    lengths: np.ndarray
    items: Sequence[np.ndarray]


class HistoryLayout(NamedTuple):
    """The features of a history, whose ids come first, and the table of its ages if it has them."""

    features: tuple[str, ...]
    ages: TableLookup | None

    def is_age(self, feature: str) -> bool:
        return self.ages is not None and feature in self.ages.features


@dataclass(frozen=True)
class EncodedRows:
    """`records` has a `RecordLayout.dtype`. The lists of table rows and of weights are by feature."""

    records: np.ndarray
    bags: Mapping[str, pa.LargeListArray] = field(default_factory=dict)
    weights: Mapping[str, pa.LargeListArray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    def take(self, rows: np.ndarray) -> "EncodedRows":
        return EncodedRows(
            take_records(self.records, rows),
            {feature: bags.take(rows) for feature, bags in self.bags.items()},
            {feature: weights.take(rows) for feature, weights in self.weights.items()},
        )


def take_records(records: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # As plain bytes, since NumPy gathers those with one copy per row and without the GIL.
    data = records.view(np.uint8).reshape(-1, records.itemsize)
    return data.take(rows, axis=0).view(records.dtype)[..., 0]


@dataclass(frozen=True)
class RecordLayout:
    """A row's labels, dense values and single ids, side by side, so that fetching a shuffled row is one read.

    Attributes:
        bags: Those of `features` that have any number of ids, which are not in the record.
        weighted: Those of `bags` that have weights. Both keep the order of `features`.
        histories: Those of `bags` that come from earlier events.
        label_shape: Of one row's labels.
        has_raw_ids: Whether some ids take 64 bits. All then do.
    """

    num_dense: int
    features: tuple[str, ...]
    bags: tuple[str, ...] = ()
    weighted: tuple[str, ...] = ()
    dense_keys: tuple[str, ...] | None = None
    label_keys: tuple[str, ...] | None = None
    label_shape: tuple[int, ...] = ()
    has_weights: bool = False
    has_groups: bool = False
    has_raw_ids: bool = False
    histories: tuple[HistoryLayout, ...] = ()

    @property
    def id_dtype(self) -> str:
        return "<i8" if self.has_raw_ids else "<i4"

    @cached_property
    def singles(self) -> tuple[str, ...]:
        return tuple(feature for feature in self.features if feature not in self.bags)

    @cached_property
    def lists(self) -> tuple[str, ...]:
        """Those of `bags` that are no part of a history."""
        derived = {feature for history in self.histories for feature in history.features}
        return tuple(feature for feature in self.bags if feature not in derived)

    @cached_property
    def dtype(self) -> np.dtype:
        fields: list[tuple[str, str, tuple[int, ...]]] = [("label", "<f4", self.label_shape)]
        fields += [("dense", "<f4", (self.num_dense,)), ("ids", self.id_dtype, (len(self.singles),))]
        fields += [("weight", "<f4", ())] * self.has_weights + [("group", "<i8", ())] * self.has_groups
        return np.dtype(fields)

    def pack(self, labels: Sequence[np.ndarray], dense: np.ndarray, columns: Sequence[Column]) -> EncodedRows:
        """`dense` is `[values, rows]`. With no `labels` they are 0, as are the weights and groups."""
        # A field of the record in each row, as writing them straight into records would stride over memory.
        # The spare columns keep rows from being a power of two apart, which makes transposing slow.
        rows, first_dense = dense.shape[1], math.prod(self.label_shape)
        words = np.zeros((self.dtype.itemsize // 4, rows + 16), np.int32)[:, :rows]
        numbers, id_words = words.view(np.float32), iter(words[first_dense + self.num_dense :])
        for at, label in enumerate(labels):
            numbers[at] = label
        numbers[first_dense : first_dense + self.num_dense] = dense
        bags, weights = {}, {}
        for feature, column in zip(self.features, columns, strict=True):
            ids = column.values.astype(self.id_dtype, copy=False)
            if column.lengths is None:
                for half in ids[:, None].view(np.int32).T:  # A 64-bit id goes into two words.
                    next(id_words)[:] = half
            else:
                bags[feature] = make_bags(column.lengths, ids)
                if column.weights is not None:
                    weights[feature] = make_bags(column.lengths, column.weights)
        return EncodedRows(np.ascontiguousarray(words.T).reshape(-1).view(self.dtype), bags, weights)

    def batch(self, rows: EncodedRows, *, labelled: bool) -> Batch:
        bags, weights = (
            {feature: Bags(bag_lengths(lists)[None], [bag_values(lists)]) for feature, lists in part.items()}
            for part in (rows.bags, rows.weights)
        )
        return self.batches(rows.records[None], bags, weights, labelled=labelled)[0]

    def batches(
        self,
        records: np.ndarray,
        bags: Mapping[str, Bags],
        weights: Mapping[str, Bags],
        *,
        labelled: bool = True,
        pin_memory: bool = False,
    ) -> list[Batch]:
        """`records` is `[batches, batch]`."""
        ids = records["ids"].transpose(0, 2, 1)
        sparse = self._ragged(ids, bags, weights, pin_memory) if bags else self._even(ids, pin_memory)
        dense = _tensor(records["dense"], torch.float32, pin_memory)

        def outcome(name: str, dtype: torch.dtype, is_there: bool = True) -> Iterable[Tensor | None]:
            return _tensor(records[name], dtype, pin_memory) if labelled and is_there else repeat(None)

        labels = outcome("label", torch.float32)
        row_weights = outcome("weight", torch.float32, self.has_weights)
        groups = outcome("group", torch.int64, self.has_groups)
        names = repeat(self.dense_keys), repeat(self.label_keys)
        return list(map(Batch, dense, sparse, labels, *names, row_weights, groups))

    def _even(self, ids: np.ndarray, pin_memory: bool) -> list[JaggedBatch]:
        """`ids` is `[batches, features, batch]`. The batches share their offsets."""
        dtype = self._index_dtype(ids[0].size)
        positions = np.arange(ids[0].size + 1, dtype=np.int32 if dtype == torch.int32 else np.int64)
        offsets = _tensor(positions, dtype, pin_memory)
        return [self._jagged(values, offsets) for values in _tensor(ids, dtype, pin_memory).flatten(1)]

    def _ragged(
        self, single_ids: np.ndarray, bags: Mapping[str, Bags], weights: Mapping[str, Bags], pin_memory: bool
    ) -> list[JaggedBatch]:
        count, _, size = single_ids.shape
        lengths = np.ones((count, len(self.features), size), np.int32)
        for at, feature in enumerate(self.features):
            if feature in bags:
                lengths[:, at] = bags[feature].lengths
        totals = lengths.sum(2)
        id_counts = totals.sum(1).tolist()
        dtype = self._index_dtype(max(*id_counts, lengths[0].size))
        offsets = _empty((count, lengths[0].size + 1), dtype=dtype, pin_memory=pin_memory)
        positions = offsets.numpy()
        positions[:, 0] = 0
        np.cumsum(lengths.reshape(count, -1), axis=1, dtype=positions.dtype, out=positions[:, 1:])

        def joined(
            lists: Mapping[str, Bags], other: Callable[[int, int], np.ndarray], dtype: torch.dtype
        ) -> Sequence[Tensor]:
            """Each batch's items. `other` gives those of a batch and a feature that `lists` lacks."""
            whole = _empty(sum(id_counts), dtype=dtype, pin_memory=pin_memory)
            parts = [
                lists[feature].items[batch] if feature in lists else other(batch, at)
                for batch in range(count)
                for at, feature in enumerate(self.features)
            ]
            np.concatenate(parts, out=whole.numpy())
            return whole.split_with_sizes(id_counts)

        singles = np.cumsum([feature not in bags for feature in self.features]) - 1
        values = joined(bags, lambda batch, at: single_ids[batch, singles[at]], dtype)
        if not weights:
            return [self._jagged(*parts) for parts in zip(values, offsets, strict=True)]
        one = np.ones(totals.max(initial=0), np.float32)
        factors = joined(weights, lambda batch, at: one[: totals[batch, at]], torch.float32)
        return [self._jagged(*parts) for parts in zip(values, offsets, factors, strict=True)]

    def _jagged(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> JaggedBatch:
        return JaggedBatch(
            values, offsets, num_features=len(self.features), weights=weights, keys=self.features
        )

    def _index_dtype(self, largest: int) -> torch.dtype:
        return torch.int64 if self.has_raw_ids or largest > np.iinfo(np.int32).max else torch.int32


def _tensor(array: np.ndarray, dtype: torch.dtype, pin_memory: bool) -> Tensor:
    tensor = _empty(array.shape, dtype=dtype, pin_memory=pin_memory)
    # NumPy copies on this thread alone; torch would compete with the model for every core.
    np.copyto(tensor.numpy(), array)
    return tensor
