"""Signs that rows differ from the training rows: ids that are unknown, and numbers that are missing."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from recsys.data.encode.lookups import Feature, HashedIds, TableLookup, Vocabulary
from recsys.data.encode.records import Column
from recsys.data.errors import DataError

_CHANCE = 0.01  # That so many ids are unknown in rows like the training ones.
FEWEST_CHECKED_ROWS, _MOST_MISSING = 100, 0.9


class UnknownIds:
    """`row_counts` says, by table, how often training looked up each row."""

    def __init__(
        self, features: Sequence[tuple[Feature, TableLookup]], row_counts: Mapping[str, np.ndarray]
    ) -> None:
        self._features, self._row_counts = features, row_counts
        self._shares: dict[str, float] = {}
        self._in_vocabularies = [
            at for at, (_, table) in enumerate(features) if isinstance(table, Vocabulary)
        ]
        self._hashed = {
            at: row_counts[table.name]
            for at, (_, table) in enumerate(features)
            if isinstance(table, HashedIds) and len(row_counts[table.name]) == table.num_embeddings
        }

    def count(self, features: Sequence[Column], *, hashed: bool = True) -> np.ndarray:
        """`[features, 2]`: how many ids of each are unknown, and how many it has; zeros if none can tell.

        Args:
            hashed: Also go by the rows of hashed tables that training never looked up.
        """
        found: list[Any] = [0] * (2 * len(features))
        for at in self._in_vocabularies:
            ids = features[at].values
            found[2 * at : 2 * at + 2] = len(ids) - np.count_nonzero(ids), len(ids)
        for at, counts in self._hashed.items() if hashed else ():
            ids = features[at].values
            found[2 * at : 2 * at + 2] = len(ids) - np.count_nonzero(counts.take(ids)), len(ids)
        return np.array(found, np.int64).reshape(-1, 2)

    def warnings(self, found: np.ndarray) -> dict[str, str]:
        """By column, where most ids are unknown, and far more than usual. `found` has a pair a feature."""
        warnings = {}
        for (feature, table), (unknown, total) in zip(self._features, found.tolist(), strict=True):
            if 2 * unknown <= total:
                continue
            share, usual = unknown / total, self._usual_share(table)
            if usual < min(0.5, share - 0.25):
                # Chernoff's bound, so that a few rows are enough where training had hardly a rare id.
                surprise = sum(
                    n * math.log(n / total / p)
                    for n, p in ((unknown, usual), (total - unknown, 1 - usual))
                    if n
                )
                if math.exp(-surprise) < _CHANCE:
                    warnings[feature.column] = (
                        f"{share:.0%} of the ids in column {feature.column!r} are unknown to the model; "
                        "unless they are new, check that they are written as in the training data"
                    )
        return warnings

    def _usual_share(self, table: TableLookup) -> float:
        """By Good and Turing's estimate: the training ids that have no row, or were seen just once."""
        if table.name not in self._shares:
            counts = self._row_counts[table.name]
            rowless = counts[0] - table.cold_starts if isinstance(table, Vocabulary) else 0
            if len(counts) == table.num_embeddings:
                once = int(np.count_nonzero(counts == 1))
            else:  # The fewest that merged counts allow.
                once = max(2 * len(table.keys) - counts[1], 0)
            self._shares[table.name] = float((rowless + once + 1) / (counts.sum() + 1))
        return self._shares[table.name]


class MissingNumbers:
    """Counts those of encoded rows, where a missing value is exactly 0, as when a job upstream has failed.

    Args:
        columns: The column behind each dense value.
        required: Whether training always had that value.
    """

    def __init__(self, columns: Sequence[str], required: np.ndarray) -> None:
        self._columns, self._required = columns, required
        self._rows, self._zeros = 0, np.zeros(len(columns), np.int64)

    def add(self, dense: np.ndarray) -> None:
        self._rows += len(dense)
        if np.count_nonzero(is_zero := dense == 0):  # Summing by column takes far longer.
            self._zeros += is_zero.sum(0)

    def merge(self, other: "MissingNumbers") -> None:
        self._rows += other._rows
        self._zeros += other._zeros

    def check(self, place: str = "", but: Collection[str] = ()) -> None:
        if self._rows < FEWEST_CHECKED_ROWS:
            return
        for at in np.flatnonzero(self._required & (self._zeros > _MOST_MISSING * self._rows)).tolist():
            if self._columns[at] not in but:
                raise DataError(
                    f"{place}column {self._columns[at]!r} is empty in {self._zeros[at]:,} of {self._rows:,} "
                    "rows, and never was in training; fill it in, or train with it in dataset.ignore"
                )
