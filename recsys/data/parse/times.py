"""A raw column of times as exact nanoseconds since 1970, in UTC."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.config.columns import TIME_UNITS
from recsys.data.arrays import null_where
from recsys.data.errors import BadValueError, DataError
from recsys.data.parse.values import first_failure, read_ids, refuse
from recsys.data.schema import Schema

SECOND = TIME_UNITS["s"]
# A counter, or a count since 1970 in too coarse a unit, falls before this, in 1973.
NEAR_1970 = 10**17
# In int64 these leave room for the difference of any two times, and for a lag.
_EARLIEST, _LATEST = -2 * 10**18, 7 * 10**18
# With time_unit=auto, a number counts in the finest unit that puts it after 1973, or else in seconds.
_UNITS = np.array(list(TIME_UNITS.values()))
_UNIT_STARTS = NEAR_1970 // _UNITS[1:]
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?$"
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d(:\d\d[\d:.]*)?( ?(Z|UTC|[-+]\d\d(:?\d\d)?))?)?$"
_ZONED = r"[T ]\d\d[\d:.]*(Z|[-+]\d\d(:?\d\d)?)$"
# In this order, they turn a written time into its pattern. A date such as 01/02/2024 is left as it is.
_SPELLINGS = {
    r"(:\d\d[\d.]*( ?[AP]M)? ?)(Z\b|[-+]\d\d:?\d\d)": r"\1%z",
    r"^\d{8}T\d{6}": "%Y%m%dT%H%M%S",
    r"(?<!\d)(\d\d?:\d\d:\d\d[.,])\d+": r"\1%f",
    r"(?<!\d)\d\d?:\d\d:\d\d(?![\d:])": "%H:%M:%S",
    r"(?<!\d)\d\d?:\d\d(?![\d:])": "%H:%M",
    r"%H(.*?)[AP]M\b": r"%I\1%p",
    r"\b(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b": "%A",
    r"\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b": "%a",
    r"\b(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b": "%b",
    r"\b(Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]+": "%B",
    r"^\d{4}([-/.])\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"^\d{8}(?=[T ]%)": "%Y%m%d",
    r"^\d\d?\.\d\d?\.\d{4}": "%d.%m.%Y",
    r"^\d\d?([- ])(%b)\1\d\d(?!\d)": r"%d\1\2\1%y",
    r"^(?=.*%b)(.*?)(?<!\d)\d{4}(?!\d)": r"\1%Y",
    r"^(?=.*%b)(.*?)(?<!\d)\d\d?(?!\d)": r"\1%d",
}
_AMBIGUOUS_DATE = re.compile(r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)(?!\d)")
# Dates that are written as one number, by how many digits they have.
_DIGIT_FORMATS = {
    6: ("%Y%m", "%y%m%d", "%m%d%y", "%d%m%y"),
    8: ("%Y%m%d", "%y%m%d%H", "%m%d%Y", "%d%m%Y"),
    10: ("%Y%m%d%H", "%y%m%d%H%M"),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S", "%m%d%Y%H%M", "%d%m%Y%H%M"),
    14: ("%Y%m%d%H%M%S", "%m%d%Y%H%M%S", "%d%m%Y%H%M%S"),
    17: ("%Y%m%d%H%M%S%f",),
}
_SPREADSHEET_DAYS = (30_000, 55_000)  # From 1982 to 2050.
_SAMPLED_TIMES = 1000
_FEWEST_DATES = 8  # Fewer distinct counts could all look like dates by chance.


def read_times(column: pa.Array, schema: Schema) -> np.ndarray:
    """int64. Numbers count in the schema's unit, and a time with no zone is in UTC."""
    kind, name = column.type, str(schema.time)
    refuse(np.asarray(pc.is_null(column, nan_is_null=True)), column, name, "a time")
    if pa.types.is_floating(kind):
        values = column.to_numpy()
        inexact = np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(inexact, column, name, "an exact time; store times as integers or timestamps")
    if len(column) >= _FEWEST_DATES:
        _refuse_dates_as_numbers(column, schema, _FEWEST_DATES)

    def convert(part: pa.Array) -> np.ndarray:
        times = _nanoseconds(part, schema).to_numpy()
        if len(times) and not _EARLIEST <= times.min() <= times.max() <= _LATEST:
            raise pa.ArrowInvalid("out of range")
        return times

    try:
        return convert(column)
    except pa.ArrowInvalid:
        row = first_failure(column, convert)
        refuse(np.arange(len(column)) == row, column, name, _expected(column[row:], schema))
        raise


def find_time_format(sample: pa.Array, schema: Schema) -> str | None:
    """The schema's own, or that of dates such as 11/15/2023 if only one order of their parts fits them."""
    try:
        _refuse_dates_as_numbers(sample.drop_null(), schema, 1)
    except BadValueError as error:
        raise DataError(error.cause) from None
    if schema.form.time_format is not None or sample.type != pa.string():
        return schema.form.time_format
    patterns = _fitting_orders(pc.utf8_trim_whitespace(sample.drop_null()))
    return patterns[0] if len(patterns) == 1 else None


def is_counter(sample: pa.Array, schema: Schema) -> bool:
    """Whether the times are small numbers of no stated unit, such as positions, which only give an order."""
    if schema.time_unit != "auto" or pa.types.is_temporal(sample.type):
        return False
    try:
        seconds = read_times(sample := sample.drop_null(), schema) / SECOND
    except DataError:  # Reading the file refuses it, with its line.
        return False
    if not len(sample) or _are_digits(schema.form.time_format) or not _is_number(sample):
        return False
    if _SPREADSHEET_DAYS[0] <= seconds.min() <= seconds.max() <= _SPREADSHEET_DAYS[1]:
        raise DataError(
            f"column {schema.time!r} holds numbers such as {seconds[0]:g} that look like a spreadsheet's "
            "days; save them as dates, or if they are counts, name their unit in dataset.time_unit"
        )
    return bool(np.median(np.abs(seconds)) < NEAR_1970 / SECOND)


def _is_number(column: pa.Array) -> bool:
    return column.type != pa.string() or bool(re.match(_NUMBER, column[0].as_py().strip()))


def _expected(rest: pa.Array, schema: Schema) -> str:
    """What the first of these values is not, and what to do."""
    expected = "a time from 1907 to 2190"
    if pa.types.is_temporal(rest.type):
        return expected
    if schema.form.time_format is not None:
        return f"{expected}, written like {schema.form.time_format}, which is dataset.time_format"
    if rest.type == pa.string() and (patterns := _fitting_orders(pc.utf8_trim_whitespace(rest))):
        return f"a time that can be read in one way only; give {' or '.join(patterns)} as dataset.time_format"
    unit = "seconds, ms, us or ns since 1970" if schema.time_unit == "auto" else schema.time_unit
    return (
        f"{expected}, written like 2024-05-31 18:30:00 or counted in {unit}; name another unit in "
        "dataset.time_unit, or another spelling in dataset.time_format"
    )


def _nanoseconds(column: pa.Array, schema: Schema) -> pa.Int64Array:
    kind, pattern = column.type, schema.form.time_format
    count = partial(_counted, unit=schema.time_unit)
    if len(column) == 0 or (pa.types.is_integer(kind) and not _are_digits(pattern)):
        return count(column.cast(pa.int64()))
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return column.cast(pa.timestamp("ns")).cast(pa.int64())
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not (kind == pa.string() or is_number):
        raise DataError(f"column {schema.time!r} has type {kind}, which cannot be read as a time")
    if pattern is not None and _are_digits(pattern):
        return _or_else(_by_pattern(text := read_ids(column, ""), pattern), text, _from_iso)
    # A float counts as it is printed, so that it is the same time in any format.
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if pc.all(pc.ascii_is_decimal(text)).as_py():
        return count(text.cast(pa.int64()))
    if pattern is not None:
        return _or_else(
            _by_pattern(text, pattern), text, lambda rest: _either(rest, _NUMBER, count, _from_iso)
        )
    return _either(text, _NUMBER, count, lambda words: _either(words, _ISO, _from_iso, _as_spelled))


def _counted(numbers: pa.Array, unit: str) -> pa.Int64Array:
    """From int64, or from text."""
    if unit == "auto":
        sizes = np.abs(numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        units = pa.array(_UNITS[_UNIT_STARTS.searchsorted(sizes, "right")])
    else:
        units = pa.scalar(TIME_UNITS[unit])
    if numbers.type == pa.int64():
        return pc.multiply_checked(numbers, units)
    exact = pc.multiply(numbers.cast(pa.decimal256(54, 24)), units.cast(pa.decimal256(19)))
    return pc.floor(exact).cast(pa.int64())


def _from_iso(text: pa.StringArray) -> pa.Int64Array:
    text = pc.replace_substring_regex(text, r" ?UTC$", "Z")
    text = pc.replace_substring_regex(text, r"(:\d\d[\d.]*) ([-+Z])", r"\1\2")
    return _either(
        text,
        _ZONED,
        lambda zoned: zoned.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()),
        lambda bare: bare.cast(pa.timestamp("ns")).cast(pa.int64()),
    )


def _as_spelled(text: pa.StringArray) -> pa.Int64Array:
    """Each spelling that can mean one time only, such as `15 Nov 2023 1:05 PM`."""
    first = text.drop_null()[0].as_py()
    pattern = _pattern_of(first)
    if "%d" not in pattern or not _is_whole(pattern) or _by_pattern(pa.array([first]), pattern).null_count:
        raise pa.ArrowInvalid("no known spelling")
    return _or_else(_by_pattern(text, pattern), text, _as_spelled)


def _pattern_of(written: str) -> str:
    pattern = re.sub(r"\s+", " ", written[:100].replace("%", "%%"))
    for part, directive in _SPELLINGS.items():
        pattern = re.sub(part, directive, pattern, count=1, flags=re.IGNORECASE)
    return pattern


def _is_whole(pattern: str) -> bool:
    """Whether all that was written is understood. A zone such as EST must not pass as mere text."""
    directives = re.findall("%.", pattern)
    is_plain = re.fullmatch(r"(%[^%]|[-/.,:T ]|UTC|GMT|Z$)*", pattern)
    return bool(is_plain) and len(set(directives)) == len(directives)


def _fitting_orders(text: pa.StringArray) -> list[str]:
    """For dates like 01/02/2024, the patterns that read the most of them."""
    if not len(text) or not (date := _AMBIGUOUS_DATE.match(first := text[0].as_py())):
        return []
    orders = ("mdY", "dmY") if len(date[2]) == 4 else ("mdy", "dmy", "ymd")
    rest = _pattern_of(first[date.end() :])
    patterns = [date[1].join(f"%{part}" for part in order) + rest for order in orders]
    readings = {pattern: _by_pattern(text, pattern) for pattern in filter(_is_whole, patterns)}
    counts = {pattern: times.null_count for pattern, times in readings.items() if times[0].is_valid}
    return [pattern for pattern, count in counts.items() if count == min(counts.values())]


def _refuse_dates_as_numbers(column: pa.Array, schema: Schema, fewest: int) -> None:
    is_stated = schema.time_unit != "auto" or schema.form.time_format is not None
    if is_stated or pa.types.is_temporal(column.type) or not len(column):
        return
    if not (first := re.fullmatch(r"\s*(\d{6,17})(\.0*)?\s*", str(column[0].as_py()))):
        return
    digits = first[1].zfill(len(first[1]) + (len(first[1]) in (7, 11)))
    # Seconds up to 2030 are what they seem, though their first digits may be a year's.
    if len(digits) == 10 and digits < "19":
        return
    patterns = [pattern for pattern in _DIGIT_FORMATS.get(len(digits), ()) if _is_date(digits, pattern)]
    if patterns:
        spread = column.take(np.linspace(0, len(column) - 1, min(len(column), _SAMPLED_TIMES)).astype(int))
        text = read_ids(spread, str(schema.time)).unique()
        patterns = [
            pattern
            for pattern in patterns
            if len(text) >= fewest and not _by_pattern(text, pattern).null_count
        ]
    if patterns:
        raise BadValueError(
            0,
            f"column {schema.time!r} holds numbers such as {digits} that look like written dates; if they "
            f"are, give {' or '.join(patterns)} as dataset.time_format, and if they are counts, name their "
            "unit in dataset.time_unit",
        )


def _is_date(digits: str, pattern: str) -> bool:
    try:
        return 1970 <= datetime.strptime(digits, pattern).year < 2070
    except ValueError:
        return False


def _are_digits(pattern: str | None) -> bool:
    return pattern is not None and re.fullmatch(r"(%[YymdjHMSf])+(\.%f)?", pattern) is not None


def _by_pattern(text: pa.StringArray, pattern: str) -> pa.Int64Array:
    """Null for a value that does not fit."""
    import pandas as pd  # Slow to import. Arrow's own strptime has no %f, and takes 30 February.

    coded = text.dictionary_encode()
    values = coded.dictionary
    fits = pc.match_substring_regex(values, r"\d")  # pandas also takes "now".
    if _are_digits(pattern):
        # strptime would split a number that is too short anywhere. An integer has lost its first zero.
        width = len(datetime(2000, 1, 1).strftime(pattern.removesuffix("%f")))
        values = values if pattern.startswith("%Y") else pc.utf8_lpad(values, width, "0")
        shortest = width - (not pattern.startswith("%Y"))
        fits = pc.and_(fits, pc.greater_equal(pc.utf8_length(coded.dictionary), shortest))
    try:
        found = pd.to_datetime(
            null_where(pc.invert(fits), values).to_numpy(zero_copy_only=False),
            format=pattern.replace("%-", "%"),
            errors="coerce",
            utc=True,
        )
    except (ValueError, re.error) as error:
        raise DataError(
            f"dataset.time_format is {pattern!r}, which is no strptime pattern: {error}"
        ) from None
    in_range = (found.year >= 1900) & (found.year <= 2200)
    return pa.array(found.where(in_range).as_unit("ns")).cast(pa.int64()).take(coded.indices)


def _or_else(times: pa.Array, text: pa.StringArray, read: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`times`, with `read` of the text that they lack."""
    if times.null_count == text.null_count:
        return times
    return pc.coalesce(times, read(null_where(times.is_valid(), text)))


def _either(
    text: pa.StringArray,
    pattern: str,
    matched: Callable[[pa.Array], pa.Array],
    other: Callable[[pa.Array], pa.Array],
) -> pa.Array:
    matches = pc.match_substring_regex(text, pattern)
    if not pc.any(matches).as_py():
        return other(text)
    return _or_else(matched(null_where(pc.invert(matches), text)), text, other)
