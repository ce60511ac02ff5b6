"""Raw rows in the one form that fitting and encoding take, so that text is worked on once."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import (
    MISSING_HASH,
    bag_lengths,
    hash_text,
    is_blank,
    is_list,
    make_bags,
    plain,
    text_bytes,
)
from recsys.data.errors import BadValueError, DataError
from recsys.data.schema import Schema

_MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
_TRUTH_WORDS = {"false": "0", "no": "0", "true": "1", "yes": "1"}
_LARGEST = np.finfo(np.float32).max
MAX_BAG_IDS = 65_536


def parse_rows(rows: pa.Table, schema: Schema) -> pa.Table:
    """Labels and numbers become float32, ids their uint64 hashes, and bags lists of those.

    `rows` has the schema's own column names. The label may be absent.
    """
    raw = {name: plain(column) for name, column in zip(rows.column_names, rows.columns, strict=True)}
    parsed = {}
    if schema.label in raw:
        parsed[schema.label] = read_labels(raw[schema.label], schema.label, schema.label_threshold)
    for name in schema.dense:
        try:
            parsed[name] = read_numbers(
                raw[name], name, whole=schema.criteo and raw[name].type == pa.string()
            )
        except BadValueError as error:
            remedy = "; if it holds ids, train with it in dataset.categorical or dataset.lists"
            raise BadValueError(error.row, error.cause + ("" if schema.criteo else remedy)) from None
    for name in schema.categorical:
        parsed[name] = hash_text(read_ids(raw[name], name))
    for name in schema.lists:
        weight_name = schema.list_weights.get(name)
        weights = None if weight_name is None else (raw[weight_name], weight_name)
        parsed[name], bag_weights = read_bags(raw[name], name, schema.list_separator, weights)
        if bag_weights is not None:
            parsed[weights_column(name)] = bag_weights
    return pa.table(parsed)


def without_unused_label(rows: pa.Table, schema: Schema, *, wanted: bool = True) -> pa.Table:
    """Rows to be scored may have a label column with nothing in it."""
    if schema.label in rows.column_names and (not wanted or is_blank(plain(rows[schema.label]))):
        return rows.drop_columns(schema.label)
    return rows


def weights_column(name: str) -> str:
    """Where parsed rows keep a list's weights. No raw column has this name, as those are trimmed."""
    return f" {name} weights"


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


def read_bags(
    column: pa.Array, name: str, separator: str, weights: tuple[pa.Array, str] | None = None
) -> tuple[pa.LargeListArray, pa.LargeListArray | None]:
    """Each row's id hashes and, given a column of `weights` and its name, their weights.

    Empty items are left out, and a missing value is an empty bag.
    """
    lengths, items = _split(column, name, separator)
    with _rows_of_items(lengths):
        hashes = hash_text(read_ids(items, name))
    kept = hashes != MISSING_HASH
    kept_lengths = np.diff(np.concatenate([[0], kept.cumsum()])[lengths.cumsum()], prepend=0)
    bags = make_bags(kept_lengths, hashes[kept])
    if weights is None:
        return bags, None

    weight_column, weight_name = weights
    counts, items = _split(weight_column, weight_name, separator)
    refuse(counts != lengths, weight_column, weight_name, f"one weight for each id in {name!r}")
    with _rows_of_items(lengths):
        values = read_numbers(items, weight_name)
        refuse(np.isnan(values) & kept, items, weight_name, "a weight")
    return bags, make_bags(kept_lengths, values[kept])


def tidy_numbers(column: pa.StringArray) -> pa.StringArray:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    return pc.if_else(pc.is_in(text, pa.array(_MISSING_NUMBERS)), None, text)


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
    tidy = tidy_numbers(text)
    digits = pa.array(_TRUTH_WORDS.values()).take(pc.index_in(tidy, pa.array(_TRUTH_WORDS.keys())))
    tidy = pc.coalesce(digits, tidy)
    try:
        return tidy.cast(pa.float64())
    except pa.ArrowInvalid:
        # Arrow does not say where a cast failed.
        row = bisect_left(range(len(tidy)), True, key=lambda last: _is_unparsable(tidy[: last + 1]))
        raise BadValueError(
            row, f"column {name!r} holds {_quote(text[row])}, which is not a number written like -1234.5"
        ) from None


def _is_unparsable(text: pa.Array) -> bool:
    try:
        text.cast(pa.float64())
    except pa.ArrowInvalid:
        return True
    return False


def _quote(value: pa.Scalar) -> str:
    return repr(value.as_py())[:60] if value.is_valid else "an empty value"


def _split(column: pa.Array, name: str, separator: str) -> tuple[np.ndarray, pa.Array]:
    """The number of items in each row, and all the items."""
    if not is_list(column.type):
        text = column if column.type == pa.string() else read_ids(column, name)
        if b"[" in text_bytes(text):
            text = _join_printed_lists(text, separator)
        column = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), separator)
    lengths = bag_lengths(column)
    if lengths.max(initial=0) > MAX_BAG_IDS:
        row = int(lengths.argmax())
        raise BadValueError(
            row, f"column {name!r} holds {lengths[row]:,} items; the limit is {MAX_BAG_IDS:,}"
        )
    return lengths, plain(column.flatten())


def _join_printed_lists(text: pa.StringArray, separator: str) -> pa.StringArray:
    """A list column that is saved as CSV becomes `[1, 2]`, `[1 2]` or `['a', 'b']`."""
    joint = separator.replace("\\", "\\\\")
    inner = pc.replace_substring_regex(text, r"""^\s*\[\s*['"]?|['"]?\s*\]\s*$""", "")
    forms = {
        r"""(?s)^\s*\[\s*['"].*['"]\s*\]\s*$""": r"""['"](\s*,\s*|\s+)['"]""",
        r"^\s*\[[^\[\]]*,[^\[\]]*\]\s*$": ",",
        r"^\s*\[[-+.e\d\s]*\]\s*$": r"\s+",
    }
    for form, between in forms.items():
        joined = pc.replace_substring_regex(inner, between, joint)
        text = pc.if_else(pc.match_substring_regex(text, form), joined, text)
    return text


@contextmanager
def _rows_of_items(lengths: np.ndarray) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise BadValueError(int(lengths.cumsum().searchsorted(error.row, "right")), error.cause) from None
