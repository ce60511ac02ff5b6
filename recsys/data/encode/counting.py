"""Exact counts of ids, beyond memory: each part of a log is counted alone, and DuckDB adds the parts up."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import bag_lengths, bag_values, count_distinct, plain
from recsys.data.entries import map_table
from recsys.data.schema import Schema
from recsys.engine import connect

Group = tuple[str, ...]  # The columns that share a table.
HashCounts = tuple[np.ndarray, np.ndarray]

# Where an id was found: in the training rows of a counted column or of another list, or in held-out rows.
_TRAINED, _LISTED, _HELD_OUT = range(3)
_SCHEMA = pa.schema({"table": pa.uint16(), "kind": pa.uint8(), "hash": pa.uint64(), "times": pa.uint32()})
# Lists of earlier events count only for the ids that no other column has, in any split.
_WITH_LISTS = f"""
CASE WHEN bool_and(kind = {_LISTED}) THEN sum(times) ELSE sum(if(kind = {_TRAINED}, times, 0))
    END::BIGINT AS total, bool_or(kind <> {_HELD_OUT}) AS is_trained
"""
_WITHOUT_LISTS = "sum(times)::BIGINT AS total, true AS is_trained"
_TOTALS = """
SELECT "table", hash, total FROM (SELECT "table", hash, {sums} FROM counts GROUP BY "table", hash)
WHERE is_trained AND (total >= {least} OR hash IN (SELECT hash FROM known)) ORDER BY "table"
"""


class ColumnCounts(NamedTuple):
    trained: HashCounts
    held_out: HashCounts


def counted_columns(columns: Sequence[str], schema: Schema) -> list[str]:
    """Those of a table that give an id its row. An id must not earn one by being clicked.

    That would give the label away, and a list beside single ids may be of earlier clicks, as a history is.
    """
    singles = [name for name in columns if name in schema.categorical]
    return singles or [name for name in columns if name in schema.lists]


def count_ids(column: pa.ChunkedArray, is_trained: np.ndarray) -> ColumnCounts:
    """Of a parsed column of ids, or of lists of them."""
    if pa.types.is_large_list(column.type):
        lists = plain(column)
        hashes, is_trained = bag_values(lists), is_trained.repeat(bag_lengths(lists))
    else:
        hashes = column.to_numpy()
    if is_trained.all():
        return ColumnCounts(count_distinct(hashes), count_distinct(hashes[:0]))
    return ColumnCounts(count_distinct(hashes[is_trained]), count_distinct(hashes[~is_trained]))


def count_tables(
    columns: Mapping[str, ColumnCounts], groups: Sequence[Group], schema: Schema
) -> Iterator[pa.Table]:
    """What the file of one part of the log holds."""

    def table(at: int, kind: int, found: list[HashCounts]) -> pa.Table:
        hashes, times = map(np.concatenate, zip(*found, strict=True))
        labels = np.full(len(hashes), at, np.uint16), np.full(len(hashes), kind, np.uint8)
        return pa.table([*labels, hashes, times.astype(np.uint32)], schema=_SCHEMA)

    yield _SCHEMA.empty_table()
    for at, group in enumerate(groups):
        counted = counted_columns(group, schema)
        yield table(at, _TRAINED, [columns[name].trained for name in counted])
        if lists := [name for name in group if name in schema.lists and name not in counted]:
            yield table(at, _LISTED, [columns[name].trained for name in lists])
            yield table(at, _HELD_OUT, [columns[name].held_out for name in counted])


def trained_counts(path: Path, groups: Sequence[Group]) -> dict[Group, HashCounts]:
    """What one part's training rows hold in the counted columns. A hash comes once for each column."""
    counts = dict.fromkeys(groups, (np.empty(0, np.uint64), np.empty(0, np.uint32)))
    for at, kind, hashes, times in (batch.columns for batch in map_table(path).to_batches() if len(batch)):
        if kind[0].as_py() == _TRAINED:
            counts[groups[at[0].as_py()]] = hashes.to_numpy(), times.to_numpy()
    return counts


def total_counts(
    paths: Sequence[Path],
    groups: Sequence[Group],
    least: int,
    known: Sequence[np.ndarray],
    folder: Path,
    ranks: int = 1,
) -> dict[Group, HashCounts]:
    """Of the ids that come at least `least` times, and of the `known` ones that come at all, in any order."""
    if not groups:
        return {}
    batches = (batch for path in paths for batch in map_table(path).to_batches())
    sums = _WITH_LISTS if any(group[1:] for group in groups) else _WITHOUT_LISTS
    pa.default_memory_pool().release_unused()  # DuckDB cannot reuse what the scan has freed.
    with connect(folder, ranks) as engine:
        engine.register("counts", pa.RecordBatchReader.from_batches(_SCHEMA, batches))
        engine.register("known", pa.table({"hash": pa.chunked_array(known, pa.uint64())}).to_reader())
        totals = engine.sql(_TOTALS.format(sums=sums, least=int(least))).to_arrow_table()
    tables, hashes, counts = (column.to_numpy() for column in totals.columns)
    cuts = tables.searchsorted(np.arange(1, len(groups)))
    return dict(zip(groups, zip(np.split(hashes, cuts), np.split(counts, cuts), strict=True), strict=True))
