"""A raw column of times as exact nanoseconds since 1970, in UTC."""

from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config.dataset import TIME_UNITS
from recsys.data.arrays import null_where
from recsys.data.errors import DataError
from recsys.data.features.values import first_failure, refuse
from recsys.data.schema import Schema

SECOND = TIME_UNITS["s"]
# A count since 1970 in too coarse a unit, or a date written as a number, falls before this, in 1973.
NEAR_1970 = 10**17
# In int64 these leave room for the difference of any two times, and for a lag.
_EARLIEST, _LATEST = -2 * 10**18, 7 * 10**18
_YEARS = "from 1907 to 2190"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?$"
_ZONED = r"[T ]\d\d[\d:.]*(Z|[-+]\d\d(:?\d\d)?)$"


def read_times(column: pa.Array, schema: Schema) -> np.ndarray:
    """int64. Numbers count in the schema's unit, and a time with no zone is in UTC."""
    kind, name, unit = column.type, str(schema.time), schema.time_unit.replace("auto", "s")
    refuse(np.asarray(pc.is_null(column, nan_is_null=True)), column, name, "a time")
    if pa.types.is_floating(kind):
        values = column.to_numpy()
        inexact = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(inexact, column, name, "an exact time; store times as integers or timestamps")
    expected = f"a time {_YEARS}"
    if not pa.types.is_temporal(kind):
        expected += f", written like 2024-05-31 18:30:00 or counted in {unit}, which is dataset.time_unit"

    def convert(part: pa.Array) -> np.ndarray:
        times = _nanoseconds(part, name, TIME_UNITS[unit]).to_numpy()
        if len(times) and not _EARLIEST <= times.min() <= times.max() <= _LATEST:
            raise pa.ArrowInvalid("out of range")
        return times

    try:
        return convert(column)
    except pa.ArrowInvalid:
        refuse(np.arange(len(column)) == first_failure(column, convert), column, name, expected)
        raise


def _nanoseconds(column: pa.Array, name: str, unit: int) -> pa.Int64Array:
    kind = column.type
    if pa.types.is_integer(kind) or len(column) == 0:
        return pc.multiply_checked(column.cast(pa.int64()), unit)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return column.cast(pa.timestamp("ns")).cast(pa.int64())
    if not (kind == pa.string() or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise DataError(f"column {name!r} has type {kind}, which cannot be read as a time")
    # A float counts as it is printed, so that it is the same time in any format.
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if pc.all(pc.ascii_is_decimal(text)).as_py():
        return pc.multiply_checked(text.cast(pa.int64()), unit)
    return _either(text, _NUMBER, lambda numbers: _scaled(numbers, unit), _written_out)


def _scaled(numbers: pa.StringArray, unit: int) -> pa.Int64Array:
    exact = pc.multiply(numbers.cast(pa.decimal256(60, 24)), pa.scalar(Decimal(unit), pa.decimal256(10)))
    return pc.floor(exact).cast(pa.int64())


def _written_out(text: pa.StringArray) -> pa.Int64Array:
    text = pc.replace_substring_regex(text, r" ?UTC$", "Z")
    text = pc.replace_substring_regex(text, r"(:\d\d[\d.]*) ([-+Z])", r"\1\2")
    return _either(
        text,
        _ZONED,
        lambda zoned: zoned.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()),
        lambda bare: bare.cast(pa.timestamp("ns")).cast(pa.int64()),
    )


def _either(
    text: pa.StringArray,
    pattern: str,
    matched: Callable[[pa.Array], pa.Array],
    other: Callable[[pa.Array], pa.Array],
) -> pa.Array:
    matches = pc.match_substring_regex(text, pattern)
    return pc.coalesce(matched(null_where(pc.invert(matches), text)), other(null_where(matches, text)))
