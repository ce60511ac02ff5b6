"""Seeded row orders that need little memory however many rows there are."""

import threading
from collections.abc import Callable
from functools import lru_cache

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
        read_ahead: Told the start and stop of each block when its window is first needed.
    """

    def __init__(self, rows: int, *, seed: int, epoch: int, read_ahead: Callable[[int, int], None]) -> None:
        block_starts = permutation(-(-rows // BLOCK_ROWS), seed, epoch, 0) * BLOCK_ROWS
        windows = np.array_split(block_starts, -(-len(block_starts) // WINDOW_BLOCKS))
        sizes = [np.minimum(rows - starts, BLOCK_ROWS).sum() for starts in windows]
        self._bounds = np.cumsum([0, *sizes])
        self._lock = threading.Lock()

        @lru_cache(maxsize=2)
        def window_rows(window: int) -> np.ndarray:
            starts = np.sort(windows[window])
            for start in starts.tolist():
                read_ahead(start, min(start + BLOCK_ROWS, rows))
            # Sorting put the one short block last, so the rows that do not exist are past `sizes[window]`.
            members = (starts[:, None] + np.arange(BLOCK_ROWS)).ravel()
            return members[permutation(int(sizes[window]), seed, epoch, window + 1)]

        self._window_rows = window_rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The row numbers at positions `start` to `stop` of the epoch."""
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        pieces = []
        with self._lock:
            for window in range(first, last + 1):
                before = self._bounds[window]
                pieces.append(self._window_rows(window)[max(start - before, 0) : stop - before])
        return np.concatenate(pieces)
