"""What some values of a column say about its role."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import is_blank, is_list, null_where, text_bytes
from recsys.data.errors import BadValueError, DataError
from recsys.data.parse.rows import split_items
from recsys.data.parse.values import EXPONENT_NUMBER, read_ids, read_numbers, tidy_numbers
from recsys.data.schema import Schema

_PLAIN_NUMBER = rf"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d+)?$|^{EXPONENT_NUMBER}$"
_WEIGHTED_ITEM = r"^[^:]+:\s*-?\d*\.\d+(e[-+]?\d+)?\s*$"
_FEWEST_NUMBERS = 50
# Such as 12,5 or $1,234.50. These are refused as numbers, where they would pass unnoticed as ids.
_DRESSED_NUMBER = (
    r"^[-+(\x{2212}]?[$€£¥]? ?(\d+|\d{1,3}([.,'\x{a0}\x{202f}]\d{3})+)([.,]\d+)?[ \x{a0}]?[%$€£¥)]?$"
    r"|^-?\d+\.\d+ ?[a-z]{1,3}$"
)
_GROUPED_NUMBER = rf"{_DRESSED_NUMBER}|^\D?\d{{1,3}}( \d{{3}})*([.,]\d+)?$"
# Two numbers joined by a point, with more digits than a float is printed with.
_DOTTED_ID = r"^\d{7,}\.\d{10,}$"
_PRINTED_LIST = (
    r"(?s)^(\[.*\]|\{[^:]*\}|array\[.*\]|\(-?\d+\.\d[-+e\d]*(,\s*[-+.e\d]+)+\)"
    r"|(array|tensor|c|list|(dense)?vector|arrayseq|arraybuffer|wrappedarray)\(.*\))$"
)
# The first two seldom occur in one id. The others do, so their items must look like ids too.
_LIST_MARKS, _COMMON_MARKS = ("|", "^"), (";", ",", " ", "\t", "::", ">", "#")
_FILLER = re.compile(r"0+|-1|-9+|9{4,}|[\W_]*(pad|padding|unk|na|nan|none|null)[\W_]*", re.IGNORECASE)

# What the last word of a column's name says of its numbers.
_ID_WORD = re.compile(r"(u|uu|gu|user|item|client|visitor|session)?id|key|sku|(zip|post)?code|zip")
_ENTITY_WORD = re.compile(
    r"\w{4,}(?<!pa)id|ids|no|nr|idx|row|hash|user|item|customer|client|visitor|session|product"
    r"|movie|video|ad|campaign|brand|shop|store|seller|author|query|category|city"
)
_AMOUNT_WORD = re.compile(
    r"ms|millis|(milli)?seconds|secs?|minutes|mins|hours|days|duration|(play|watch|dwell)?time|age"
    r"|cents|micros|usd|eur|price|cost|amount|revenue|spend|income|salary|balance|budget|bid|paid"
    r"|count|cnt|total|sum|quantity|qty|views|clicks|impressions|likes|followers|bytes|length|distance"
    r"|score|points"
)
_AMOUNT_PREFIXES = ("n", "num")
_MOST_LEVELS = 100  # So few amounts are learned as well one by one, as ids.
_ORDER_BINS = 16


@dataclass(frozen=True)
class Guess:
    """A role, and what goes with it.

    Attributes:
        warning: The reason to doubt it.
        is_whole: Whether these are whole numbers whose role could well be the other of amounts and ids.
        separator: What joins the items of lists or vectors in text.
    """

    role: str
    warning: str | None = None
    is_whole: bool = False
    separator: str | None = None


def guess_role(column: pa.Array, name: str, typed: bool, separator: str, labels: Sequence[pa.Array]) -> Guess:
    """`labels` are those of the same rows."""
    kind = column.type
    if is_list(kind):
        return Guess(_role_of_lists(column, name, separator))
    if pa.types.is_nested(kind):
        raise DataError(f"column {name!r} has type {kind}; flatten it, or name it in dataset.ignore")
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if _are_named_ids(numbers, name):
            return Guess("categorical")
        if fractions := fraction_count(column):
            return Guess("dense", _warning_of_fractions(fractions, column, name))
        return Guess("dense", is_whole=not is_blank(column))
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return Guess("dense", is_whole=True) if _are_amounts(numbers, name, labels) else Guess("categorical")
    if kind != pa.string() or (text := tidy_numbers(column)).null_count == len(text):
        return Guess("categorical")
    plain_share = _share(text, _PLAIN_NUMBER)
    if plain_share < 1 and (listed := _guess_lists(column, name, separator)):
        return listed
    if typed or (share := _share(text, f"{_PLAIN_NUMBER}|{_DRESSED_NUMBER}")) <= 0.5:
        return Guess("categorical")
    if holds_ids(text, name) and (share == plain_share or _ID_WORD.fullmatch(_words(name)[-1])):
        return Guess("categorical")
    if share > plain_share:
        return Guess("dense")
    if fractions := int(has_fraction(text).sum()):
        return Guess("dense", _warning_of_fractions(fractions, text, name))
    if plain_share > 0.9 and _share(text, r"^0\d") == 0 and _are_amounts(_plain_numbers(text), name, labels):
        return Guess("dense", is_whole=True)
    return Guess("categorical", is_whole=b"." in text_bytes(text))


def holds_ids(text: pa.StringArray, name: str) -> bool:
    """Whether numbers in text are ids, with a point in them or not."""
    text = tidy_numbers(text)
    return _share(text, _DOTTED_ID) > 0.5 or _are_named_ids(_plain_numbers(text), name)


def _are_named_ids(numbers: np.ndarray, name: str) -> bool:
    """`user_id` holds ids, but `ctr_by_user_id` and `views_per_user` hold amounts."""
    words, numbers = _words(name), numbers[~np.isnan(numbers)]
    if words[0] in _AMOUNT_PREFIXES or {"per", "by"} & {*words} or any(map(_AMOUNT_WORD.fullmatch, words)):
        return False
    is_id = bool(_ID_WORD.fullmatch(words[-1]))
    if _are_few(int((numbers > np.floor(numbers)).sum()), len(numbers)):
        return is_id or bool(_ENTITY_WORD.fullmatch(words[-1]))
    return is_id and len(words) <= 2 and bool(numbers.min() >= 1)


def names_ids(name: str) -> bool:
    """Whether a column's name says that it holds ids."""
    return any(words.fullmatch(_words(name)[-1]) for words in (_ID_WORD, _ENTITY_WORD))


def _are_few(fractions: int, count: int) -> bool:
    return fractions == 0 or (count >= _FEWEST_NUMBERS and fractions <= max(count / 200, 1))


def _words(name: str) -> list[str]:
    """`playTimeMs` and `play_time_ms_7d` give the same."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"\d+[dhw]?\b", "", name.replace("_", " ")))
    return [word.lower() for word in words] or [""]


def _are_amounts(numbers: np.ndarray, name: str, labels: Sequence[pa.Array]) -> bool:
    """Whole numbers are ids, unless they are many, and their name or their labels show them to be amounts."""
    words, rows = _words(name), np.flatnonzero(~np.isnan(numbers))
    distinct, firsts = np.unique(numbers[rows], return_index=True)
    if len(distinct) <= _MOST_LEVELS or names_ids(name):
        return False
    # Times and long codes lie close together, far from 0. Longer ids are past float64's integers.
    if distinct[0] > max(distinct[-1] / 2, 10**7) or distinct[-1] >= 2**53:
        return False
    if _AMOUNT_WORD.fullmatch(words[-1]) or words[0] in _AMOUNT_PREFIXES:
        return True
    # Ids that are numbered by popularity or age tell of the label too, but they repeat, or leave no gaps.
    numbers_rows = len(distinct) == len(rows) and np.median(np.diff(distinct)) == 1
    if len(distinct) < len(rows) / 4 or numbers_rows:
        return False
    return any(_follows_order(label.take(rows[firsts])) for label in labels)


def _follows_order(labels: pa.Array) -> bool:
    """Whether neighbouring labels are alike, by far more than chance gives."""
    try:
        values = read_numbers(labels, "")
    except DataError:
        values = read_ids(labels, "").fill_null("").dictionary_encode().indices.to_numpy()
    values = values[~np.isnan(values)]
    if len(values) < _MOST_LEVELS or values.min() == values.max():
        return False
    is_high = values > min(np.median(values), values[values < values.max()].max())
    explained = np.var([part.mean() for part in np.array_split(is_high, _ORDER_BINS)]) / is_high.var()
    return bool(explained > 0.02 + 4 * _ORDER_BINS / len(values))


def _guess_lists(column: pa.StringArray, name: str, separator: str) -> Guess | None:
    if _share(tidy_numbers(column), _PRINTED_LIST) > 0.9:
        return Guess(_role_of_lists(column, name, separator))
    if (mark := find_separator(column, separator)) is not None:
        return Guess(_role_of_lists(column, name, mark), separator=mark)
    for mark in (separator, *_LIST_MARKS):
        if mark.encode() in text_bytes(column) and _share(tidy_numbers(column), rf"\Q{mark}\E") > 0.5:
            warning_of_pairs(column, name, Schema("", (), (), list_separator=mark))
            warning = f"is read as one id a row; if {mark!r} joins lists in it, name it in dataset.lists"
            return Guess("categorical", warning)
    return None


def find_separator(column: pa.StringArray, separator: str, *, is_named: bool = False) -> str | None:
    """What joins lists in this text, if it holds lists. Titles, dates and keys of two parts do not.

    Args:
        is_named: A setting says that it does.
    """
    text = tidy_numbers(column).drop_null()
    if _share(text, _PRINTED_LIST) > 0.5:
        return None
    content = text_bytes(text)  # Searching it is far quicker than matching each value.
    for mark in dict.fromkeys((separator, *_LIST_MARKS, *_COMMON_MARKS)):
        if mark.encode() not in content or _share(text, rf"\Q{mark}\E") <= 0.05:
            continue
        lists = pc.split_pattern_regex(text, " +") if mark == " " else pc.split_pattern(text, mark)
        lengths, items = pc.list_value_length(lists).to_numpy(), pc.utf8_trim_whitespace(lists.flatten())
        varies, longest = lengths.min() < lengths.max(), lengths.max()
        if is_named and mark != " ":
            return mark
        if mark == separator or mark in _LIST_MARKS:
            # Lists have items in common, unlike ids that happen to hold the mark.
            distinct = pc.split_pattern(text.unique(), mark).flatten()
            if (varies or longest > 3) and len(distinct.unique()) < 0.9 * len(distinct):
                return mark
            if not varies and _share(items, _PLAIN_NUMBER) > 0.95 and has_fraction(items).mean() > 0.5:
                return mark  # Vectors.
        elif not is_named and longest < 5 and _are_grouped_numbers(text):
            continue
        elif _share(items, rf"^[a-z_]*\d\w*(:[\d.]+)?$|{_PLAIN_NUMBER}") > 0.95:
            if is_named or varies or longest > 3 or has_fraction(items).mean() > 0.5:
                return mark
        elif varies and _share(items, r"^[\w-]+$") > 0.95 and 2 * len(items.unique()) < len(text.unique()):
            return mark  # Tags, as a few words make many values.
    return None


def _are_grouped_numbers(text: pa.StringArray) -> bool:
    """Such as 1,204 or 12,5. A few values such as 8,27,65 show that the others are lists too."""
    others = text.filter(pc.invert(pc.match_substring_regex(text, _GROUPED_NUMBER)))
    triples = others.filter(pc.match_substring_regex(others, r"^\d+([, ]\d+){2,}$"))
    return len(others) < len(text) / 10 and len(triples.unique()) < 3


def _role_of_lists(column: pa.Array, name: str, separator: str) -> str:
    schema = Schema("", (), (), list_separator=separator)
    try:
        lengths, items = split_items(column, name, schema)
    except BadValueError:  # Reading the file refuses it, with its line.
        return "lists"
    if items.type == pa.string():
        are_numbers = is_mostly_numbers(items) and has_fraction(items).any() and not holds_ids(items, name)
    else:
        are_numbers = pa.types.is_floating(items.type) and fraction_count(items) > 0
    if are_numbers and len(set(lengths[lengths > 0].tolist())) == 1:
        return "vectors"
    if are_numbers or pa.types.is_nested(items.type):
        raise DataError(
            f"column {name!r} holds lists of something other than ids; name it in dataset.list_weights, "
            "dataset.vectors, dataset.lists or dataset.ignore"
        )
    return "lists"


def find_padding(column: pa.Array, name: str, schema: Schema) -> str | None:
    """The id that fills short lists up to one length, at their start or their end."""
    with suppress(DataError):  # Reading the file refuses it, with its line.
        lengths, items = split_items(column, name, schema)
        if not lengths.any() or (width := lengths[lengths > 0].min()) < 2:
            return None
        ids = read_ids(items, name).fill_null("")
        for filler in filter(_FILLER.fullmatch, ids.unique().to_pylist()):
            is_filler = np.asarray(pc.equal(ids, filler))
            shortest = is_filler[np.repeat(lengths == width, lengths)].reshape(-1, width)
            for cells in (shortest, shortest[:, ::-1]):
                runs = np.logical_and.accumulate(cells, axis=1).sum(axis=1)
                # A real id is as often in the middle as at one end.
                if runs.sum() > max(0.9 * is_filler.sum(), 2) and (runs.max() > 1 or (runs == 0).any()):
                    return filler
    return None


def _warning_of_fractions(fractions: int, column: pa.Array, name: str) -> str | None:
    count = len(column) - column.null_count
    if not _are_few(fractions, count) or _AMOUNT_WORD.fullmatch(_words(name)[-1]):
        return None
    return (
        f"is read as amounts, though only {fractions} of its first {count:,} numbers is not whole; "
        "name it in dataset.categorical if it holds ids, or else in dataset.dense"
    )


def warning_of_pairs(column: pa.Array, name: str, schema: Schema) -> str | None:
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
