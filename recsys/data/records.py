"""Encoded rows as fixed-size records with their bags beside them, and the batches made of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.bags import bag_lengths, bag_values
from recsys.data.batch import Batch
from recsys.jagged import JaggedBatch


@dataclass(frozen=True)
class EncodedRows:
    """`records` has a `RecordLayout.dtype`. The lists of table rows and of weights are by feature."""

    records: np.ndarray
    bags: Mapping[str, pa.LargeListArray] = field(default_factory=dict)
    weights: Mapping[str, pa.LargeListArray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    def take(self, rows: np.ndarray) -> "EncodedRows":
        # As plain bytes, since NumPy gathers those with one copy per row and without the GIL.
        data = self.records.view(np.uint8).reshape(-1, self.records.itemsize)
        return EncodedRows(
            data.take(rows, axis=0).view(self.records.dtype)[:, 0],
            {feature: bags.take(rows) for feature, bags in self.bags.items()},
            {feature: weights.take(rows) for feature, weights in self.weights.items()},
        )


@dataclass(frozen=True)
class RecordLayout:
    """A row's label, dense values and single ids, side by side, so that fetching a shuffled row is one read.

    Attributes:
        bags: Those of `features` that have any number of ids, which are not in the record.
        weighted: Those of `bags` that have weights.
    """

    num_dense: int
    features: tuple[str, ...]
    bags: tuple[str, ...] = ()
    weighted: tuple[str, ...] = ()

    @cached_property
    def singles(self) -> tuple[str, ...]:
        return tuple(feature for feature in self.features if feature not in self.bags)

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(
            [("label", "<f4"), ("dense", "<f4", (self.num_dense,)), ("ids", "<i4", (len(self.singles),))]
        )

    def batches(
        self, rows: EncodedRows, count: int = 1, *, labelled: bool = True, pin_memory: bool = False
    ) -> list[Batch]:
        """Cut `rows` into `count` batches of one size."""
        records = rows.records.reshape(count, len(rows) // count)
        single_ids = records["ids"].transpose(0, 2, 1)
        sparse = (
            self._ragged(single_ids, rows, pin_memory) if self.bags else self._even(single_ids, pin_memory)
        )
        dense = _tensor(records["dense"], torch.float32, pin_memory)
        labels = _tensor(records["label"], torch.float32, pin_memory)
        return [
            Batch(batch_dense, batch_sparse, batch_labels if labelled else None)
            for batch_dense, batch_sparse, batch_labels in zip(dense, sparse, labels, strict=True)
        ]

    def _even(self, ids: np.ndarray, pin_memory: bool) -> list[JaggedBatch]:
        """`ids` is `[batches, features, batch]`. The batches share their offsets."""
        dtype = _index_dtype(ids[0].size)
        positions = np.arange(ids[0].size + 1, dtype=np.int32 if dtype == torch.int32 else np.int64)
        offsets = _tensor(positions, dtype, pin_memory)
        return [self._jagged(values, offsets) for values in _tensor(ids, dtype, pin_memory).flatten(1)]

    def _ragged(self, single_ids: np.ndarray, rows: EncodedRows, pin_memory: bool) -> list[JaggedBatch]:
        count, _, size = single_ids.shape
        lengths = np.ones((count, len(self.features), size), np.int32)
        for feature, bags in rows.bags.items():
            lengths[:, self.features.index(feature)] = bag_lengths(bags).reshape(count, size)
        totals = lengths.sum(2)
        dtype = _index_dtype(max(totals.sum(1).max(), lengths[0].size))
        offsets = _empty((count, lengths[0].size + 1), dtype, pin_memory)
        offsets.numpy()[:, 0] = 0
        np.cumsum(lengths.reshape(count, -1), axis=1, out=offsets.numpy()[:, 1:])

        def by_batch(feature: str, lists: pa.LargeListArray) -> list[np.ndarray]:
            return np.split(bag_values(lists), totals[:-1, self.features.index(feature)].cumsum())

        def joined(parts: Mapping[str, list[np.ndarray]], dtype: torch.dtype) -> list[Tensor]:
            bounds = [0, *totals.sum(1).cumsum().tolist()]
            whole = _empty((bounds[-1],), dtype, pin_memory)
            pieces = [parts[feature][batch] for batch in range(count) for feature in self.features]
            np.concatenate(pieces, out=whole.numpy())
            return [whole[start:stop] for start, stop in pairwise(bounds)]

        ids = {feature: list(single_ids[:, at]) for at, feature in enumerate(self.singles)}
        values = joined(ids | {name: by_batch(name, bags) for name, bags in rows.bags.items()}, dtype)
        if not self.weighted:
            return [self._jagged(*parts) for parts in zip(values, offsets, strict=True)]
        one = np.ones(totals.max(), np.float32)
        ones = {feature: [one[:total] for total in totals[:, at]] for at, feature in enumerate(self.features)}
        weights = joined(ones | {name: by_batch(name, w) for name, w in rows.weights.items()}, torch.float32)
        return [self._jagged(*parts) for parts in zip(values, offsets, weights, strict=True)]

    def _jagged(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> JaggedBatch:
        return JaggedBatch(
            values, offsets, num_features=len(self.features), weights=weights, keys=self.features
        )


def _index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest <= np.iinfo(np.int32).max else torch.int64


def _empty(shape: tuple[int, ...], dtype: torch.dtype, pin_memory: bool) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pin_memory)


def _tensor(array: np.ndarray, dtype: torch.dtype, pin_memory: bool) -> Tensor:
    tensor = _empty(array.shape, dtype, pin_memory)
    # NumPy copies on this thread alone; torch would compete with the model for every core.
    np.copyto(tensor.numpy(), array)
    return tensor
