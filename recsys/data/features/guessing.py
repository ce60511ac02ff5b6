"""What some values of a column say about its role."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import is_blank, is_list, null_where, plain, text_bytes
from recsys.data.errors import BadValueError, DataError
from recsys.data.features.parsing import split_items
from recsys.data.features.values import EXPONENT_NUMBER, tidy_numbers
from recsys.data.schema import Schema

_PLAIN_NUMBER = rf"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d+)?$|^{EXPONENT_NUMBER}$"
_WEIGHTED_ITEM = r"^[^:]+:\s*-?\d*\.\d+(e[-+]?\d+)?\s*$"
WHOLE_FLOATS = "whole floats"
_FEWEST_NUMBERS = 50
# Such as 12,5 or $1,234.50. These are refused as numbers, where they would pass unnoticed as ids.
_DRESSED_NUMBER = (
    r"^[-+(\x{2212}]?[$€£¥]? ?(\d+|\d{1,3}([.,'\x{a0}\x{202f}]\d{3})+)([.,]\d+)?[ \x{a0}]?[%$€£¥)]?$"
    r"|^-?\d+\.\d+ ?[a-z]{1,3}$"
)


def guess_role(column: pa.Array, name: str, typed: bool, separator: str) -> tuple[str, str | None]:
    """A role, and the reason to doubt it if there is one."""
    kind = column.type
    if is_list(kind):
        items = plain(column.flatten())
        if pa.types.is_nested(items.type) or guess_role(items, name, False, separator)[0] == "dense":
            raise DataError(
                f"column {name!r} holds lists of something other than ids; name it in dataset.list_weights, "
                "dataset.vectors, dataset.lists or dataset.ignore"
            )
        return "lists", None
    if pa.types.is_nested(kind):
        raise DataError(f"column {name!r} has type {kind}; flatten it, or name it in dataset.ignore")
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        if fractions := fraction_count(column):
            return "dense", _doubt_of_fractions(fractions, column)
        return "dense" if typed else "categorical", None if is_blank(column) else WHOLE_FLOATS
    if kind != pa.string():
        return "categorical", None

    text = tidy_numbers(column)
    if not typed and _share(text, f"{_PLAIN_NUMBER}|{_DRESSED_NUMBER}") > 0.5:
        dressed = _share(text, f"{_PLAIN_NUMBER}|{_DRESSED_NUMBER}") > _share(text, _PLAIN_NUMBER)
        if (fractions := int(has_fraction(text).sum())) or dressed:
            return "dense", None if dressed else _doubt_of_fractions(fractions, text)
        if b"." in text_bytes(text):
            return "categorical", WHOLE_FLOATS
    content = text_bytes(text)  # Searching it is far quicker than matching each value.
    for mark in dict.fromkeys((separator, "|", "^")):
        may_match = any(part.encode() in content for part in (mark, "[", "{"))
        if may_match and text.null_count < len(text) and _share(text, rf"\Q{mark}\E|^[\[{{].*[\]}}]$") > 0.05:
            doubt_of_pairs(text, name, Schema("", (), (), list_separator=mark))
            joined = "" if mark == separator else f" and set dataset.list_separator to {mark!r}"
            return (
                "categorical",
                f"is read as one id a row; if it holds lists, name it in dataset.lists{joined}",
            )
    return "categorical", None


def _doubt_of_fractions(fractions: int, column: pa.Array) -> str | None:
    count = len(column) - column.null_count
    if count < _FEWEST_NUMBERS or fractions > max(count / 200, 1):
        return None
    return (
        f"is read as amounts, though only {fractions} of its first {count:,} numbers is not whole; "
        "name it in dataset.categorical if it holds ids, or else in dataset.dense"
    )


def doubt_of_pairs(column: pa.Array, name: str, schema: Schema) -> str | None:
    """As an id, `3:0.5` would have nothing to do with `3:0.6`."""
    try:
        items = split_items(column, name, schema)[1]
    except BadValueError:  # Reading the file refuses it, with its line.
        return None
    if items.type != pa.string() or b":" not in text_bytes(items):
        return None
    remedy = f"to read them as ids and their weights, set dataset.list_weights=[[{name},{name}]]"
    if _share(items, _WEIGHTED_ITEM) > 0.5:
        raise DataError(f"column {name!r} holds lists of id:weight pairs; {remedy}")
    return f"may hold id:weight pairs; {remedy}" if _share(items, r"^\s*\d+:[\d.]+\s*$") > 0.5 else None


def is_rounded(column: pa.Array) -> bool:
    if column.type == pa.string():
        numbers = _plain_numbers(tidy_numbers(column))
    elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    else:
        return False
    distinct = np.unique(numbers[np.abs(numbers) < 1e38])
    return len(np.unique(distinct.astype(np.float32))) < len(distinct) / 2


def fraction_count(column: pa.Array) -> int:
    numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return int((numbers > np.floor(numbers)).sum())


def _share(text: pa.StringArray, pattern: str) -> float:
    """Of the values that are there, or 1 if there are none."""
    share = pc.mean(pc.match_substring_regex(text, pattern)).as_py()
    return 1.0 if share is None else share


def _plain_numbers(text: pa.StringArray) -> np.ndarray:
    """NaN for other values."""
    numbers = null_where(pc.invert(pc.match_substring_regex(text, _PLAIN_NUMBER)), text)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def is_mostly_numbers(text: pa.StringArray) -> bool:
    return _share(tidy_numbers(text), _PLAIN_NUMBER) > 0.5


def has_fraction(text: pa.StringArray) -> np.ndarray:
    numbers = _plain_numbers(tidy_numbers(text))
    return numbers > np.floor(numbers)
