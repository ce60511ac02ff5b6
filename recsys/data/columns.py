"""Raw Arrow columns as labels, numbers and ids, whatever type they were stored in."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.errors import BadValueError, DataError

_MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "null", "none", "\\n"]


@dataclass(frozen=True)
class Schema:
    """The role of each column."""

    label: str
    dense: tuple[str, ...]
    categorical: tuple[str, ...]


def read_numbers(table: pa.Table, name: str) -> np.ndarray:
    """float64, with NaN for a missing value."""
    column = _column(table, name)
    try:
        numbers = _cast(column, name, pa.float64())
    except pa.ArrowInvalid:
        numbers = _parse_untidy_numbers(_cast(column, name, pa.string()), name)
    values = numbers.to_numpy(zero_copy_only=False)
    _refuse(np.isinf(values), column, name, "a finite number")
    return values


def read_labels(table: pa.Table, name: str) -> np.ndarray:
    labels = read_numbers(table, name)
    _refuse((labels != 0) & (labels != 1), table[name], name, "0 or 1")
    return labels


def read_counts(table: pa.Table, name: str) -> np.ndarray:
    """Whole numbers, so that 4.406, written with a thousands separator, is not taken for about 4."""
    counts = read_numbers(table, name)
    _refuse(counts > np.floor(counts), table[name], name, "a whole number")
    return counts


def read_ids(table: pa.Table, name: str) -> pa.DictionaryArray:
    """Text, with "" for a missing id. The integer 7 is the id "7", which differs from "007".

    Logs repeat most of their ids, so further work is done on the dictionary, which may hold an id twice.
    """
    column = _column(table, name)
    if pa.types.is_floating(column.type):
        # pandas turns integer ids into floats when some are missing. Large ones have lost digits by then.
        values = column.to_numpy(zero_copy_only=False)
        missing = np.isnan(values)
        exact = (values == np.floor(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
        _refuse(~(exact | missing), column, name, "an exact id; store ids as text or integers")
        column = pa.array(np.where(missing, 0, values).astype(np.int64), mask=missing)
    try:
        text = _cast(column, name, pa.string())
    except pa.ArrowInvalid as error:
        raise DataError(f"column {name!r} cannot be read as text: {error}") from error
    coded = text.dictionary_encode(null_encoding="encode")
    ids = pc.ascii_trim_whitespace(coded.dictionary.fill_null(""))
    if not pc.all(pc.string_is_ascii(ids), min_count=0).as_py():
        ids = pc.utf8_normalize(ids, "NFD")  # Systems differ in how they spell accented letters.
    return pa.DictionaryArray.from_arrays(coded.indices, ids, safe=False)


def _column(table: pa.Table, name: str) -> pa.Array:
    matches = table.schema.get_all_field_indices(name)
    if len(matches) != 1:
        raise DataError(f"column {name!r} " + ("appears more than once" if matches else "is missing"))
    column = table.column(matches[0]).combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _cast(column: pa.Array, name: str, target: pa.DataType) -> pa.Array:
    try:
        # An integer past 2^53 may be rounded when it is a quantity.
        return column.cast(target, safe=not pa.types.is_integer(column.type))
    except pa.ArrowNotImplementedError:
        raise DataError(f"column {name!r} has type {column.type}, which cannot be read as {target}") from None


def _parse_untidy_numbers(text: pa.Array, name: str) -> pa.Array:
    trimmed = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    tidy = pc.if_else(pc.is_in(trimmed, pa.array(_MISSING_NUMBERS)), None, trimmed)
    try:
        return tidy.cast(pa.float64())
    except pa.ArrowInvalid:
        row = _first_unparsable(tidy)
        raise BadValueError(
            row, f"column {name!r} holds {_quote(text[row])}, which is not a number"
        ) from None


def _first_unparsable(text: pa.Array) -> int:
    """Found by bisection, as Arrow does not say where a cast failed."""
    start, stop = 0, len(text)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            text[start:middle].cast(pa.float64())
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start


def _refuse(bad: np.ndarray, column: pa.Array | pa.ChunkedArray, name: str, expected: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise BadValueError(row, f"column {name!r} holds {_quote(column[row])}, which is not {expected}")


def _quote(value: pa.Scalar) -> str:
    return repr(value.as_py())[:60] if value.is_valid else "an empty value"
