"""Raw Arrow columns as labels, numbers and ids, whatever type they were stored in."""

import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import is_binary, null_where, text_bytes
from recsys.data.errors import BadValueError, DataError
from recsys.data.schema import BINARY, Schema, listed

MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
_TRUTH_WORDS = {"false": "0", "no": "0", "true": "1", "yes": "1"}
_CAPITAL_TRUTHS = ["True", "TRUE", "False", "FALSE"]
_LARGEST = np.finfo(np.float32).max
_PLAIN_LABELS = {*_TRUTH_WORDS, "0", "1"}
# With a point or a sign, as Java and R write it. 12e34567 is a hex id.
EXPONENT_NUMBER = r"-?\d(\.\d+[eE]\+?|[eE]\+)\d\d?"
_ROUNDED_NUMBER = r"^\d(\.\d{1,5})?E\+(1[1-9]|[2-9]\d)$"  # As Excel saves one of 12 digits or more.
_UNUSUAL_TIME = r"^([\d-]{10}[T ])?\d\d:\d\d($|[^:]|:\d\d.)"  # With no seconds, or something after them.
_INSTANT = r"^(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(\.\d+)? ?(UTC|Z|[-+]\d\d(?::?\d\d)?)$"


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


def read_labels(column: pa.Array, name: str, schema: Schema) -> np.ndarray:
    """float32, in the range of the label's kind. One of `dataset.labels` may be empty, which gives NaN."""
    if schema.form.positives and not schema.labels and (labels := _named_labels(column, schema)) is not None:
        return labels
    remedy = f"for other numbers, set tasks.{name}.kind"
    soft = f"for rates from 0 to 1, set tasks.{name}.kind=soft"
    if schema.labels:
        labels = read_numbers(column, name)
    else:
        other_values = "for a label of other values, name those that count as 1 in dataset.positive"
        remedy = (
            f"for a rating, train with dataset.label_threshold, the least that counts as 1; {other_values}"
        )
        soft = f"for rates from 0 to 1, train with dataset.labels=[{name}] and +tasks.{name}.kind=soft"
        try:
            labels = read_numbers(column, name)
        except BadValueError as error:
            raise BadValueError(error.row, f"{error.cause}; {other_values}") from None
        refuse(np.isnan(labels), column, name, "a label")
    if schema.label_threshold is not None:
        return (labels >= np.float32(schema.label_threshold)).astype(np.float32)
    kind, is_no_rate = schema.targets[name], (labels < 0) | (labels > 1)
    if kind == BINARY:
        is_other = is_no_rate | ((labels > 0) & (labels < 1))
        refuse(is_other, column, name, f"0 or 1; {remedy if is_no_rate.any() else soft}")
    elif kind == "soft":
        refuse(is_no_rate, column, name, f"from 0 to 1; {remedy}")
    elif kind == "log_regression":
        refuse(labels < 0, column, name, f"at least 0; {remedy}")
    return labels


def _named_labels(column: pa.Array, schema: Schema) -> np.ndarray | None:
    """By `form.positive`. None for 0 and 1, which a model of words, or of -1 and 1, takes too."""
    name, words, positives = schema.label, label_words(column, schema.label), positive_words(schema)
    refuse(np.asarray(pc.equal(words, "")), column, name, "a label")
    found, known = {*words.unique().to_pylist()}, {*positives, *schema.negatives}
    are_words = schema.negatives and _PLAIN_LABELS.isdisjoint(known)
    are_ratings = len(known) > 2 and all(map(str.isdigit, known))
    if found <= _PLAIN_LABELS and ((are_words and not are_ratings) or positives == ("1",)):
        return None
    if schema.negatives:
        expected = (
            f"{listed(positives)} of dataset.positive, or {listed(schema.negatives)}, which training took "
            "for 0; write it as one of those, or add it to dataset.positive"
        )
        refuse(~np.asarray(pc.is_in(words, pa.array(known))), column, name, expected)
    elif len(found) > 1 and found.isdisjoint(positives):
        raise DataError(
            f"dataset.positive is {listed(positives)}, but {name!r} holds {listed(sorted(found))}"
        )
    return np.asarray(pc.is_in(words, pa.array(positives))).astype(np.float32)


def read_weights(column: pa.Array, name: str) -> np.ndarray:
    weights = read_numbers(column, name)
    refuse(~(weights >= 0), column, name, "a weight of at least 0")
    return weights


def label_words(column: pa.Array, name: str) -> pa.StringArray:
    """In one spelling, with "" for a missing one."""
    return pc.utf8_lower(read_ids(column, name)).fill_null("")


def positive_words(schema: Schema) -> tuple[str, ...]:
    return tuple(label_words(pa.array(schema.form.positives, pa.string()), schema.label).to_pylist())


def read_ids(
    column: pa.Array, name: str, rules: int = Schema.id_rules, *, exact: bool = False
) -> pa.StringArray:
    """Text in one spelling, with "" or null for a missing id. Saved encoders depend on these rules.

    The integer 7, the float 7.0 and the text "7.0" are the id "7", which differs from "007". From `rules` 2
    on, so is "7.0E0", and one instant is one id, whatever its unit or zone. With `exact`, an id that a
    spreadsheet has rounded is refused, since many would become one.
    """
    if is_binary(column.type):
        column = _binary_ids(column, rules)
    elif pa.types.is_timestamp(column.type) and rules > 1:
        column = column.cast(pa.timestamp(column.type.unit))  # In UTC.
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
    if rules > 1 and (b"." in data or b"+" in data) and (b"e" in data or b"E" in data):
        if exact and b"E+" in data:
            is_rounded = np.asarray(pc.match_substring_regex(text, _ROUNDED_NUMBER).fill_null(False))
            refuse(is_rounded, text, name, "an exact id; a spreadsheet rounds long ids unless they are text")
        text = _respelled(text, f"^{EXPONENT_NUMBER}$", _without_exponent)
    if rules > 1 and b":" in data and pc.any(pc.match_substring_regex(text, _UNUSUAL_TIME)).as_py():
        text = _respelled(text, _INSTANT, _in_utc)
        text = pc.replace_substring_regex(text, r"^([\d-]{10})[T ](\d\d:\d\d)$", r"\1 \2:00")
        if b"." in data:
            text = pc.replace_substring_regex(text, r"^([\d-]{10})T([\d:]{8}\.\d+)$", r"\1 \2")
            fraction = r"^((?:[\d-]{10} )?\d\d:\d\d:\d\d)(?:(\.\d*[1-9])|\.)0+$"
            text = pc.replace_substring_regex(text, fraction, r"\1\2")
    if b"." in data:
        text = pc.replace_substring_regex(text, r"^(-?\d+|[\d-]{10}[T ][\d:]{8})\.0+$", r"\1")
    if b":" in data:
        if b"T" in data:
            text = pc.replace_substring_regex(text, r"^([\d-]{10})T([\d:]{8})$", r"\1 \2")
        text = pc.replace_substring_regex(text, r"^([\d-]{10}) 00:00:00$", r"\1")
    if (b"T" in data or b"F" in data) and any(word.encode() in data for word in _CAPITAL_TRUTHS):
        is_truth = pc.is_in(text, pa.array(_CAPITAL_TRUTHS))
        text = pc.if_else(is_truth, pc.ascii_lower(text), text)
    return text


def tidy_numbers(column: pa.StringArray) -> pa.StringArray:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    return null_where(pc.is_in(text, pa.array(MISSING_NUMBERS)), text)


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


def _binary_ids(column: pa.Array, rules: int) -> pa.Array:
    """Bytes that are text are that text. Others are spelled as a UUID if there are 16, or else in hex."""
    with suppress(pa.ArrowInvalid):
        text = column.cast(pa.large_binary()).cast(pa.string())
        if rules == 1 or pc.all(pc.ascii_is_printable(text), min_count=0).as_py():
            return text

    def spell(value: bytes) -> str:
        if (word := value.decode(errors="surrogateescape")).isprintable():
            return word
        return str(UUID(bytes=value)) if len(value) == 16 else value.hex()

    return pa.array([None if value is None else spell(value) for value in column.to_pylist()], pa.string())


def _respelled(text: pa.StringArray, pattern: str, spell: Callable[[str], str]) -> pa.StringArray:
    """`spell` of each distinct value that matches."""
    found = text.filter(pc.match_substring_regex(text, pattern)).unique()
    spelled = pa.array([spell(value) for value in found.to_pylist()], pa.string())
    return pc.coalesce(spelled.take(pc.index_in(text, found)), text) if len(found) else text


def _without_exponent(text: str) -> str:
    number = Decimal(text)
    return str(int(number)) if number == int(number) else text


def _in_utc(text: str) -> str:
    moment, fraction, zone = re.findall(_INSTANT, text)[0]
    try:
        utc = datetime.fromisoformat(moment + zone.replace("UTC", "Z")).astimezone(UTC)
    except (ValueError, OverflowError):
        return text
    return f"{utc.replace(tzinfo=None)}{fraction}"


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
        row = first_failure(tidy, lambda part: part.cast(pa.float64()))
        cause = f"column {name!r} holds {_quote(text[row])}, which is not a number written like -1234.5"
        raise BadValueError(row, cause + _advice_on_commas(tidy, tidy[row].as_py())) from None


def _advice_on_commas(numbers: pa.StringArray, value: str) -> str:
    """With decimal commas, 1,204 is about 1. So they are advised only where no comma can be anything else."""
    if not re.fullmatch(r"[-+]?[\d.]*,[\d.,]+", value):
        return ""
    with_commas = numbers.filter(pc.match_substring_regex(numbers, r"^[-+]?[\d.]*,[\d.,]+$"))
    between_thousands = pc.match_substring_regex(with_commas, r"^[-+]?[1-9]\d{0,2}(,\d\d\d)+(\.\d*)?$")
    if pc.mean(between_thousands).as_py() > 0.5:
        return "; save the numbers with no commas between thousands, and with a point before any fraction"
    if pc.any(pc.match_substring_regex(numbers, r"^[-+]?\d*\.(\d\d?|\d{4,})$")).as_py():
        return "; other rows have a decimal point, so write this one so too"
    return "; if the comma is a decimal one, set dataset.decimal=comma"


def first_failure(column: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """The row, since Arrow does not say where a cast failed."""

    def fails(last: int) -> bool:
        try:
            convert(column[: last + 1])
        except pa.ArrowInvalid:
            return True
        return False

    return bisect_left(range(len(column)), True, key=fails)


def _quote(value: pa.Scalar) -> str:
    try:
        return repr(value.as_py())[:60] if value.is_valid else "an empty value"
    except (ValueError, OverflowError):  # Such as a date that Python has no year for.
        return f"a value of type {value.type}"
