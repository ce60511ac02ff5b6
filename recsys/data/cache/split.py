"""Deal parsed rows into splits, and keep each split's encoded rows in memory-mapped files.

One file holds the records. Another holds the bags, row by row so that a shuffled row is one more read, and
a third their offsets. Weights are stored like bags.
"""

import json
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import PackedLists, bag_lengths, make_bags, permutation
from recsys.data.batch import Batch
from recsys.data.errors import DataError
from recsys.data.features.parsing import TIME
from recsys.data.features.records import EncodedRows, RecordLayout, take_records
from recsys.engine import connect

SPLITS = ("train", "valid", "test")
TRAIN = 0
Shares = tuple[int, int, int]
CHUNK_ROWS = 65_536  # Random splits are drawn chunk by chunk, so changing this changes them.
# Rows are worked on in smaller pieces, whose columns stay in the processor's cache.
_PIECE_ROWS = 16_384
_PIECE_BYTES = 1 << 28


@dataclass(frozen=True)
class Chunk:
    """Parsed rows, and for each the position of its split in `SPLITS`."""

    table: pa.Table
    splits: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    def rows_of(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)


class Partition:
    """A split with files of its own takes those. The others share the rows of `parts["train"]`.

    Args:
        folder: Where a split by time may sort.

    Attributes:
        sizes: The number of rows in each split.
    """

    def __init__(self, parts: Mapping[str, pa.Table], config: DatasetSettings, folder: Path) -> None:
        self._parts = parts
        self._seed = config.seed if config.split == "random" else None
        self._order = np.array([0, 2, 1] if config.test_first else [0, 1, 2])
        total = len(parts["train"])
        valid, test = (
            0 if name in parts or not fraction else max(round(total * fraction), 1)
            for name, fraction in (("valid", config.valid_fraction), ("test", config.test_fraction))
        )
        if total - valid - test < 1:
            raise DataError(
                f"too few rows: of {total}, none is left to train on after {valid} for validation "
                f"(dataset.valid_fraction) and {test} for testing (dataset.test_fraction)"
            )
        self._shares = (total - valid - test, valid, test)
        self._last_times = None
        if config.split == "time":
            self._last_times, self._shares = _cut_by_time(parts["train"], self._shares, folder)
        self.sizes = {
            name: share or len(parts.get(name, ())) for name, share in zip(SPLITS, self._shares, strict=True)
        }

    def chunks(self, part: str, max_rows: int = _PIECE_ROWS) -> Iterator[Chunk]:
        """The rows of one of the parts, in their original order."""
        rows = self._parts[part]
        # What is still to be dealt to the first split, and to the first two.
        owed = np.cumsum(np.take(self._shares, self._order[:2]))
        for start in range(0, len(rows), CHUNK_ROWS):
            table = rows[start : start + CHUNK_ROWS]
            size = len(table)
            if part != "train":
                splits = np.full(size, SPLITS.index(part))
            elif self._last_times is not None:
                splits = self._last_times.searchsorted(table[TIME].to_numpy())
            elif self._seed is None:
                splits = self._order[owed.searchsorted(np.arange(start, start + size), side="right")]
            else:
                dealt = owed * size // (len(rows) - start)
                owed -= dealt
                splits = dealt.searchsorted(permutation(size, self._seed, start, 1), side="right")
            step = min(max_rows, _PIECE_ROWS, _PIECE_BYTES * size // table.nbytes + 1)
            for first in range(0, size, step):
                yield Chunk(table.slice(first, step), splits[first : first + step])


def _cut_by_time(rows: pa.Table, shares: Shares, folder: Path) -> tuple[np.ndarray, Shares]:
    """The last times of the first two splits, and the shares nearest to `shares` that part no equal times."""
    with connect(folder) as engine, (folder / "times").open("wb") as file:
        engine.register("log", pa.table({"time": rows[TIME]}).to_reader())
        for batch in engine.sql("FROM log ORDER BY time").to_arrow_reader():
            file.write(batch["time"].to_numpy().data)
    times = np.memmap(folder / "times", np.int64, "r")

    def next_cut(cut: int) -> int:
        return int(times.searchsorted(times[cut], side="right")) if cut < len(times) else cut

    cuts = [len(times)]
    for split in (2, 1):
        # Each split that is to have rows keeps a time of its own.
        least = next_cut(next_cut(0)) if split == 2 and shares[1] else next_cut(0)
        most = int(times.searchsorted(times[cuts[0] - 1])) if shares[split] else cuts[0]
        if least > most:
            raise DataError(
                "dataset.time has too few distinct values for dataset.split=time, which keeps equal "
                "times together; give held-out rows as dataset.valid_path and dataset.test_path"
            )
        wanted = min(max(sum(shares[:split]), least), most) if shares[split] else most
        around = (int(times.searchsorted(times[wanted - 1])), next_cut(wanted - 1))
        cuts.insert(0, min((cut for cut in around if cut >= least), key=lambda cut: abs(cut - wanted)))
    first, second, total = cuts
    return np.array(times[[first - 1, second - 1]]), (first, second - first, total - second)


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
