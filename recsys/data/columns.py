"""Raw Arrow columns as labels, numbers and ids, whatever type they were stored in."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.errors import BadValueError, DataError
from recsys.data.hashing import text_bytes

MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
_TRUTH_WORDS = {"false": "0", "no": "0", "true": "1", "yes": "1"}
_LARGEST = np.finfo(np.float32).max


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array that is not dictionary-coded, with text as `pa.string()`."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column


def read_numbers(column: pa.Array, name: str, *, whole: bool = False) -> np.ndarray:
    """float32, with NaN for a missing value. Rounding makes a stored float32 equal to its printed form.

    Args:
        whole: Refuse fractions, so that 4.406, written with a thousands point, is not taken for about 4.
    """
    try:
        numbers = _cast(column, name, pa.float64())
    except pa.ArrowInvalid:
        numbers = _parse_untidy_numbers(_as_text(column, name), name)
    values = numbers.to_numpy(zero_copy_only=False)
    refuse(np.isinf(values), column, name, "a finite number")
    if whole:
        refuse(values > np.floor(values), column, name, "a whole number")
    return values.clip(-_LARGEST, _LARGEST).astype(np.float32)


def read_labels(column: pa.Array, name: str, threshold: float | None) -> np.ndarray:
    """float32, 0 or 1."""
    labels = read_numbers(column, name)
    refuse(np.isnan(labels), column, name, "a label")
    if threshold is not None:
        return (labels >= np.float32(threshold)).astype(np.float32)
    expected = "0 or 1; for a rating, train with dataset.label_threshold, the least that counts as 1"
    refuse((labels != 0) & (labels != 1), column, name, expected)
    return labels


def read_ids(column: pa.Array, name: str) -> pa.StringArray:
    """Text in one spelling, with "" or null for a missing id. Saved encoders depend on these rules.

    The integer 7, the float 7.0 and the text "7.0" are the id "7", which differs from "007".
    """
    if pa.types.is_floating(column.type):
        column = _float_ids(column, name)
    text = _as_text(column, name)
    # Searching the bytes costs far less than any of the rules, and most columns need none.
    data = text_bytes(text)
    if not data.isascii():
        # Systems differ in how they spell accented letters.
        text = pc.utf8_normalize(pc.utf8_trim_whitespace(text), "NFD")
    elif data and np.frombuffer(data, np.uint8).min() <= ord(" "):
        text = pc.utf8_trim_whitespace(text)
    if b"." in data:
        text = pc.replace_substring_regex(text, r"^(-?\d+|[\d-]{10}[T ][\d:]{8})\.0+$", r"\1")
    if b":" in data:
        text = pc.replace_substring_regex(text, r"^([\d-]{10})T([\d:]{8})$", r"\1 \2")
        text = pc.replace_substring_regex(text, r"^([\d-]{10}) 00:00:00$", r"\1")
    if b"T" in data or b"F" in data:
        is_truth = pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"]))
        text = pc.if_else(is_truth, pc.ascii_lower(text), text)
    return text


def is_blank(column: pa.Array) -> bool:
    """Whether there are rows, and none of them has a value."""
    empty = pc.is_null(column, nan_is_null=True)
    if column.type == pa.string():
        empty = pc.or_kleene(empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
    return bool(pc.all(empty).as_py())


def refuse(bad: np.ndarray, column: pa.Array, name: str, expected: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise BadValueError(row, f"column {name!r} holds {_quote(column[row])}, which is not {expected}")


def _float_ids(column: pa.Array, name: str) -> pa.Array:
    """pandas turns integer ids into floats when some are missing. Large ones have lost digits by then."""
    values = column.to_numpy(zero_copy_only=False)
    inexact = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    refuse(inexact, column, name, "an exact id; store ids as text or integers")
    whole = values == np.floor(values)
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))


def _as_text(column: pa.Array, name: str) -> pa.StringArray:
    try:
        return _cast(column, name, pa.string())
    except pa.ArrowInvalid as error:
        raise DataError(f"column {name!r} cannot be read as text: {error}") from error


def _cast(column: pa.Array, name: str, target: pa.DataType) -> pa.Array:
    try:
        # An integer past 2^53 may be rounded when it is a quantity.
        return column.cast(target, safe=not pa.types.is_integer(column.type))
    except pa.ArrowNotImplementedError:
        kind = "one id" if target == pa.string() else "a number"
        raise DataError(f"column {name!r} has type {column.type}, which cannot be read as {kind}") from None


def _parse_untidy_numbers(text: pa.Array, name: str) -> pa.Array:
    tidy = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    tidy = pc.if_else(pc.is_in(tidy, pa.array(MISSING_NUMBERS)), None, tidy)
    digits = pa.array(_TRUTH_WORDS.values()).take(pc.index_in(tidy, pa.array(_TRUTH_WORDS.keys())))
    tidy = pc.coalesce(digits, tidy)
    try:
        return tidy.cast(pa.float64())
    except pa.ArrowInvalid:
        row = _first_unparsable(tidy)
        raise BadValueError(
            row, f"column {name!r} holds {_quote(text[row])}, which is not a number written like -1234.5"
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


def _quote(value: pa.Scalar) -> str:
    return repr(value.as_py())[:60] if value.is_valid else "an empty value"
