"""Fit a feature encoder in one pass over the training rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from recsys.data.columns import Schema, read_ids, read_numbers
from recsys.data.config import DatasetConfig
from recsys.data.encoder import FeatureEncoder, signed_log
from recsys.data.hashing import hash_text
from recsys.data.lookups import Buckets, HashedIds, TableLookup, Vocabulary
from recsys.data.prefetch import map_ahead
from recsys.data.shuffle import permutation

_SAMPLE_ROWS = 500_000  # Means and quantiles come from a sample, so that memory is bounded.

HashCounts = tuple[np.ndarray, np.ndarray]


def fit_encoder(
    chunks: Iterable[pa.Table], rows: int, schema: Schema, config: DatasetConfig
) -> FeatureEncoder:
    """Fit on `chunks`, which hold `rows` rows in all. The encoder's row counts start at zero."""
    counters = {column: _IdCounter() for column in schema.categorical if config.encoding == "vocabulary"}

    def summarize(numbered: tuple[int, pa.Table]) -> tuple[list[np.ndarray], list[HashCounts]]:
        index, chunk = numbered
        sample = permutation(len(chunk), config.seed, index)[: -(-len(chunk) * _SAMPLE_ROWS // rows)]
        numbers = [read_numbers(chunk, column)[sample] for column in schema.dense]
        return numbers, [_count_ids(read_ids(chunk, column)) for column in counters]

    samples = []
    for numbers, counts in map_ahead(summarize, enumerate(chunks)):
        samples.append(numbers)
        for counter, chunk_counts in zip(counters.values(), counts, strict=True):
            counter.add(chunk_counts)

    tables: list[TableLookup] = []
    for column in schema.categorical:
        if column in counters:
            keys = counters.pop(column).seen_at_least(config.min_count)
            tables.append(Vocabulary(column, len(keys) + 1, (column,), (column,), keys))
        else:
            tables.append(HashedIds(column, config.hash_rows, (column,), (column,), np.empty(0, np.uint64)))

    mean, scale = np.zeros(len(schema.dense)), np.ones(len(schema.dense))
    for index, column in enumerate(schema.dense):
        sample = np.concatenate([numbers[index] for numbers in samples])
        sample = sample[~np.isnan(sample)]
        if len(sample):
            logs = signed_log(sample)
            mean[index] = logs.mean()
            # The deviation of a constant column is rounding error, which must not be divided by.
            scale[index] = logs.std() if logs.min() < logs.max() else 1
        if config.dense_buckets:
            name, edges = f"{column}_bucket", _bucket_edges(sample, config.dense_buckets)
            tables.append(Buckets(name, len(edges) + 2, (name,), (column,), edges))
    return FeatureEncoder(schema, tables, mean, scale)


def _bucket_edges(sample: np.ndarray, buckets: int) -> np.ndarray:
    """Upper edges of about equally full buckets, none of which is empty in `sample`."""
    if len(sample) == 0:
        return sample
    buckets = min(buckets, len(sample))
    edges = np.unique(np.sort(sample)[np.arange(1, buckets) * len(sample) // buckets - 1])
    return edges[edges < sample.max()]


def _count_ids(ids: pa.DictionaryArray) -> HashCounts:
    hashes = hash_text(ids.dictionary)
    order = hashes.argsort()
    return hashes[order], np.bincount(ids.indices.to_numpy())[order]


class _IdCounter:
    """Exact counts of id hashes, held as sorted runs at 16 bytes per distinct id."""

    def __init__(self) -> None:
        self._runs: list[HashCounts] = []

    def add(self, run: HashCounts) -> None:
        self._runs.append(run)
        # Merging only when the new runs outweigh the merged one keeps the total work near linear.
        if sum(len(hashes) for hashes, _ in self._runs) > 2 * len(self._runs[0][0]):
            self._merge()

    def seen_at_least(self, min_count: int) -> np.ndarray:
        hashes, counts = self._merge()
        return hashes[counts >= min_count]

    def _merge(self) -> HashCounts:
        hashes, counts = (np.concatenate(parts) for parts in zip(*self._runs, strict=True))
        order = hashes.argsort(kind="stable")
        hashes = hashes[order]
        starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
        self._runs = [(hashes[starts], np.add.reduceat(counts[order], starts))]
        return self._runs[0]
