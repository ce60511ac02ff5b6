"""Keep each split's encoded rows in memory-mapped files.

One file holds the records. Another holds the bags, row by row so that a shuffled row is one more read, and
a third their offsets. Weights are stored like bags.
"""

import json
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.arrays import PackedLists, bag_lengths, make_bags
from recsys.data.batch import Batch
from recsys.data.encode.records import EncodedRows, RecordLayout, take_records


class Split:
    """Training, validation or test rows. The operating system decides how many stay in memory.

    Attributes:
        bag_sizes: The mean number of ids in a row, by feature.
    """

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self._layout = layout
        self._records = _MappedArray(path, layout.dtype)
        self._bags = self._weights = None
        self.bag_sizes = dict.fromkeys(layout.features, 1.0)
        if layout.bags:
            self._bags = _MappedLists(path.with_suffix(".bags"), len(layout.bags), layout.id_dtype)
            totals = json.loads(path.with_suffix(".totals").read_bytes())
            self.bag_sizes |= {feature: total / max(len(self), 1) for feature, total in totals.items()}
        if layout.weighted:
            self._weights = _MappedLists(path.with_suffix(".weights"), len(layout.weighted), "<f4")

    def __len__(self) -> int:
        return len(self._records.array)

    @property
    def row_bytes(self) -> float:
        """About what a row takes in a batch, on average."""
        id_bytes = np.dtype(self._layout.id_dtype).itemsize + 4 * bool(self._layout.weighted)
        return 4 * (1 + self._layout.num_dense) + id_bytes * sum(self.bag_sizes.values())

    def read(self, rows: np.ndarray, *, pin_memory: bool = False) -> list[Batch]:
        """The batches with the row numbers in `rows`, of shape `[batches, batch]`."""
        bags, weights = (None if lists is None else lists.take(rows) for lists in (self._bags, self._weights))
        return self._layout.batches(
            take_records(self._records.array, rows), bags, weights, pin_memory=pin_memory
        )

    def read_ahead(self, start: int, stop: int) -> None:
        """Have rows `start` to `stop` fetched from disk in one piece, instead of page by page."""
        for part in (self._records, self._bags, self._weights):
            if part is not None:
                part.read_ahead(start, stop)


class SplitWriter:
    """Writes the files that `Split` reads."""

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self._path = path
        self._layout = layout
        self._totals = dict.fromkeys(layout.bags, 0)
        # A split may have no rows.
        empty = make_bags(np.empty(0, np.int64), np.empty(0, np.int32))
        bags = dict.fromkeys(layout.bags, empty)
        self.write(EncodedRows(np.empty(0, layout.dtype), bags, bags))

    def write(self, rows: EncodedRows) -> None:
        path, layout = self._path, self._layout
        _append(path, rows.records)
        if layout.bags:
            _append_lists(path.with_suffix(".bags"), [rows.bags[feature] for feature in layout.bags])
            for feature in layout.bags:
                self._totals[feature] += int(bag_lengths(rows.bags[feature]).sum())
            path.with_suffix(".totals").write_text(json.dumps(self._totals))
        if layout.weighted:
            _append_lists(path.with_suffix(".weights"), [rows.weights[name] for name in layout.weighted])


class _MappedArray:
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


class _MappedLists:
    """Rows of `width` lists each."""

    def __init__(self, path: Path, width: int, dtype: str) -> None:
        self._width = width
        self._offsets = _MappedArray(Path(f"{path}.offsets"), np.dtype("<i8"))
        self._items = _MappedArray(path, np.dtype(dtype))

    def take(self, rows: np.ndarray) -> PackedLists:
        """`rows` is `[batches, batch]`, and the lists come as `[batches, width, batch]`."""
        lists = rows[:, None] * self._width + np.arange(self._width)[:, None]
        return PackedLists(self._offsets.array, self._items.array).take(lists.ravel())

    def read_ahead(self, start: int, stop: int) -> None:
        first, last, offsets = start * self._width, stop * self._width, self._offsets.array
        self._offsets.read_ahead(first, last)
        self._items.read_ahead(*(offsets.item(at) // self._items.array.itemsize for at in (first, last)))


def _append_lists(path: Path, columns: Sequence[pa.LargeListArray]) -> None:
    by_row = np.arange(len(columns) * len(columns[0])).reshape(len(columns), len(columns[0])).T
    lists = PackedLists.join(columns).take(by_row.ravel())
    offsets = path.stat().st_size + lists.byte_offsets[1:] if path.exists() else lists.byte_offsets
    _append(Path(f"{path}.offsets"), offsets)
    _append(path, lists.items)


def _append(path: Path, array: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(array.data)
