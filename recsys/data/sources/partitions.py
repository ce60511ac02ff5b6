"""Folders such as `day=1/`, in which Spark, Hive and others keep a column, and ranges of them."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from recsys.data.errors import DataError
from recsys.data.schema import Schema, natural_order

PARTITION_RANGE = re.compile(r"([^=]+)=(.*?)\.\.(.*)")
_DATE = re.compile(r"\d{4}(-\d\d){0,2}")
_COMPACT_DAY = r"(19|20)\d\d[01]\d[0-3]\d"
_FIRST_OF_A_DATE = re.compile(r"(19|20)\d\d(\d\d){0,5}(?!\d)")  # The year, with all that is joined to it.
_NUMBERS = re.compile(r"\d[-\d:. T]*")
_WORD = re.compile(r"(?!UTC)[A-Z]{3}|[a-z]{3}")


def folder_values(path: Path) -> dict[str, str | None]:
    pairs = (map(unquote, part.split("=", 1)) for part in path.parent.parts if "=" in part)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def digest_of_values(paths: Iterable[Path], schema: Schema) -> str | None:
    """Of those that are read as columns, if any are: they are part of the rows, but not of the files."""
    keys = {*map(schema.key, schema.columns)}
    read = [
        [value for name, value in folder_values(path).items() if schema.key(name) in keys] for path in paths
    ]
    return hashlib.sha256(repr(read).encode()).hexdigest() if any(read) else None


def without_ranges(parts: Sequence[str]) -> tuple[list[str], Callable[[Path], bool]]:
    """A glob with `day=*` in place of `day=FIRST..LAST`, and whether a file that it finds is in range."""
    found = list(map(PARTITION_RANGE.fullmatch, parts))
    return (
        [f"{match[1]}=*" if match else part for part, match in zip(parts, found, strict=True)],
        lambda file: all(_is_in_range(file, *map(unquote, match.groups())) for match in found if match),
    )


def _is_in_range(file: Path, name: str, first: str, last: str) -> bool:
    if (value := folder_values(file).get(name)) is None:
        return False
    # A month takes in its days, and a day its hours.
    are_days = all(re.fullmatch(_COMPACT_DAY, end) for end in filter(None, (first, last)))
    if are_days and (within := re.fullmatch(rf"(?P<day>{_COMPACT_DAY})([-_ T]?\d\d[\d:]*)?", value)):
        return first <= within["day"] <= (last or within["day"])
    is_within_last = _DATE.fullmatch(last) and re.match(rf"{last}[-_ T]\d\d", value)
    is_before_the_end = is_within_last or natural_order(value) <= natural_order(last or value)
    if not (natural_order(first) <= natural_order(value) and is_before_the_end):
        return False
    for end in filter(None, (first, last)):
        if _NUMBERS.fullmatch(end) and _WORD.search(value):
            return False  # Such as day=latest and day=2_backup.
        ours, theirs = map(_FIRST_OF_A_DATE.match, (end, value))
        if ours and theirs and ours.end() != theirs.end():
            raise DataError(f"write the ends of {name}={first}..{last} in the form of {name}={value}")
    return True
