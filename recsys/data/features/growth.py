"""Vocabularies that take in new ids from run to run, and forget unused ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import bag_lengths, make_bags
from recsys.data.features.encoder import FeatureEncoder
from recsys.data.features.fitting import HashCounts, IdCounter, Share, count_ids
from recsys.data.features.lookups import Growth, Vocabulary
from recsys.data.features.records import EncodedRows
from recsys.data.prefetch import map_ahead


def grow_encoder(
    encoder: FeatureEncoder, chunks: Iterable[Share], config: DatasetSettings, *, is_first: bool
) -> FeatureEncoder:
    """With the ids of these training rows, none of which is counted yet. In a first run they are all new."""
    counters = {table: IdCounter() for table in encoder.tables if isinstance(table, Vocabulary)}

    def count(share: Share) -> list[HashCounts]:
        return [count_ids(share, table.columns, encoder.schema) for table in counters]

    for found in map_ahead(count, chunks):
        for counter, own in zip(counters.values(), found, strict=True):
            counter.add(own)
    tables = list(encoder.tables)
    for at, table in enumerate(tables):
        if isinstance(table, Vocabulary):
            earlier = replace(table, keys=table.keys[:0]) if is_first else table
            tables[at] = _grown(earlier, *counters.pop(table).merged(), config)
    return encoder.replaced(tables=tables, row_counts=None)


def _grown(
    earlier: Vocabulary, hashes: np.ndarray, counts: np.ndarray, config: DatasetSettings
) -> Vocabulary:
    rows = earlier.rows(hashes)
    idle = np.ones(len(earlier.keys), np.int32) + (0 if earlier.growth is None else earlier.growth.idle)
    idle[rows[rows > 0] - 1] = 0
    kept = idle < (config.forget_after or np.inf)
    is_new = (rows == 0) & (counts >= config.min_count)
    new, counts = hashes[is_new], counts[is_new].astype(np.uint64)
    # Drawn by the hash, since in a file that is sorted by label the first occurrences would all be alike.
    cold = np.where(counts > 1, (new % np.minimum(counts, 2**31)).astype(np.int32), -1)

    keys = np.concatenate([earlier.keys[kept], new])
    order, old = keys.argsort(kind="stable"), int(kept.sum())
    growth = Growth(
        idle=np.pad(idle[kept], (0, len(new)))[order],
        cold=np.pad(cold, (old, 0), constant_values=-1)[order],
        totals=np.array([len(new), old, len(kept) - old], np.int64),
    )
    return replace(earlier, num_embeddings=len(keys) + 1, keys=keys[order], growth=growth)


def turnover(encoder: FeatureEncoder) -> dict[str, dict[str, int]]:
    """For each vocabulary, how many ids its latest growth added, kept and forgot."""
    return {
        name: dict(zip(("new", "kept", "forgotten"), growth.totals.tolist(), strict=True))
        for name, growth in encoder.growths.items()
    }


def describe_growth(encoder: FeatureEncoder, earlier: FeatureEncoder) -> Iterator[str]:
    """A line for each vocabulary."""
    for name, growth in encoder.growths.items():
        new, kept, forgotten = growth.totals
        yield f"table {name} has {new:,} new ids, {kept:,} kept and {forgotten:,} forgotten"
        if new and not earlier.row_counts(name)[0]:
            yield f"no run has trained the cold row of {name} yet; a first run with dataset.grow=true does"


class ColdStarts:
    """Sends one occurrence of each new id to row 0, which so learns what an id is like that has just come."""

    def __init__(self, encoder: FeatureEncoder) -> None:
        self._encoder = encoder
        self._columns = {*encoder.schema.features} - {name for name, _ in encoder.schema.sequences}
        # By row: the occurrences that are still to pass before that one. Negative if there is none to come.
        self._waits = {
            name: np.pad(growth.cold, (1, 0), constant_values=-1) for name, growth in encoder.growths.items()
        }

    def apply(self, rows: EncodedRows) -> EncodedRows:
        """Give it all training rows, in order."""
        rows = replace(rows, records=rows.records.copy())
        bags = dict(rows.bags)
        for feature, table, ids in self._encoder.looked_up(rows):
            if table.name in self._waits and feature.column in self._columns:
                left = np.where(_are_due(ids, self._waits[table.name]), 0, ids)
                if feature.name in bags:
                    bags[feature.name] = make_bags(bag_lengths(bags[feature.name]), left)
                else:
                    ids[:] = left
        return replace(rows, bags=bags)


def _are_due(ids: np.ndarray, waits: np.ndarray) -> np.ndarray:
    """Which of `ids` end their row's wait. The others count it down."""
    places = np.flatnonzero(waits[ids] >= 0)
    places = places[ids[places].argsort(kind="stable")]
    rows, starts, counts = np.unique(ids[places], return_index=True, return_counts=True)
    due = np.zeros(len(ids), bool)
    due[places[(starts + waits[rows])[waits[rows] < counts]]] = True
    waits[rows] -= counts
    return due
