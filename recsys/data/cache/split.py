"""Keep each split's encoded rows in memory-mapped files.

One file holds the records. Another holds the lists, row by row so that a shuffled row is one more read, and
a third their offsets. Weights are stored like lists. The events of a history are stored once for all splits,
and a record has the range of those that it sees.
"""

import copy
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from recsys.data.arrays import PackedLists, offsets_of, spread_ranges
from recsys.data.derive.columns import ages_in_seconds
from recsys.data.encode.records import Bags, Column, EncodedRows, HistoryLayout, RecordLayout, Unpacked

if TYPE_CHECKING:
    from recsys.data.batch import Batch

_MEASURED_ROWS = 65_536


class SplitRows:
    """Encoded rows. The operating system decides how many stay in memory.

    Attributes:
        records: Of `layout.dtype`.
        lists: Those of `layout.lists`, and `weights` those of `layout.weighted`. None if there are none.
    """

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self.layout, self.records = layout, MappedArray(path, layout.dtype)
        self.lists = self.weights = None
        if layout.lists:
            self.lists = MappedLists(path.with_suffix(".bags"), layout.lists, layout.id_dtype)
        if layout.weighted:
            self.weights = MappedLists(path.with_suffix(".weights"), layout.weighted, "<f4")

    def __len__(self) -> int:
        return len(self.records.array)

    def take(self, rows: np.ndarray) -> list[np.ndarray]:
        """As flat arrays, which can be joined to those of other rows, and given to `holding`."""
        arrays = [self._records(rows).view(np.uint8)]
        for lists in filter(None, (self.lists, self.weights)):
            taken = lists.gather(rows[:, None])
            arrays += [np.diff(taken.byte_offsets), taken.items]
        return arrays

    def holding(self, arrays: Iterator[np.ndarray]) -> Self:
        """A copy that has those rows instead, in memory."""

        def held(part: Any, **changes: object) -> Any:
            vars(changed := copy.copy(part)).update(changes)
            return changed

        parts = {"records": held(self.records, array=next(arrays).view(self.layout.dtype))}
        for name in ("lists", "weights"):
            if lists := getattr(self, name):
                offsets = held(lists.offsets, array=offsets_of(next(arrays)))
                parts[name] = held(lists, offsets=offsets, items=held(lists.items, array=next(arrays)))
        return held(self, **parts)

    def bag_totals(self, rows: np.ndarray) -> dict[str, int]:
        """The ids that these rows have in each list and history."""
        totals = {}
        if self.lists is not None:
            offsets, width = self.lists.offsets.array, len(self.layout.lists)
            for at, feature in enumerate(self.layout.lists):
                sizes = offsets.take(rows * width + at + 1) - offsets.take(rows * width + at)
                totals[feature] = int(sizes.sum()) // self.lists.items.array.itemsize
        ranges = self._unpacked(rows[None]).ranges if self.layout.histories else []
        for history, (_, lengths) in zip(self.layout.histories, ranges, strict=True):
            totals |= dict.fromkeys(history.features, int(lengths.sum()))
        return totals

    def read_ahead(self, start: int, stop: int) -> None:
        """Have rows `start` to `stop` fetched from disk in one piece, instead of page by page."""
        for part in (self.records, self.lists, self.weights):
            if part is not None:
                part.read_ahead(start, stop)

    def _records(self, rows: np.ndarray) -> np.ndarray:
        # As plain bytes, since NumPy gathers those with one copy per row and without the GIL.
        data = self.records.array.view(np.uint8).reshape(-1, self.layout.dtype.itemsize)
        return data.take(rows, axis=0).view(self.layout.dtype)[..., 0]

    def _unpacked(self, rows: np.ndarray) -> Unpacked:
        records = self._records(rows)
        return self.layout.unpack(records["floats"], records["words"].swapaxes(1, 2).copy())


def measured_rows(rows: int) -> np.ndarray:
    return np.arange(0, rows, rows // _MEASURED_ROWS + 1)


class Split(SplitRows):
    """Training, validation or test rows.

    Attributes:
        events: For each feature of a history, every event's table row. For its ages, every event's time.
        bag_sizes: The mean number of ids in a row, by feature. In a large split, that of evenly spaced rows.
    """

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        super().__init__(path, layout)
        self.events = {
            feature: MappedArray(*_events_file(path.parent, layout, history, feature)).array
            for history in layout.histories
            for feature in history.features
        }
        totals = self.bag_totals(rows := measured_rows(len(self)))
        means = {feature: total / max(len(rows), 1) for feature, total in totals.items()}
        self.bag_sizes = dict.fromkeys(layout.features, 1.0) | means

    @property
    def row_bytes(self) -> float:
        """About what a row takes in a batch, on average."""
        id_bytes = np.dtype(self.layout.id_dtype).itemsize + 4 * bool(self.layout.weighted)
        return 4 * (1 + self.layout.num_dense) + id_bytes * sum(self.bag_sizes.values())

    def read(self, rows: np.ndarray, *, pin_memory: bool = False) -> "list[Batch]":
        """The batches with the row numbers in `rows`, of shape `[batches, batch]`."""
        from recsys.data.encode.batches import batches_of  # It imports torch.

        bags, weights = ({} if lists is None else lists.take(rows) for lists in (self.lists, self.weights))
        found = self._unpacked(rows)
        return batches_of(self.layout, found, bags | self._histories(found), weights, pin_memory=pin_memory)

    def _histories(self, rows: Unpacked) -> dict[str, Bags]:
        bags = {}
        for history, (starts, lengths) in zip(self.layout.histories, rows.ranges, strict=True):
            events, cuts = spread_ranges(starts.ravel(), lengths.ravel()), lengths.sum(1).cumsum()[:-1]
            for feature in history.features:
                items = self.events[feature].take(events)
                if history.ages is not None and history.is_age(feature):
                    items = history.ages.rows(ages_in_seconds(rows.times.ravel(), lengths.ravel(), items))
                bags[feature] = Bags(lengths, np.split(items, cuts))
        return bags


class Position(NamedTuple):
    """A place in a split: the rows before it, and the ids and weights of their lists."""

    rows: int = 0
    ids: int = 0
    weights: int = 0


class SplitWriter:
    """Writes the files that `Split` reads. Several can write one split at once, each from its own `start`.

    Args:
        first_events: For each history, where the events that these rows see begin among the stored ones.
    """

    def __init__(
        self,
        path: Path,
        layout: RecordLayout,
        start: Position = Position(),  # noqa: B008
        first_events: Sequence[int] = (),
    ) -> None:
        self._path, self._layout, self._position, self._first_events = path, layout, start, first_events
        # A split may have no rows.
        _write_at(path, np.empty(0), 0)
        for suffix in [".bags"] * bool(layout.lists) + [".weights"] * bool(layout.weighted):
            _write_at(path.with_suffix(suffix), np.empty(0), 0)
            _write_at(path.with_suffix(f"{suffix}.offsets"), np.zeros(1, np.int64), 0)

    def write(
        self, rows: EncodedRows, times: np.ndarray | None = None, starts: Sequence[np.ndarray] = ()
    ) -> None:
        """With histories it takes the rows' `times`, and for each history where their events start."""
        path, layout, (row, ids, weights) = self._path, self._layout, self._position
        starts = [start + first for start, first in zip(starts, self._first_events, strict=True)]
        _write_at(path, layout.pack(rows, times, starts), row * layout.dtype.itemsize)
        columns: dict[str, Any] = dict(zip(layout.features, rows.features, strict=True))
        if lists := [columns[name] for name in layout.lists]:
            items = np.concatenate([column.values for column in lists], dtype=layout.id_dtype)
            ids = _write_lists(path.with_suffix(".bags"), lists, items, row, ids)
        if lists := [columns[name] for name in layout.weighted]:
            items = np.concatenate([column.weights for column in lists])
            weights = _write_lists(path.with_suffix(".weights"), lists, items, row, weights)
        self._position = Position(row + len(rows), ids, weights)


def write_events(
    folder: Path, layout: RecordLayout, at: int, values: Sequence[np.ndarray], first: int
) -> None:
    """Store events of the history `at`, from the position `first`. `values` has an array for each feature."""
    history = layout.histories[at]
    for feature, array in zip(history.features, values, strict=True):
        path, dtype = _events_file(folder, layout, history, feature)
        _write_at(path, np.ascontiguousarray(array, dtype), first * dtype.itemsize)


def _events_file(
    folder: Path, layout: RecordLayout, history: HistoryLayout, feature: str
) -> tuple[Path, np.dtype]:
    is_small = not layout.has_raw_ids and layout.table_rows[feature] <= 256
    dtype = np.dtype("<i8" if history.is_age(feature) else "u1" if is_small else layout.id_dtype)
    return folder / f"{layout.features.index(feature)}.events", dtype


class MappedArray:
    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self._mapping = None
        if path.stat().st_size:  # An empty file cannot be mapped.
            with path.open("rb") as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.array = np.frombuffer(self._mapping or b"", dtype)

    def read_ahead(self, start: int, stop: int) -> None:
        if self._mapping is not None and start < stop and hasattr(mmap, "MADV_WILLNEED"):  # Not on Windows.
            first_byte = start * self.array.itemsize // mmap.PAGESIZE * mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_WILLNEED, first_byte, stop * self.array.itemsize - first_byte)


class MappedLists:
    """Rows with a list for each of `features`. `offsets` are `[rows * features + 1]`, in bytes of `items`."""

    def __init__(self, path: Path, features: Sequence[str], dtype: str) -> None:
        self.features = features
        self.offsets = MappedArray(Path(f"{path}.offsets"), np.dtype("<i8"))
        self.items = MappedArray(path, np.dtype(dtype))

    def gather(self, rows: np.ndarray) -> PackedLists:
        """`rows` is `[batches, batch]`. The lists come batch by batch, and within each by feature."""
        lists = rows[:, None] * len(self.features) + np.arange(len(self.features))[:, None]
        return PackedLists(self.offsets.array, self.items.array).take(lists.ravel())

    def take(self, rows: np.ndarray) -> dict[str, Bags]:
        (count, size), width, taken = rows.shape, len(self.features), self.gather(rows)
        lengths = (np.diff(taken.byte_offsets) // taken.items.itemsize).reshape(count, width, size)
        items = taken.cut(size) if size else [taken.items] * (count * width)
        return {feature: Bags(lengths[:, at], items[at::width]) for at, feature in enumerate(self.features)}

    def read_ahead(self, start: int, stop: int) -> None:
        first, last = start * len(self.features), stop * len(self.features)
        self.offsets.read_ahead(first, last)
        self.items.read_ahead(
            *(self.offsets.array.item(at) // self.items.array.itemsize for at in (first, last))
        )


def _write_lists(path: Path, columns: Sequence[Column], items: np.ndarray, row: int, item: int) -> int:
    """After so many rows and items. Returns the items that there then are."""
    lengths = np.array([column.lengths for column in columns])
    by_row = np.arange(lengths.size).reshape(lengths.shape).T
    lists = PackedLists(offsets_of(lengths.ravel()) * items.itemsize, items).take(by_row.ravel())
    first_byte = item * lists.items.itemsize
    _write_at(Path(f"{path}.offsets"), first_byte + lists.byte_offsets, 8 * row * len(columns))
    _write_at(path, lists.items, first_byte)
    return item + len(lists.items)


def _write_at(path: Path, array: np.ndarray, byte: int) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o600)) as file:
        file.seek(byte)
        file.write(array.data)
