"""Encoded rows, and the fixed-size records that the cache keeps of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from recsys.data.arrays import kept_lengths
from recsys.data.encode.lookups import TableLookup

LABELS = np.array([0, 1, np.nan], np.float32)  # The values of a binary one, by their codes in a record.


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
        if np.count_nonzero(kept) == len(kept):  # For a few values, `all` takes longer.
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
    """A history's features, whose ids come first, the table of any ages, and the most events in a row."""

    features: tuple[str, ...]
    ages: TableLookup | None
    length: int

    def is_age(self, feature: str) -> bool:
        return self.ages is not None and feature in self.ages.features


@dataclass(frozen=True)
class EncodedRows:
    """`dense` is `[rows, values]`. `outcomes` are a `Batch`'s labels, weights and groups, by those names."""

    dense: np.ndarray
    features: Sequence[Column]
    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dense)

    def cut(self, start: int, stop: int) -> "EncodedRows":
        outcomes = {name: values[start:stop] for name, values in self.outcomes.items()}
        features = [column.cut(start, stop) for column in self.features]
        return EncodedRows(self.dense[start:stop], features, outcomes)


class Extent(NamedTuple):
    """Of one log: its times are `tick` times `first` to `last`, and no history has more stored `events`."""

    tick: int = 1
    first: int = 0
    last: int = 0
    events: int = 0


class Unpacked(NamedTuple):
    """What some records hold, as arrays or as tensors. Each starts with `[batches, batch]`, but for `ids`.

    Attributes:
        ids: `[batches, singles, batch]`.
        ranges: For each history, the start and the length of each row's events.
        times: None unless a history has ages.
    """

    dense: Any
    ids: Any
    outcomes: dict[str, Any]
    ranges: list[tuple[Any, Any]]
    times: Any


@dataclass(frozen=True)
class RecordLayout:
    """All of a row but its lists, side by side, so that fetching a shuffled row is one read.

    A record has floats, and then 64-bit words, in which each integer takes only the bits that it needs.

    Attributes:
        bags: Those of `features` that have any number of ids, which are not in the record.
        weighted: Those of `bags` that have weights. Both keep the order of `features`.
        histories: Those of `bags` that come from earlier events.
        label_shape: Of one row's labels.
        has_raw_ids: Whether some ids take 64 bits. All then do.
        table_rows: By feature, where they are known.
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
    has_binary_labels: bool = False
    table_rows: Mapping[str, int] = field(default_factory=dict)
    extent: Extent = field(default_factory=Extent)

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
        floats = self.num_dense + self.has_weights + math.prod(self.label_shape) - self._coded_labels
        return np.dtype(
            [("floats", "<f4", (floats,)), ("words", "<i8", (int(self.places[0].max(initial=0)) + 1,))]
        )

    @cached_property
    def places(self) -> np.ndarray:
        """`[3, integers]`: the word, the shift and the mask of each, in the order that `pack` lists them."""
        extent, sizes = self.extent, self.table_rows
        largest = [2**63 if self.has_raw_ids else sizes.get(name, 2**31) - 1 for name in self.singles]
        largest += [len(LABELS) - 1] * self._coded_labels + [2**63] * self.has_groups
        largest += [most for history in self.histories for most in (extent.events, history.length)]
        largest += [extent.last - extent.first] * self._has_ages
        places, used = np.zeros((3, len(largest)), np.int64), list[int]()
        for at in sorted(range(len(largest)), key=lambda at: -largest[at]):  # The widest first.
            bits = max(int(largest[at]).bit_length(), 1)
            word = next((word for word, taken in enumerate(used) if taken + bits <= 64), len(used))
            used += [0] * (word == len(used))
            places[:, at] = word, used[word], (1 << bits) - 1 if bits < 64 else -1
            used[word] += bits
        return places

    @property
    def _coded_labels(self) -> int:
        return math.prod(self.label_shape) * self.has_binary_labels

    @property
    def _has_ages(self) -> bool:
        return any(history.ages for history in self.histories)

    def pack(self, rows: EncodedRows, times: Any = None, starts: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Labelled rows. With histories it takes their `times`, and where each history's events start."""
        columns, outcomes = dict(zip(self.features, rows.features, strict=True)), rows.outcomes
        labels = outcomes["labels"].reshape(len(rows), math.prod(self.label_shape))
        integers: list[Any] = [columns[name].values for name in self.singles]
        integers += list(np.fmin(labels.T[: self._coded_labels], len(LABELS) - 1))
        integers += [outcomes["groups"]] if self.has_groups else []
        for history, start in zip(self.histories, starts, strict=True):
            integers += [start, columns[history.features[0]].lengths]
        integers += [times // self.extent.tick - self.extent.first] if self._has_ages else []
        words = np.zeros((*self.dtype["words"].shape, len(rows)), np.int64)
        for values, (word, shift, _) in zip(integers, self.places.T, strict=True):
            words[word] |= values.astype(np.int64) << shift
        floats = [rows.dense, labels[:, self._coded_labels :]]
        floats += [outcomes["weights"][:, None]] if self.has_weights else []
        records = np.empty(len(rows), self.dtype)
        np.concatenate(floats, axis=1, out=records["floats"])
        records["words"] = words.T
        return records

    def unpack(self, floats: Any, words: Any, places: Any = None, labels: Any = LABELS) -> Unpacked:
        """Of `[batches, batch, floats]` and `[batches, words, batch]`. Tensors bring their own constants."""
        held_in, shifts, masks = self.places if places is None else places
        integers = words.take(held_in, axis=1) if places is None else words[:, held_in]
        integers >>= shifts[:, None]
        integers &= masks[:, None]
        singles, coded = len(self.singles), self._coded_labels
        if coded:
            found = labels[integers[:, singles : singles + coded]].swapaxes(1, 2)
        else:
            found = floats[..., self.num_dense : self.num_dense + math.prod(self.label_shape)]
        others = iter(integers[:, singles + coded :].swapaxes(0, 1))
        outcomes = {"labels": found if self.label_shape else found[..., 0]}
        outcomes |= {"weights": floats[..., -1]} if self.has_weights else {}
        outcomes |= {"groups": next(others)} if self.has_groups else {}
        ranges = [(next(others), next(others)) for _ in self.histories]
        times = (next(others) + self.extent.first) * self.extent.tick if self._has_ages else None
        return Unpacked(floats[..., : self.num_dense], integers[:, :singles], outcomes, ranges, times)
