"""Raw rows in memory, of whatever kind, as an Arrow table."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from torch import Tensor

from recsys.data import DataError


def as_table(rows: Any) -> pa.Table:
    """`rows` is a mapping of columns, a pandas DataFrame, or anything with Arrow's stream interface."""
    if isinstance(rows, pa.Table):
        return rows
    # pandas has the stream interface too, but through it one odd column fails the whole frame.
    if not hasattr(rows, "items"):
        if hasattr(rows, "__arrow_c_stream__"):
            return pa.table(rows)
        raise TypeError(
            f"rows must be a dict of columns, a DataFrame or an Arrow table, got {type(rows).__name__}"
        )
    names, columns = [], []
    for name, values in rows.items():
        names.append(str(name))
        columns.append(_as_column(names[-1], values))
        if len(columns[-1]) != len(columns[0]):
            raise DataError(
                f"column {names[-1]!r} has {len(columns[-1])} values, but {names[0]!r} has {len(columns[0])}"
            )
    return pa.Table.from_arrays(columns, names)


def _as_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise DataError(f"column {name!r} must be a list with one value per row, got {type(values).__name__}")
    if isinstance(values, Tensor) or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Numbers among text, or ids past int64: as text they read as they would from a file.
        return pa.array([_as_text(value) for value in values])


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [_as_text(item) for item in value]
    try:
        return pa.scalar(value, from_pandas=True).cast(pa.string()).as_py()
    except (pa.ArrowException, OverflowError):
        return str(value)
