"""Deal raw rows into training, validation and test splits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from recsys.data.config import DatasetConfig
from recsys.data.errors import DataError
from recsys.data.shuffle import permutation

if TYPE_CHECKING:
    from datasets import Dataset

SPLITS = ("train", "valid", "test")
CHUNK_ROWS = 65_536  # Random splits are drawn chunk by chunk, so changing this changes them.


def stage(chunks: Iterable[pa.Table], path: Path) -> "Dataset":
    """Write `chunks`, of which there is at least one, to `path` and map them, so that text is parsed once."""
    from datasets import Dataset  # Slow to import, and a warm cache does without it.

    remaining = iter(chunks)
    first = next(remaining)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        writer.write_table(first)
        for chunk in remaining:
            writer.write_table(chunk)
    return Dataset.from_file(str(path))


@dataclass(frozen=True)
class RawSplit:
    """The rows of `dataset` whose place in the dealing order is in `places`.

    With no seed the order is that of the dataset. With one, each chunk gives its share at random.
    """

    dataset: "Dataset"
    places: range
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.places)

    def chunks(self) -> Iterator[pa.Table]:
        """The rows in their original order. No chunk is empty."""
        dataset = self.dataset.with_format("arrow")
        if self.seed is None:
            for start in self.places[::CHUNK_ROWS]:
                yield dataset[start : min(start + CHUNK_ROWS, self.places.stop)]
            return
        # What is still to be dealt, to the splits before this one and to those up to and including it.
        low, high, total = self.places.start, self.places.stop, len(dataset)
        for start in range(0, total, CHUNK_ROWS):
            size = min(CHUNK_ROWS, total - start)
            first, last = low * size // (total - start), high * size // (total - start)
            low, high = low - first, high - last
            if first < last:
                places = permutation(size, self.seed, start, 1)
                yield dataset[start : start + size].filter(np.logical_and(first <= places, places < last))


def partition(rows: "Dataset", test_rows: "Dataset | None", config: DatasetConfig) -> dict[str, RawSplit]:
    """With `test_rows`, only validation rows are taken out of `rows`."""
    total = len(rows)
    valid = max(round(total * config.valid_fraction), 1)
    test = max(round(total * config.test_fraction), 1) if test_rows is None else 0
    train = total - valid - test
    if train < 1:
        raise DataError(
            f"too few rows: of {total}, none is left to train on after {valid} for validation "
            f"(dataset.valid_fraction) and {test} for testing (dataset.test_fraction)"
        )
    seed = config.seed if config.split == "random" else None
    return {
        "train": RawSplit(rows, range(train), seed),
        "valid": RawSplit(rows, range(train, train + valid), seed),
        "test": RawSplit(rows, range(train + valid, total), seed)
        if test_rows is None
        else RawSplit(test_rows, range(len(test_rows))),
    }
