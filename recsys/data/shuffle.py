"""Seeded row orders that need little memory however many rows there are."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

BLOCK_ROWS = 2048
WINDOW_BLOCKS = 512


def permutation(size: int, *key: int) -> np.ndarray:
    """A random order of `range(size)` that depends on `key` alone.

    NumPy keeps a bit generator's output the same across releases, but not `Generator.permutation`'s,
    and a resumed run must see the order it started with.
    """
    index_mask = np.uint64((1 << size.bit_length()) - 1)
    draws = np.random.PCG64([part % 2**64 for part in key]).random_raw(size)
    draws &= ~index_mask
    draws |= np.arange(size, dtype=np.uint64)
    draws.sort()
    draws &= index_mask
    return draws.view(np.int64)


class ShuffledOrder:
    """One epoch's order of rows, which can be entered at any position, from any thread.

    Blocks of neighbouring rows are dealt at random into windows, and each window is shuffled row by row.
    So the disk is read in large pieces, and only a window or two need be in memory. Rows that fit in one
    window are shuffled uniformly.

    Args:
        read_ahead: Told the start and stop of each block, one window ahead of the reading where it can be.
    """

    def __init__(self, rows: int, *, seed: int, epoch: int, read_ahead: Callable[[int, int], None]) -> None:
        block_starts = permutation(-(-rows // BLOCK_ROWS), seed, epoch, 0) * BLOCK_ROWS
        windows = np.array_split(block_starts, -(-len(block_starts) // WINDOW_BLOCKS))
        sizes = [np.minimum(rows - starts, BLOCK_ROWS).sum() for starts in windows]
        self._bounds = np.cumsum([0, *sizes])
        self._lock = threading.Lock()
        self._windows: dict[int, Future[np.ndarray]] = {}
        # Its thread ends when this order is dropped.
        self._shuffler = ThreadPoolExecutor(1, thread_name_prefix="recsys-shuffle")

        def window_rows(window: int) -> np.ndarray:
            starts = np.sort(windows[window])
            for start in starts.tolist():
                read_ahead(start, min(start + BLOCK_ROWS, rows))
            # Sorting put the one short block last, so the rows that do not exist are past `sizes[window]`.
            places = permutation(int(sizes[window]), seed, epoch, window + 1)
            places += (starts - np.arange(len(starts)) * BLOCK_ROWS).take(places // BLOCK_ROWS)
            return places

        self._window_rows = window_rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The row numbers at positions `start` to `stop` of the epoch."""
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        pieces = []
        for window in range(first, last + 1):
            before = self._bounds[window]
            pieces.append(self._window(window).result()[max(start - before, 0) : stop - before])
        return np.concatenate(pieces)

    def _window(self, window: int) -> Future[np.ndarray]:
        """Also starts on the next one, for which every reader would otherwise wait at once."""
        with self._lock:
            for wanted in range(window, min(window + 2, len(self._bounds) - 1)):
                if wanted not in self._windows:
                    self._windows[wanted] = self._shuffler.submit(self._window_rows, wanted)
            # A slower thread may still ask for the one before.
            self._windows = {kept: rows for kept, rows in self._windows.items() if kept >= window - 1}
            return self._windows[window]
