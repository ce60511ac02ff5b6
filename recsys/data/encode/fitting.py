"""Fit a feature encoder in one pass over the training rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from recsys.config.dataset import EncodingSettings
from recsys.data.arrays import bag_values, permutation, plain, vector_values
from recsys.data.derive.columns import derived_columns
from recsys.data.encode.encoder import FeatureEncoder, dense_columns
from recsys.data.encode.lookups import Buckets, Feature, Growth, HashedIds, RawIds, TableLookup, Vocabulary
from recsys.data.encode.scaling import Fit, Scaling, fit_scaling
from recsys.data.errors import DataError
from recsys.data.prefetch import map_ahead
from recsys.data.schema import Schema, find_column, listed
from recsys.devices import device_memory, format_bytes
from recsys.tables import is_valid_table_name

_SAMPLE_ROWS = 500_000  # Means and quantiles come from a sample, so that memory is bounded.
_SAMPLE_NUMBERS = 50_000_000
_COUNT_BYTES = 24  # A row's count, and two copies of it while the encoder is saved.

Share = tuple[pa.Table, np.ndarray]
HashCounts = tuple[np.ndarray, np.ndarray]
Moments = tuple[int, float, float]  # A count, a mean and a variance.


def fit_encoder(
    chunks: Iterable[Share], rows: int, schema: Schema, config: EncodingSettings
) -> FeatureEncoder:
    """Fit on parsed tables, each with the numbers of its training rows, `rows` in all. No row is counted."""
    groups, raw = group_columns(schema, config), _named_columns(schema, config, "raw")
    counters = {group: IdCounter() for group, hash_rows in groups.items() if hash_rows is None}
    samples, label_parts = _summarize(chunks, rows, schema, config, counters)
    names: set[str] = set()
    tables: list[TableLookup] = []
    for group, hash_rows in groups.items():
        features = tuple(Feature(_claim(column, names), column) for column in group)
        if hash_rows is None:
            empty = Vocabulary(features[0].name, 1, features, np.empty(0, np.uint64))
            tables.append(_grown(empty, counters.pop(group), config))
        else:
            kind = HashedIds if raw.isdisjoint(group) else RawIds
            tables.append(kind(features[0].name, hash_rows, features, np.empty(0, np.uint64)))

    def add_buckets(name: str, column: str, edges: np.ndarray) -> None:
        name = _claim(name, names)
        tables.append(Buckets(name, len(edges) + 2, (Feature(name, column),), edges))

    for column in schema.dense if config.dense_buckets else ():
        sample = np.concatenate([numbers[column] for numbers in samples])
        add_buckets(
            f"{column}_bucket", column, _bucket_edges(sample[~np.isnan(sample)], config.dense_buckets)
        )
    for derived in derived_columns(schema):
        if derived.scaling is None or config.dense_buckets:
            add_buckets(
                derived.name + "_bucket" * bool(derived.scaling),
                derived.name,
                derived.edges.astype(np.float32),
            )
    moments = {
        name: _merged(name, [part[at] for part in label_parts]) for at, name in enumerate(schema.labels)
    }
    return FeatureEncoder(schema, tables, _fit_scaling(samples, schema), label_moments=moments)


def refit_encoder(
    encoder: FeatureEncoder, chunks: Iterable[Share], rows: int, config: EncodingSettings
) -> FeatureEncoder:
    """For a model that goes on to train on these rows: with their range of numbers, and any new ids."""
    growing = [table for table in encoder.tables if config.grow and isinstance(table, Vocabulary)]
    counters = {table.columns: IdCounter() for table in growing}
    samples = _summarize(chunks, rows, encoder.schema, config, counters)[0]
    tables = [
        _grown(table, counters.pop(table.columns), config)
        if isinstance(table, Vocabulary) and growing
        else table
        for table in encoder.tables
    ]
    scaling = encoder.scaling.widened(_fit_scaling(samples, encoder.schema))
    return encoder.replaced(tables=tables, scaling=scaling, row_counts=None)


def _summarize(
    chunks: Iterable[Share],
    rows: int,
    schema: Schema,
    config: EncodingSettings,
    counters: dict[tuple[str, ...], "IdCounter"],
) -> tuple[list[dict[str, np.ndarray]], list[list[Moments]]]:
    """Fill `counters`, and return each chunk's sample of numbers and its labels' moments."""
    sample_rows = min(
        _SAMPLE_ROWS, _SAMPLE_NUMBERS // max(len(schema.dense) + sum(schema.vectors.values()), 1)
    )

    def summarize(
        numbered: tuple[int, Share],
    ) -> tuple[dict[str, np.ndarray], list[HashCounts], list[Moments]]:
        index, (table, trained) = numbered
        sample = trained[
            permutation(len(trained), config.seed, index)[: -(-len(trained) * sample_rows // rows)]
        ]
        numbers = {column: table[column].to_numpy()[sample, None] for column in schema.dense}
        numbers |= {column: vector_values(plain(table[column]))[sample] for column in schema.vectors}
        counts = [_count_ids((table, trained), group, schema) for group in counters]
        labels = [_moments(table[name].to_numpy()[trained], schema.targets[name]) for name in schema.labels]
        return numbers, counts, labels

    samples, label_parts = [], []
    for numbers, counts, labels in map_ahead(summarize, enumerate(chunks)):
        samples.append(numbers)
        label_parts.append(labels)
        for counter, chunk_counts in zip(counters.values(), counts, strict=True):
            counter.add(chunk_counts)
    return samples, label_parts


def _grown(earlier: Vocabulary, counter: "IdCounter", config: EncodingSettings) -> Vocabulary:
    hashes, counts = counter.merged()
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
    return replace(
        earlier, num_embeddings=len(keys) + 1, keys=keys[order], growth=growth if config.grow else None
    )


def _fit_scaling(samples: list[dict[str, np.ndarray]], schema: Schema) -> Scaling:
    fits: dict[str, list[Fit]] = {
        derived.name: [(*derived.scaling, -np.inf, np.inf, False)]
        for derived in derived_columns(schema)
        if derived.scaling
    }
    for column in (*schema.dense, *schema.vectors):
        found = map(fit_scaling, np.concatenate([numbers[column] for numbers in samples]).T)
        # A side table may lack the keys of any number of rows.
        fits[column] = [(*fit[:4], fit[4] and column in schema.inputs) for fit in found]
    return Scaling.of([fit for column in dense_columns(schema) for fit in fits[column]])


def group_columns(schema: Schema, config: EncodingSettings) -> dict[tuple[str, ...], int | None]:
    """The id columns behind each table, and its rows if it is hashed or raw."""
    columns = schema.id_columns
    if not (columns or schema.time_features or config.dense_buckets):
        raise DataError("the rows have only numbers, so dataset.dense_buckets must not be 0")
    shared: dict[str, tuple[str, ...]] = {}
    for names in config.shared_tables:
        group = tuple(find_column(name, columns, "shared_tables") for name in names)
        for column in group:
            if column in shared:
                raise DataError(f"dataset.shared_tables names column {column!r} more than once")
            shared[column] = group
    for name, query in schema.attended:
        group = tuple(dict.fromkeys((*shared.get(query, [query]), *shared.get(name, [name]))))
        shared |= dict.fromkeys(group, group)
    hashed, raw = (_named_columns(schema, config, key) for key in ("hashed", "raw"))
    sizes = {find_column(name, columns, "hash_sizes"): rows for name, rows in config.hash_sizes.items()}
    tables: dict[tuple[str, ...], int | None] = {}
    for group in (shared.get(column, (column,)) for column in columns):
        if len(group_sizes := {sizes[column] for column in group if column in sizes}) > 1:
            raise DataError(f"dataset.hash_sizes has several sizes for {listed(group)}, which share a table")
        if hashed & {*group} and raw & {*group}:
            raise DataError(
                f"dataset.hashed and dataset.raw both name the table of {listed(group)}; choose one"
            )
        is_sized = config.encoding == "hash" or not (hashed | raw).isdisjoint(group)
        tables[group] = max(group_sizes, default=config.hash_rows if is_sized else None)
    needed, memory = sum(filter(None, tables.values())) * _COUNT_BYTES, device_memory(torch.device("cpu"))
    if memory is not None and needed > memory:
        setting = "hash_sizes is too large" if sizes else f"hash_rows is {config.hash_rows:,}"
        raise DataError(
            f"dataset.{setting}: counting how often each row is used takes "
            f"{format_bytes(needed)}, and this machine has {format_bytes(memory)}; lower it"
        )
    return tables


def _named_columns(schema: Schema, config: EncodingSettings, key: str) -> set[str]:
    return {find_column(name, schema.id_columns, key) for name in getattr(config, key)}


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


def counted_columns(columns: Sequence[str], schema: Schema) -> list[str]:
    """Those of a table that give an id its row. An id must not earn one by being clicked.

    That would give the label away, and a list beside single ids may be of earlier clicks, as a history is.
    """
    singles = [name for name in columns if name in schema.categorical]
    return singles or [name for name in columns if name in schema.lists]


def _count_ids(share: Share, columns: Sequence[str], schema: Schema) -> HashCounts:
    """In a table with further lists the counts are `[ids, 3]`, with theirs and those of held-out rows."""
    (table, rows), counted = share, counted_columns(columns, schema)
    found = [np.concatenate([_id_hashes(table[name], rows) for name in counted])]
    if not (lists := [name for name in columns if name in schema.lists and name not in counted]):
        return np.unique(found[0], return_counts=True)
    others = np.delete(np.arange(len(table)), rows)
    found += [
        np.concatenate([_id_hashes(table[name], among) for name in names])
        for names, among in ((lists, rows), (counted, others))
    ]
    hashes = np.unique(np.concatenate(found))
    return hashes, np.stack(
        [np.bincount(hashes.searchsorted(ids), minlength=len(hashes)) for ids in found], 1
    )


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


class IdCounter:
    """Exact counts of id hashes, held as sorted runs at 16 bytes per distinct id."""

    def __init__(self) -> None:
        self._runs: list[HashCounts] = []

    def add(self, run: HashCounts) -> None:
        self._runs.append(run)
        # Merging only when the new runs outweigh the merged one keeps the total work near linear.
        if sum(len(hashes) for hashes, _ in self._runs) > 2 * len(self._runs[0][0]):
            self._merge()

    def merged(self) -> HashCounts:
        """Lists of earlier events count only for the ids that no other column has, in any split."""
        hashes, counts = self._merge()
        if counts.ndim == 1:
            return hashes, counts
        trained, listed, held_out = counts.T
        return hashes[trained + listed > 0], np.where(trained + held_out > 0, trained, listed)[
            trained + listed > 0
        ]

    def _merge(self) -> HashCounts:
        hashes, counts = (np.concatenate(parts) for parts in zip(*self._runs, strict=True))
        order = hashes.argsort(kind="stable")
        hashes = hashes[order]
        starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]])[: len(hashes)])
        self._runs = [(hashes[starts], np.add.reduceat(counts[order], starts))]
        return self._runs[0]
