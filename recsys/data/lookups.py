"""The ways in which a raw column picks rows of an embedding table."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from recsys.data.columns import read_ids, read_numbers
from recsys.data.hashing import hash_text


@dataclass(frozen=True, eq=False)
class TableLookup(ABC):
    """An embedding table, and how raw values find their rows in it.

    Attributes:
        features: The features that share the table.
        columns: The raw column behind each feature.
        keys: The sorted values that were fitted; each kind says what they are.
    """

    kind: ClassVar[str]

    name: str
    num_embeddings: int
    features: tuple[str, ...]
    columns: tuple[str, ...]
    keys: np.ndarray

    @abstractmethod
    def rows(self, table: pa.Table, column: str) -> np.ndarray:
        """The embedding row for each value in `column`."""


class Vocabulary(TableLookup):
    """Row 0 is for unknown ids, and row `i + 1` for the id whose hash is `keys[i]`.

    Hashes stand in for the ids so that a lookup needs no index built first, and no memory for text.
    """

    kind = "vocabulary"

    def rows(self, table: pa.Table, column: str) -> np.ndarray:
        ids = read_ids(table, column)
        if len(self.keys) == 0:
            return np.zeros(len(ids), np.int32)
        hashes = hash_text(ids.dictionary)
        rows = self.keys.searchsorted(hashes, side="right")
        return np.where(self.keys[rows - 1] == hashes, rows, 0).astype(np.int32).take(ids.indices.to_numpy())


class HashedIds(TableLookup):
    """The row is the id's hash modulo the size of the table. There are no keys."""

    kind = "hash"

    def rows(self, table: pa.Table, column: str) -> np.ndarray:
        ids = read_ids(table, column)
        rows = hash_text(ids.dictionary) % np.uint64(self.num_embeddings)
        return rows.astype(np.int32).take(ids.indices.to_numpy())


class Buckets(TableLookup):
    """Row 0 is for missing numbers, row `i + 1` for those up to `keys[i]`, and the last for the rest."""

    kind = "buckets"

    def rows(self, table: pa.Table, column: str) -> np.ndarray:
        numbers = read_numbers(table, column)
        return np.where(np.isnan(numbers), 0, self.keys.searchsorted(numbers) + 1)
