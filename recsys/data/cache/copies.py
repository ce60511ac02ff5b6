"""Whether a log repeats its rows more than chance would, as when events are delivered twice."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from recsys.data.arrays import plain
from recsys.data.cache.staged import StagedRows
from recsys.data.derive.seen_rows import NOTABLE_SHARE, sample_bound
from recsys.data.parse.fingerprints import (
    ROW,
    compared_columns,
    fingerprints,
    hash_cells,
    label_codes,
    unlike_share,
)
from recsys.data.prefetch import map_ahead
from recsys.data.schema import Schema
from recsys.data.workers import Workers

# A log with fewer distinct rows, or with more of each, would be ruined by a split that keeps them apart.
_FEWEST_DISTINCT, _MOST_COPIES = 50, 20
# Short of these two, one sign of copies is enough. Beyond them it takes all.
_MANY_DISTINCT, _FEW_COPIES = 200, 8


def copy_keys(sample: pa.Table, schema: Schema) -> Callable[[pa.Table | pa.RecordBatch], np.ndarray]:
    """Gives keys that are equal for rows that a model cannot tell apart. `sample` is of their log."""
    columns = _repeating_columns(sample, schema)
    if len(columns) == len(compared_columns(sample, schema)):
        return lambda rows: rows[ROW].to_numpy()
    return lambda rows: fingerprints(rows, columns)


def _repeating_columns(sample: pa.Table, schema: Schema) -> list[str]:
    """All but ids that differ in every row, such as a delivery's, from which nothing is learned."""
    return [
        name
        for name in compared_columns(sample, schema)
        if name not in schema.categorical or len(sample[name].unique()) < len(sample)
    ]


def has_copies(log: StagedRows, sample: pa.Table, schema: Schema, workers: Workers) -> bool:
    columns, keys_of = _repeating_columns(sample, schema), copy_keys(sample, schema)
    bound = np.uint64(sample_bound(log.rows))

    def smallest(piece: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        kept = np.flatnonzero((keys := keys_of(piece)) <= bound)
        return keys[kept], label_codes(piece, schema, kept)

    files = log.map_tables(lambda rows: list(map_ahead(smallest, rows.to_batches())), workers)
    keys, codes = map(np.concatenate, zip(*chain.from_iterable(files), strict=True))
    is_first = np.append(True, np.diff(np.sort(keys)) != 0)
    rows, distinct = len(keys), int(is_first.sum())
    copies = rows - distinct
    if copies < max(NOTABLE_SHARE * rows, 10) or distinct < max(rows / _MOST_COPIES, _FEWEST_DISTINCT):
        return False
    is_sparse = distinct >= max(rows / _FEW_COPIES, _MANY_DISTINCT)
    is_regular = _too_regular(np.diff(np.flatnonzero(is_first), append=rows))
    if is_regular and is_sparse and len(columns) == len(compared_columns(sample, schema)):
        return True
    if not (is_regular or is_sparse):
        return False
    # Otherwise copies show by having one label, and by being far more than independent columns would give.
    codes = codes[keys.argsort()]
    unlike = np.count_nonzero((codes[1:] != codes[:-1]) & ~is_first[1:])
    if unlike + 1 > 0.2 * copies * unlike_share(np.bincount(codes)):
        return False
    pairs = rows * log.rows / 2
    return any(pairs * chance < 0.05 * copies for chance in _chances_of_a_match(sample, columns))


def _too_regular(sizes: np.ndarray) -> bool:
    """However rows are drawn, k! times the number of keys with k rows is log-convex in k."""
    found = np.bincount(np.minimum(sizes, _MOST_COPIES + 2), minlength=_MOST_COPIES + 3)
    most, k = found + 3 * found**0.5 + 3, np.arange(2, _MOST_COPIES + 1)
    excess = found[k] - 3 * found[k] ** 0.5 - (most[k - 1] * most[k + 1] * (k + 1) / k) ** 0.5
    return bool((k * excess).max() > NOTABLE_SHARE * sizes.sum())


def _chances_of_a_match(sample: pa.Table, columns: Collection[str]) -> Iterator[float]:
    """That two rows agree in ever more columns, but for those that follow from a key, as an age does."""
    distinct_rows = len(np.unique(fingerprints(sample, columns)))
    counts = {name: np.unique(hash_cells(plain(sample[name])), return_counts=True)[1] for name in columns}
    chance, keys = 1.0, list[str]()
    for name in sorted(columns, key=lambda name: -len(counts[name])):
        if all(len(np.unique(fingerprints(sample, [key, name]))) > len(counts[key]) for key in keys):
            yield (chance := chance * np.square(counts[name] / len(sample)).sum())
            if len(counts[name]) <= distinct_rows / 2 and len(keys) < 8:
                keys.append(name)
