"""Deal parsed rows into training, validation and test splits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from recsys.config.dataset import DatasetSettings
from recsys.data.errors import DataError
from recsys.data.hashing import permutation

SPLITS = ("train", "valid", "test")
TRAIN = 0
CHUNK_ROWS = 65_536  # Random splits are drawn chunk by chunk, so changing this changes them.
# Rows are worked on in smaller pieces, whose columns stay in the processor's cache.
_PIECE_ROWS = 16_384


def stage(chunks: Iterator[pa.Table], path: Path) -> pa.Table:
    """Write `chunks`, of which there is at least one, to `path` and map them, so that text is parsed once."""
    first = next(chunks)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(chunk)
    return pa.ipc.open_stream(pa.memory_map(str(path))).read_all()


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

    Attributes:
        sizes: The number of rows in each split.
    """

    def __init__(self, parts: Mapping[str, pa.Table], config: DatasetSettings) -> None:
        self._parts = parts
        self._seed = config.seed if config.split == "random" else None
        total = len(parts["train"])
        valid, test = (
            0 if name in parts else max(round(total * fraction), 1)
            for name, fraction in (("valid", config.valid_fraction), ("test", config.test_fraction))
        )
        if total - valid - test < 1:
            raise DataError(
                f"too few rows: of {total}, none is left to train on after {valid} for validation "
                f"(dataset.valid_fraction) and {test} for testing (dataset.test_fraction)"
            )
        self._shares = (total - valid - test, valid, test)
        self.sizes = {
            name: share or len(parts[name]) for name, share in zip(SPLITS, self._shares, strict=True)
        }

    def chunks(self, part: str) -> Iterator[Chunk]:
        """The rows of one of the parts, in their original order."""
        rows = self._parts[part]
        # What is still to be dealt to the first split, and to the first two.
        owed = np.cumsum(self._shares[:2])
        for start in range(0, len(rows), CHUNK_ROWS):
            table = rows[start : start + CHUNK_ROWS]
            size = len(table)
            if part != "train":
                splits = np.full(size, SPLITS.index(part))
            elif self._seed is None:
                splits = owed.searchsorted(np.arange(start, start + size), side="right")
            else:
                dealt = owed * size // (len(rows) - start)
                owed -= dealt
                splits = dealt.searchsorted(permutation(size, self._seed, start, 1), side="right")
            for first in range(0, size, _PIECE_ROWS):
                yield Chunk(table.slice(first, _PIECE_ROWS), splits[first : first + _PIECE_ROWS])
