"""List columns, native or joined by a separator, as bags of ids and their weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.columns import plain, read_ids, read_numbers, refuse
from recsys.data.errors import BadValueError
from recsys.data.hashing import MISSING_HASH, hash_text, text_bytes

MAX_BAG_IDS = 65_536


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def make_bags(lengths: np.ndarray, values: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum(dtype=np.int64)]), values)


def bag_lengths(bags: pa.Array) -> np.ndarray:
    return pc.list_value_length(bags).fill_null(0).to_numpy()


def bag_values(bags: pa.Array) -> np.ndarray:
    return bags.flatten().to_numpy()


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
