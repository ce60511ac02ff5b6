"""What a run adds to its vocabularies: the report of it, and the training of the row for ids yet to come."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recsys.data.encode.counting import Group, HashCounts, counted_columns
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.records import Column

# By table: some of its rows, and a number of occurrences for each.
RowCounts = dict[str, tuple[np.ndarray, np.ndarray]]


def turnover(encoder: FeatureEncoder) -> dict[str, dict[str, int]]:
    """For each vocabulary, how many ids its latest growth added, kept and forgot."""
    return {
        name: dict(zip(("new", "kept", "forgotten"), growth.totals.tolist(), strict=True))
        for name, growth in encoder.growths.items()
    }


def describe_growth(encoder: FeatureEncoder) -> Iterator[str]:
    """A line for each vocabulary."""
    for name, growth in encoder.growths.items():
        new, kept, forgotten = growth.totals
        yield f"table {name} has {new:,} new ids, {kept:,} kept and {forgotten:,} forgotten"


class ColdStarts:
    """Sends one occurrence of each new id to row 0, which so learns what an id is like that has just come.

    `Growth.cold` says which. This finds the part of the log that it lies in, so that parts are encoded alone.
    """

    def __init__(self, encoder: FeatureEncoder) -> None:
        self._tables = [table for table in encoder.tables if table.name in encoder.growths]
        # By row: the occurrences that are still to pass before that one. Negative if there is none to come.
        self._waits = {
            name: np.append(-1, growth.cold).astype(np.int64) for name, growth in encoder.growths.items()
        }

    def found(self, counts: Mapping[Group, HashCounts]) -> RowCounts:
        """From the counts of a part's training ids. Any thread may call this."""
        found = {}
        for table in self._tables:
            hashes, times = counts[table.columns]
            known = np.flatnonzero((rows := table.rows(hashes)) > 0)
            rows, times = rows.take(known).astype(np.intp), times.take(known).astype(np.int64)
            if (rows[1:] <= rows[:-1]).any():  # They are those of several columns.
                rows, places = np.unique(rows, return_inverse=True)
                times = np.bincount(places, times).astype(np.int64)
            found[table.name] = rows, times
        return found

    def due(self, found: RowCounts) -> RowCounts:
        """Give it each part in order. Returns the rows whose turn comes in it, and how many pass first."""
        due = {}
        for name, (rows, times) in found.items():
            before = self._waits[name].take(rows)
            self._waits[name][rows] = after = before - times
            ends = np.flatnonzero((before >= 0) & (after < 0))
            due[name] = rows[ends], before[ends]
        return due


class PartColdStarts:
    """Those that are `due` in one part."""

    def __init__(self, encoder: FeatureEncoder, due: RowCounts) -> None:
        # By row: its occurrences up to and with the one that is due. Zeros take no memory until they are set.
        left = {
            table.name: np.zeros(table.num_embeddings, np.int32)
            for table in encoder.tables
            if table.name in due
        }
        for name, (rows, waits) in due.items():
            left[name][rows] = waits + 1
        self._left = [
            left.get(table.name) if feature.column in counted_columns(table.columns, encoder.schema) else None
            for feature, table in encoder.features
        ]

    def apply_(self, features: Sequence[Column]) -> None:
        """Give it all training rows of the part, in order."""
        for column, left in zip(features, self._left, strict=True):
            if left is not None:
                column.values[_due_places(column.values, left)] = 0


def _due_places(ids: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Those of `ids` that end their row's wait. All count it down."""
    places = np.flatnonzero((before := left.take(ids)) > 0)
    np.subtract.at(left, rows := ids.take(places), np.int32(1))
    ending = np.flatnonzero(left.take(rows) <= 0)
    ordered = np.sort(rows.take(ending).astype(np.int64) << 32 | places.take(ending))  # By row, then place.
    places, starts = ordered & 2**32 - 1, np.flatnonzero(np.diff(ordered >> 32, prepend=-1) > 0)
    return places[starts + before[places[starts]] - 1]
