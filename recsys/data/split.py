"""The encoded rows of one split, read from a memory-mapped file."""

import mmap
from pathlib import Path

import numpy as np

from recsys.data.batch import Batch
from recsys.data.records import RecordLayout


class Split:
    """Training, validation or test rows. The operating system decides how many stay in memory."""

    def __init__(self, path: Path, layout: RecordLayout) -> None:
        self._layout = layout
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # As plain bytes, since NumPy gathers those with one copy per row and without the GIL.
        self._rows = np.frombuffer(self._mapping, np.uint8).reshape(-1, layout.dtype.itemsize)

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: np.ndarray, *, pin_memory: bool = False) -> list[Batch]:
        """The batches with the row numbers in `rows`, of shape `[batches, batch]`."""
        records = self._rows.take(rows, axis=0).view(self._layout.dtype)[..., 0]
        return self._layout.batches(records, pin_memory=pin_memory)

    def read_ahead(self, start: int, stop: int) -> None:
        """Have rows `start` to `stop` fetched from disk in one piece, instead of page by page."""
        if hasattr(mmap, "MADV_WILLNEED"):  # Windows has no madvise.
            row_bytes = self._rows.shape[1]
            first_byte = start * row_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_WILLNEED, first_byte, stop * row_bytes - first_byte)
