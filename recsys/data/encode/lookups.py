"""How id hashes and numbers find their rows in an embedding table."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any, ClassVar, NamedTuple

import numpy as np

_MOST_COMPARED_EDGES = 100  # Up to here, comparing with every edge is faster than a binary search.
_MOST_SEARCHED_IDS = 16  # For more, a vocabulary's index is worth its further calls of NumPy.


@dataclass(frozen=True)
class Feature:
    """One input of a table, and the raw column behind it."""

    name: str
    column: str


@dataclass(frozen=True, eq=False)
class TableLookup(ABC):
    """An embedding table, and how values find their rows in it.

    Attributes:
        members: The features that share the table.
        keys: The sorted values that were fitted; each kind says what they are.
    """

    kind: ClassVar[str]

    name: str
    num_embeddings: int
    members: tuple[Feature, ...]
    keys: np.ndarray

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.members)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(feature.column for feature in self.members)

    @abstractmethod
    def rows(self, values: np.ndarray) -> np.ndarray:
        """The embedding row, as int32, for each id hash or number."""

    def counted(self, rows: np.ndarray) -> np.ndarray:
        """Where the uses of these `rows` are counted."""
        return rows


class Growth(NamedTuple):
    """What the latest run with `dataset.grow` did to a vocabulary."""

    idle: np.ndarray  # for each key, the runs since training saw it
    cold: np.ndarray  # for each key, which of its occurrences in training read row 0, or -1
    totals: np.ndarray  # of new, kept and forgotten keys


@dataclass(frozen=True, eq=False)
class Vocabulary(TableLookup):
    """Row 0 is for unknown ids, and row `i + 1` for the id whose hash is `keys[i]`.

    Hashes stand in for the ids so that a lookup is vectorised, and needs no memory for text.
    """

    kind = "vocabulary"

    growth: Growth | None = None

    @property
    def cold_starts(self) -> int:
        """The lookups of known ids that the latest run sent to row 0."""
        return 0 if self.growth is None else int(np.count_nonzero(self.growth.cold >= 0))

    def rows(self, values: np.ndarray) -> np.ndarray:
        if len(self.keys) == 0 or len(values) == 0:
            return np.zeros(len(values), np.int32)
        if len(values) == 1:  # As in a request, where the number of NumPy's calls is all that counts.
            row = self.keys.searchsorted(values, "right").item()
            return np.array([row if self.keys.item(row - 1) == values.item() else 0], np.int32)
        if len(values) <= _MOST_SEARCHED_IDS:
            return self._search(values).astype(np.int32)
        shift = np.uint64(65 - len(self.index).bit_length())
        rows = self.index.take((values >> shift).view(np.int64), mode="wrap")  # That mode checks least.
        wrong = np.flatnonzero((self.keys.take(rows - 1, mode="wrap") != values) & (rows > 0))
        rows[wrong] = self._search(values[wrong])
        return rows

    def _search(self, values: np.ndarray) -> np.ndarray:
        found = self.keys.searchsorted(values, "right")
        return found * (self.keys[found - 1] == values)

    @cached_property
    def index(self) -> np.ndarray:
        """For each value of a hash's top bits, the row of one key that has them, or 0.

        Hashes are uniform, so that guess spares most ids the binary search.
        """
        needed = len(self.keys).bit_length()
        bits = max(min(needed + 6, 20), needed + 1)
        shift, guesses = np.uint64(64 - bits), np.zeros(1 << bits, np.int32)
        guesses[(self.keys >> shift).view(np.int64)] = np.arange(1, len(self.keys) + 1, dtype=np.int32)
        return guesses


class HashedIds(TableLookup):
    """The row is the id's hash modulo the size of the table. There are no keys."""

    kind = "hash"

    def rows(self, values: np.ndarray) -> np.ndarray:
        return _remainders(values, self.num_embeddings)


class RawIds(TableLookup):
    """The table takes the hash itself, as int64, and has rows for `num_embeddings` of them at a time."""

    kind = "raw"

    def rows(self, values: np.ndarray) -> np.ndarray:
        return values.view(np.int64)

    def counted(self, rows: np.ndarray) -> np.ndarray:
        """Ids may share a count, which is then an upper bound for each."""
        return _remainders(rows.view(np.uint64), self.num_embeddings)


class Buckets(TableLookup):
    """Row 0 is for missing numbers, row `i + 1` for those up to `keys[i]`, and the last for the rest."""

    kind = "buckets"

    def rows(self, values: np.ndarray) -> np.ndarray:
        if len(values) == 1:
            return np.array(
                [0 if isnan(values.item()) else self.keys.searchsorted(values).item() + 1], np.int32
            )
        if len(self.keys) > _MOST_COMPARED_EDGES:
            below = self.keys.searchsorted(values)
        else:
            below = (values > self.keys[:, None]).sum(0, dtype=np.uint8)
        return (below.astype(np.int32) + 1) * ~np.isnan(values)


def _remainders(hashes: np.ndarray, divisor: int) -> np.ndarray:
    size = np.uint64(divisor)
    # NumPy vectorises division by a scalar, but not the remainder.
    return (hashes - hashes // size * size).astype(np.int32)


LOOKUPS: dict[str, Any] = {lookup.kind: lookup for lookup in (Vocabulary, HashedIds, RawIds, Buckets)}
