"""Fit a feature encoder: scan each part of the training rows alone, and merge what was found."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.config.dataset import EncodingSettings
from recsys.data.arrays import permutation, plain, vector_values
from recsys.data.derive.columns import derived_columns
from recsys.data.encode.counting import Group, HashCounts
from recsys.data.encode.encoder import FeatureEncoder, dense_columns
from recsys.data.encode.lookups import Buckets, Feature, Growth, HashedIds, RawIds, TableLookup, Vocabulary
from recsys.data.encode.scaling import Fit, Scaling, fit_scaling
from recsys.data.errors import DataError
from recsys.data.prefetch import map_ahead
from recsys.data.schema import Schema, find_column, listed
from recsys.host import format_bytes, host_memory
from recsys.tables import is_valid_table_name

_SAMPLE_ROWS = 500_000  # Means and quantiles come from a sample, so that memory is bounded.
_SAMPLE_NUMBERS = 50_000_000
_COUNT_BYTES = 24  # A row's count, and two copies of it while the encoder is saved.

Moments = tuple[int, float, float]  # A count, a mean and a variance.


class Numbers(NamedTuple):
    """Of some training rows: a `[rows, width]` sample of each column of numbers, and each label's moments."""

    samples: dict[str, np.ndarray]
    labels: list[Moments]


def scan_numbers(table: pa.Table, trained: np.ndarray, schema: Schema, rows: int, *key: int) -> Numbers:
    """`trained` are the numbers of the table's training rows. The log has `rows`. `key` is a seed."""
    most = min(_SAMPLE_ROWS, _SAMPLE_NUMBERS // max(len(schema.dense) + sum(schema.vectors.values()), 1))
    sample = trained[permutation(len(trained), *key)[: -(-len(trained) * most // rows)]]
    numbers = {column: table[column].to_numpy()[sample, None] for column in schema.dense}
    numbers |= {column: vector_values(plain(table[column]))[sample] for column in schema.vectors}
    labels = [_moments(table[name].to_numpy()[trained], schema.targets[name]) for name in schema.labels]
    return Numbers(numbers, labels)


def fit_encoder(
    numbers: Sequence[Numbers], counts: Mapping[Group, HashCounts], schema: Schema, config: EncodingSettings
) -> FeatureEncoder:
    """`counts` are those of each group of columns that gets a vocabulary. No row is counted."""
    groups, raw = group_columns(schema, config), _named_columns(schema, config, "raw")
    names: set[str] = set()
    tables: list[TableLookup] = []
    for group, hash_rows in groups.items():
        features = tuple(Feature(_claim(column, names), column) for column in group)
        if hash_rows is None:
            empty = Vocabulary(features[0].name, 1, features, np.empty(0, np.uint64))
            tables.append(_grown(empty, counts[group], config))
        else:
            kind = HashedIds if raw.isdisjoint(group) else RawIds
            tables.append(kind(features[0].name, hash_rows, features, np.empty(0, np.uint64)))

    def add_buckets(name: str, column: str, edges: np.ndarray) -> None:
        name = _claim(name, names)
        tables.append(Buckets(name, len(edges) + 2, (Feature(name, column),), edges))

    def edges_of(column: str) -> np.ndarray:
        sample = _sample_of(column, numbers)
        return _bucket_edges(sample[~np.isnan(sample)], config.dense_buckets)

    bucketed = schema.dense if config.dense_buckets else ()
    for column, edges in zip(bucketed, map_ahead(edges_of, bucketed), strict=True):
        add_buckets(f"{column}_bucket", column, edges)
    for derived in derived_columns(schema):
        if derived.scaling is None or config.dense_buckets:
            add_buckets(
                derived.name + "_bucket" * bool(derived.scaling),
                derived.name,
                derived.edges.astype(np.float32),
            )
    moments = {
        name: _merged(name, [part.labels[at] for part in numbers]) for at, name in enumerate(schema.labels)
    }
    return FeatureEncoder(schema, tables, _fit_scaling(numbers, schema), label_moments=moments)


def refit_encoder(
    encoder: FeatureEncoder,
    numbers: Sequence[Numbers],
    counts: Mapping[Group, HashCounts],
    config: EncodingSettings,
) -> FeatureEncoder:
    """For a model that goes on to train on these rows: with their range of numbers, and any new ids."""
    tables = [
        _grown(table, counts[table.columns], config)
        if config.grow and isinstance(table, Vocabulary)
        else table
        for table in encoder.tables
    ]
    scaling = encoder.scaling.widened(_fit_scaling(numbers, encoder.schema))
    return encoder.replaced(tables=tables, scaling=scaling, row_counts=None)


def _grown(earlier: Vocabulary, found: HashCounts, config: EncodingSettings) -> Vocabulary:
    hashes, counts = found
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


def _sample_of(column: str, numbers: Iterable[Numbers]) -> np.ndarray:
    return np.concatenate([part.samples[column] for part in numbers])


def _fit_scaling(numbers: Sequence[Numbers], schema: Schema) -> Scaling:
    fits: dict[str, list[Fit]] = {
        derived.name: [(*derived.scaling, -np.inf, np.inf, False)]
        for derived in derived_columns(schema)
        if derived.scaling
    }
    columns = (*schema.dense, *schema.vectors)
    fitted = map_ahead(lambda column: [*map(fit_scaling, _sample_of(column, numbers).T)], columns)
    for column, found in zip(columns, fitted, strict=True):
        # A side table may lack the keys of any number of rows.
        fits[column] = [(*fit[:4], fit[4] and column in schema.inputs) for fit in found]
    return Scaling.of([fit for column in dense_columns(schema) for fit in fits[column]])


def group_columns(schema: Schema, config: EncodingSettings) -> dict[Group, int | None]:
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
    needed, memory = sum(filter(None, tables.values())) * _COUNT_BYTES, host_memory()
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


def _bucket_edges(sample: np.ndarray, buckets: int) -> np.ndarray:
    """Upper edges of about equally full buckets, none of which is empty in `sample`."""
    if len(sample) == 0:
        return sample
    buckets = min(buckets, len(sample))
    edges = np.unique(np.sort(sample)[np.arange(1, buckets) * len(sample) // buckets - 1])
    return edges[edges < sample.max()]
