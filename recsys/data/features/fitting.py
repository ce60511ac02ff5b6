"""Fit a feature encoder in one pass over the training rows."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import torch

from recsys.config.dataset import DatasetSettings
from recsys.data.arrays import bag_values, permutation, plain
from recsys.data.errors import DataError
from recsys.data.features.encoder import (
    Buckets,
    Feature,
    FeatureEncoder,
    HashedIds,
    TableLookup,
    Vocabulary,
    signed_log,
)
from recsys.data.features.roles import find_column
from recsys.data.prefetch import map_ahead
from recsys.data.schema import Schema
from recsys.devices import device_memory, format_bytes
from recsys.tables import is_valid_table_name

_SAMPLE_ROWS = 500_000  # Means and quantiles come from a sample, so that memory is bounded.
_SAMPLE_NUMBERS = 50_000_000
_COUNT_BYTES = 24  # A row's count, and two copies of it while the encoder is saved.

Share = tuple[pa.Table, np.ndarray]
HashCounts = tuple[np.ndarray, np.ndarray]
Moments = tuple[int, float, float]  # A count, a mean and a variance.


def fit_encoder(
    chunks: Iterable[Share], rows: int, schema: Schema, config: DatasetSettings
) -> FeatureEncoder:
    """Fit on parsed tables, each with the numbers of its training rows, `rows` in all. No row is counted."""
    groups = group_columns(schema, config)
    counters = {group: _IdCounter() for group, hashed in groups.items() if not hashed}
    sample_rows = min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // max(len(schema.dense), 1))

    def summarize(numbered: tuple[int, Share]) -> tuple[list[np.ndarray], list[HashCounts], list[Moments]]:
        index, (table, own) = numbered
        sample = own[permutation(len(own), config.seed, index)[: -(-len(own) * sample_rows // rows)]]
        numbers = [table[column].to_numpy()[sample] for column in schema.dense]
        ids = ([_id_hashes(table[column], own) for column in group] for group in counters)
        counts = [np.unique(np.concatenate(hashes), return_counts=True) for hashes in ids]
        labels = [_moments(table[name].to_numpy()[own], schema.targets[name]) for name in schema.labels]
        return numbers, counts, labels

    samples, label_parts = [], []
    for numbers, counts, labels in map_ahead(summarize, enumerate(chunks)):
        samples.append(numbers)
        label_parts.append(labels)
        for counter, chunk_counts in zip(counters.values(), counts, strict=True):
            counter.add(chunk_counts)

    names: set[str] = set()
    tables: list[TableLookup] = []
    for group in groups:
        features = tuple(Feature(_claim(column, names), column) for column in group)
        if group in counters:
            keys = counters.pop(group).seen_at_least(config.min_count)
            tables.append(Vocabulary(features[0].name, len(keys) + 1, features, keys))
        else:
            tables.append(HashedIds(features[0].name, config.hash_rows, features, np.empty(0, np.uint64)))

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
            name, edges = _claim(f"{column}_bucket", names), _bucket_edges(sample, config.dense_buckets)
            tables.append(Buckets(name, len(edges) + 2, (Feature(name, column),), edges))
    moments = {
        name: _merged(name, [part[at] for part in label_parts]) for at, name in enumerate(schema.labels)
    }
    return FeatureEncoder(schema, tables, mean, scale, label_moments=moments)


def group_columns(schema: Schema, config: DatasetSettings) -> dict[tuple[str, ...], bool]:
    """The id columns behind each table, and whether the table is hashed."""
    columns = (*schema.categorical, *schema.lists)
    shared: dict[str, tuple[str, ...]] = {}
    for names in config.shared_tables:
        group = tuple(find_column(name, columns, "shared_tables") for name in names)
        for column in group:
            if column in shared:
                raise DataError(f"dataset.shared_tables names column {column!r} more than once")
            shared[column] = group
    hashed = {find_column(name, columns, "hashed") for name in config.hashed}
    groups = (shared.get(column, (column,)) for column in columns)
    tables = {group: config.encoding == "hash" or not hashed.isdisjoint(group) for group in groups}
    needed, memory = (
        sum(tables.values()) * config.hash_rows * _COUNT_BYTES,
        device_memory(torch.device("cpu")),
    )
    if memory is not None and needed > memory:
        raise DataError(
            f"dataset.hash_rows is {config.hash_rows:,}: counting how often each row is used takes "
            f"{format_bytes(needed)}, and this machine has {format_bytes(memory)}; lower it"
        )
    return tables


def _claim(column: str, taken: set[str]) -> str:
    """A distinct name for a feature or table, which must be fit to name a parameter."""
    name = re.sub(r"\W+", "_", column).strip("_") or "column"
    while name in taken or not is_valid_table_name(name):
        name += "_"
    taken.add(name)
    return name


def _moments(labels: np.ndarray, kind: str) -> Moments:
    known = labels[~np.isnan(labels)].astype(np.float64)
    known = np.log1p(known) if kind == "log_regression" else known
    return (len(known), known.mean(), known.var()) if len(known) else (0, 0, 0)


def _merged(label: str, parts: list[Moments]) -> tuple[float, float]:
    """The mean and the deviation."""
    counts, means, variances = np.transpose(parts)
    if not counts.any():
        raise DataError(f"the label {label!r} is empty in every training row; take it out of dataset.labels")
    mean = np.average(means, weights=counts)
    return float(mean), float(np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5)


def _id_hashes(column: pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    if pa.types.is_large_list(column.type):
        return bag_values(plain(column).take(rows))
    return column.to_numpy().take(rows)


def _bucket_edges(sample: np.ndarray, buckets: int) -> np.ndarray:
    """Upper edges of about equally full buckets, none of which is empty in `sample`."""
    if len(sample) == 0:
        return sample
    buckets = min(buckets, len(sample))
    edges = np.unique(np.sort(sample)[np.arange(1, buckets) * len(sample) // buckets - 1])
    return edges[edges < sample.max()]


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
        starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]])[: len(hashes)])
        self._runs = [(hashes[starts], np.add.reduceat(counts[order], starts))]
        return self._runs[0]
