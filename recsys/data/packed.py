"""Many lists of four-byte items in one array, reordered with one copy for each list."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.bags import bag_lengths, bag_values

ITEM_BYTES = 4


@dataclass(frozen=True)
class PackedLists:
    """List `i` is `items[byte_offsets[i] // 4 : byte_offsets[i + 1] // 4]`. The offsets are int64, from 0."""

    byte_offsets: np.ndarray
    items: np.ndarray

    @classmethod
    def join(cls, columns: Sequence[pa.LargeListArray]) -> Self:
        """The lists of the first column, then those of the second, and so on."""
        lengths = np.concatenate([[0], *map(bag_lengths, columns)], dtype=np.int64)
        return cls(lengths.cumsum() * ITEM_BYTES, np.concatenate([bag_values(lists) for lists in columns]))

    def take(self, lists: np.ndarray) -> Self:
        """Runs without the GIL. Arrow copies a byte string whole, but a list item by item."""
        buffers = [None, pa.py_buffer(self.byte_offsets), pa.py_buffer(self.items)]
        strings = pa.Array.from_buffers(pa.large_binary(), len(self.byte_offsets) - 1, buffers)
        _, offsets, items = pc.take(strings, lists).buffers()
        byte_offsets = np.frombuffer(offsets, np.int64, len(lists) + 1)
        return type(self)(
            byte_offsets, np.frombuffer(items, self.items.dtype, byte_offsets[-1] // ITEM_BYTES)
        )

    def cut(self, size: int) -> list[np.ndarray]:
        """The items of each run of `size` lists."""
        bounds = (self.byte_offsets[::size] // ITEM_BYTES).tolist()
        return [self.items[start:stop] for start, stop in pairwise(bounds)]
