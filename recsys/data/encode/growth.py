"""What a run adds to its vocabularies: the report of it, and the training of the row for ids yet to come."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recsys.data.encode.counting import HashCounts, counted_columns
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.records import Column

Due = dict[
    str, tuple[np.ndarray, np.ndarray]
]  # By table: rows, and how many of their occurrences pass first.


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

    def due(self, counts: Mapping[tuple[str, ...], HashCounts]) -> Due:
        """Give it each part in order, as the counts of its training ids, by the columns of their table."""
        due = {}
        for table in self._tables:
            (hashes, times), waits = counts[table.columns], self._waits[table.name]
            rows = table.rows(hashes).astype(np.intp)
            before = waits.take(rows)
            np.subtract.at(waits, rows, times.astype(np.int64))
            ends = (before >= 0) & (waits.take(rows) < 0)
            due[table.name] = rows[ends], before[ends]
        return due


class PartColdStarts:
    """Those that are `due` in one part."""

    def __init__(self, encoder: FeatureEncoder, due: Due) -> None:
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
    places = np.flatnonzero(left.take(ids) > 0)
    places = places[ids[places].argsort(kind="stable")]
    starts = np.flatnonzero(np.diff(ids[places], prepend=-1))
    rows, counts = ids[places[starts]], np.diff(starts, append=len(places))
    waits = left[rows]
    left[rows] -= counts
    return places[(starts + waits - 1)[waits <= counts]]
