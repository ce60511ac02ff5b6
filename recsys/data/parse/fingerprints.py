"""Hashes of whole rows, by which repeated rows are found."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from recsys.data.arrays import bag_lengths, mix, plain, vector_values
from recsys.data.parse.rows import TIME
from recsys.data.schema import Schema

ROW = " row"  # Where parsed rows keep their fingerprint.
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def with_fingerprints(parsed: pa.Table, schema: Schema) -> pa.Table:
    """Labels and side tables are left out: a row is the same one when they are brought up to date."""
    return parsed.append_column(ROW, pa.array(fingerprints(parsed, compared_columns(parsed, schema))))


def compared_columns(parsed: pa.Table, schema: Schema) -> list[str]:
    return sorted({*schema.inputs, TIME} & {*parsed.column_names})


def fingerprints(rows: pa.Table | pa.RecordBatch, columns: Iterable[str]) -> np.ndarray:
    total = np.zeros(len(rows), np.uint64)
    for name in columns:
        total *= _FACTOR
        total += hash_cells(plain(rows[name]))
    return mix(total)


def hash_cells(column: pa.Array) -> np.ndarray:
    """A uint64 for each cell of a parsed column, equal for equal cells."""
    if pa.types.is_large_list(column.type):
        totals = np.append(np.uint64(0), hash_cells(column.flatten()).cumsum())
        return np.diff(totals[np.append(0, bag_lengths(column).cumsum())])
    if pa.types.is_fixed_size_list(column.type):
        return mix(_bits(vector_values(column)) + np.arange(column.type.list_size, dtype="u8")).sum(1)
    values = column.to_numpy()
    return _bits(values) if values.dtype.kind == "f" else values.view(np.uint64)


def _bits(numbers: np.ndarray) -> np.ndarray:
    """Equal for all NaN, and for both zeros."""
    return np.fmin(numbers + np.float32(0), np.float32(np.inf)).view(np.uint32).astype(np.uint64)


def label_codes(rows: pa.Table | pa.RecordBatch, schema: Schema, kept: np.ndarray) -> np.ndarray:
    """For the rows with the numbers `kept`, a byte that is equal where all labels are."""
    total = np.zeros(len(kept), np.uint64)
    for name in schema.targets:
        total = mix(total ^ _bits(rows[name].to_numpy()[kept]))
    return total.astype(np.uint8)


def unlike_share(codes: np.ndarray) -> float:
    """The chance that two rows differ in their labels. `codes` counts the rows of each code."""
    return 1 - float(np.square(codes / max(codes.sum(), 1)).sum())
