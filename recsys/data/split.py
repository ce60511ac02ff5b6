"""The encoded rows of one split, in memory-mapped files.

One file holds the records. Beside it, each bag feature has a file of offsets, one of table rows and
perhaps one of weights.
"""

import mmap
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.data.bags import bag_lengths, bag_values
from recsys.data.batch import Batch
from recsys.data.records import EncodedRows, RecordLayout


class Split:
    """Training, validation or test rows. The operating system decides how many stay in memory.

    Attributes:
        max_ids_per_row: No row has more ids than this over all its features, so `n` rows always fit in a
            buffer of `n * max_ids_per_row`.
        bag_sizes: The mean number of ids in a row, by feature.
    """

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self._layout = layout
        self._records = _MappedArray(path, layout.dtype)
        self._bag_files: list[tuple[_MappedArray, _MappedArray]] = []
        self.bag_sizes = dict.fromkeys(layout.features, 1.0)
        bags, weights = {}, {}
        for index, feature in enumerate(layout.bags):
            offsets = _MappedArray(_bag_path(path, index, "offsets"), np.dtype("<i8"))
            bags[feature] = self._map_lists(offsets, _bag_path(path, index, "values"), "<i4")
            if feature in layout.weighted:
                weights[feature] = self._map_lists(offsets, _bag_path(path, index, "weights"), "<f4")
            self.bag_sizes[feature] = int(offsets.array[-1]) / len(self)
        self._rows = EncodedRows(self._records.array, bags, weights)
        most_in_bags = int(path.with_suffix(".longest").read_text()) if layout.bags else 0
        self.max_ids_per_row = len(layout.singles) + most_in_bags

    def __len__(self) -> int:
        return len(self._records.array)

    def read(self, rows: np.ndarray, *, pin_memory: bool = False) -> list[Batch]:
        """The batches with the row numbers in `rows`, of shape `[batches, batch]`."""
        return self._layout.batches(self._rows.take(rows.ravel()), len(rows), pin_memory=pin_memory)

    def read_ahead(self, start: int, stop: int) -> None:
        """Have rows `start` to `stop` fetched from disk in one piece, instead of page by page."""
        self._records.read_ahead(start, stop)
        for offsets, items in self._bag_files:
            offsets.read_ahead(start, stop)
            items.read_ahead(int(offsets.array[start]), int(offsets.array[stop]))

    def _map_lists(self, offsets: "_MappedArray", path: Path, dtype: str) -> pa.LargeListArray:
        items = _MappedArray(path, np.dtype(dtype))
        self._bag_files.append((offsets, items))
        return pa.LargeListArray.from_arrays(offsets.array, items.array)


class SplitWriter:
    """Writes the files that `Split` reads."""

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self._path = path
        self._layout = layout
        self._ids_written = dict.fromkeys(layout.bags, 0)
        self._longest = 0
        for index in range(len(layout.bags)):
            self._append(_bag_path(path, index, "offsets"), np.zeros(1, np.int64))

    def write(self, rows: EncodedRows) -> None:
        self._append(self._path, rows.records)
        ids_per_row = np.zeros(len(rows), np.int64)
        for index, feature in enumerate(self._layout.bags):
            lengths, values = bag_lengths(rows.bags[feature]), bag_values(rows.bags[feature])
            self._append(
                _bag_path(self._path, index, "offsets"), self._ids_written[feature] + lengths.cumsum()
            )
            self._append(_bag_path(self._path, index, "values"), values)
            if feature in rows.weights:
                self._append(_bag_path(self._path, index, "weights"), bag_values(rows.weights[feature]))
            self._ids_written[feature] += len(values)
            ids_per_row += lengths
        self._longest = int(ids_per_row.max(initial=self._longest))
        if self._layout.bags:
            self._path.with_suffix(".longest").write_text(str(self._longest))

    def _append(self, path: Path, array: np.ndarray) -> None:
        # Opened each time, as hundreds of list columns would pass the limit on open files.
        with path.open("ab") as file:
            file.write(array.data)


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


def _bag_path(records: Path, index: int, part: str) -> Path:
    return records.with_suffix(f".bag{index}.{part}")
