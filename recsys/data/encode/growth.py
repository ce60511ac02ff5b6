"""What a run adds to its vocabularies: the report of it, and the training of the row for ids yet to come."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recsys.data.arrays import bag_lengths, make_bags
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.fitting import counted_columns
from recsys.data.encode.records import EncodedRows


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
    """Sends one occurrence of each new id to row 0, which so learns what an id is like that has just come."""

    def __init__(self, encoder: FeatureEncoder) -> None:
        self._encoder = encoder
        self._columns = {
            name for table in encoder.tables for name in counted_columns(table.columns, encoder.schema)
        }
        # By row: the occurrences that are still to pass before that one. Negative if there is none to come.
        self._waits = {
            name: np.append(-1, growth.cold).astype(np.int64) for name, growth in encoder.growths.items()
        }

    def apply(self, rows: EncodedRows) -> EncodedRows:
        """Give it all training rows, in order. It changes their records in place."""
        bags = dict(rows.bags)
        for feature, table, ids in self._encoder.looked_up(rows):
            if table.name in self._waits and feature.column in self._columns:
                due = _due_places(ids, self._waits[table.name])
                if feature.name in bags:
                    (ids := ids.copy())[due] = 0
                    bags[feature.name] = make_bags(bag_lengths(bags[feature.name]), ids)
                else:
                    ids[due] = 0
        return replace(rows, bags=bags)


def _due_places(ids: np.ndarray, waits: np.ndarray) -> np.ndarray:
    """Those of `ids` that end their row's wait. All count it down."""
    ids = ids.astype(np.intp)
    before = waits.take(ids)
    np.subtract.at(waits, ids, 1)
    # Few waits end in one piece, so only their ids are sorted.
    places = np.flatnonzero((before >= 0) & (waits.take(ids) < 0))
    places = places[ids[places].argsort(kind="stable")]
    starts = np.flatnonzero(np.diff(ids[places], prepend=-1))
    return places[starts + before[places[starts]]]
