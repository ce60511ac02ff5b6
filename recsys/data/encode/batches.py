"""Batches of encoded rows, made on the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from recsys.data.batch import Batch
from recsys.data.encode.records import Bags, EncodedRows, RecordLayout, Unpacked
from recsys.jagged import JaggedBatch

_empty = partial(torch.empty, device="cpu")


def batch_of(layout: RecordLayout, rows: EncodedRows) -> Batch:
    ids, bags, weights = [], {}, {}
    for feature, column in zip(layout.features, rows.features, strict=True):
        if column.lengths is None:
            ids.append(column.values)
        else:
            bags[feature] = Bags(column.lengths[None], [column.values])
            if column.weights is not None:
                weights[feature] = Bags(column.lengths[None], [column.weights])
    outcomes = {name: values[None] for name, values in rows.outcomes.items()}
    singles = np.array(ids, layout.id_dtype).reshape(1, len(ids), len(rows))
    return batches_of(layout, Unpacked(rows.dense[None], singles, outcomes, [], None), bags, weights)[0]


def batches_of(
    layout: RecordLayout,
    rows: Unpacked,
    bags: Mapping[str, Bags],
    weights: Mapping[str, Bags],
    *,
    pin_memory: bool = False,
) -> list[Batch]:
    if bags:
        sparse = _ragged(layout, rows.ids, bags, weights, pin_memory)
    else:  # The batches share their offsets.
        dtype = _index_dtype(layout, rows.ids[0].size)
        offsets = _tensor(np.arange(rows.ids[0].size + 1), pin_memory, dtype)
        sparse = [jagged(layout, ids, offsets) for ids in _tensor(rows.ids, pin_memory, dtype).flatten(1)]
    outcomes = {name: _tensor(values, pin_memory) for name, values in rows.outcomes.items()}
    return assembled(layout, _tensor(rows.dense, pin_memory), sparse, outcomes)


def assembled(
    layout: RecordLayout, dense: Tensor, sparse: Sequence[JaggedBatch], outcomes: Mapping[str, Tensor]
) -> list[Batch]:
    labels, weights, groups = (outcomes.get(name, repeat(None)) for name in ("labels", "weights", "groups"))
    names = repeat(layout.dense_keys), repeat(layout.label_keys)
    return list(map(Batch, dense, sparse, labels, *names, weights, groups))


def jagged(
    layout: RecordLayout,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor | None = None,
    most_ids: int | None = None,
) -> JaggedBatch:
    keys = layout.features
    return JaggedBatch(
        values, offsets, num_features=len(keys), weights=weights, keys=keys, feature_capacity=most_ids
    )


def _ragged(
    layout: RecordLayout,
    single_ids: np.ndarray,
    bags: Mapping[str, Bags],
    weights: Mapping[str, Bags],
    pin_memory: bool,
) -> list[JaggedBatch]:
    count, _, size = single_ids.shape
    lengths = np.ones((count, len(layout.features), size), np.int32)
    for at, feature in enumerate(layout.features):
        if feature in bags:
            lengths[:, at] = bags[feature].lengths
    totals = lengths.sum(2)
    id_counts = totals.sum(1).tolist()
    dtype = _index_dtype(layout, max(*id_counts, lengths[0].size))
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
            for at, feature in enumerate(layout.features)
        ]
        np.concatenate(parts, out=whole.numpy())
        return whole.split_with_sizes(id_counts)

    singles = np.cumsum([feature not in bags for feature in layout.features]) - 1
    values = joined(bags, lambda batch, at: single_ids[batch, singles[at]], dtype)
    if not weights:
        return [jagged(layout, *parts) for parts in zip(values, offsets, strict=True)]
    one = np.ones(totals.max(initial=0), np.float32)
    factors = joined(weights, lambda batch, at: one[: totals[batch, at]], torch.float32)
    return [jagged(layout, *parts) for parts in zip(values, offsets, factors, strict=True)]


def _index_dtype(layout: RecordLayout, largest: int) -> torch.dtype:
    return torch.int64 if layout.has_raw_ids or largest > np.iinfo(np.int32).max else torch.int32


def _tensor(array: np.ndarray, pin_memory: bool, dtype: torch.dtype | None = None) -> Tensor:
    tensor = _empty(array.shape, dtype=dtype or getattr(torch, array.dtype.name), pin_memory=pin_memory)
    # NumPy copies on this thread alone; torch would compete with the model for every core.
    np.copyto(tensor.numpy(), array)
    return tensor
