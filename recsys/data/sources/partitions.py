"""Folders such as `day=1/`, in which Spark, Hive and others keep a column, and ranges of them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from recsys.data.errors import DataError
from recsys.data.schema import natural_order

PARTITION_RANGE = re.compile(r"([^=]+)=(.*?)\.\.(.*)")
_NUMBERS = re.compile(r"\d+([-_:./ T+]\d+)*Z?")  # A number, a date or a time.


def folder_values(path: Path) -> dict[str, str | None]:
    pairs = (map(unquote, part.split("=", 1)) for part in path.parent.parts if "=" in part)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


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
    ends = [end for end in (first, last) if end]
    if not (ends and all(map(_NUMBERS.fullmatch, ends))):
        return natural_order(first) <= natural_order(value) <= natural_order(last or value)
    if not _NUMBERS.fullmatch(value):  # Such as day=latest and day=2_backup.
        return False
    numbers, low, high = ([*map(int, re.findall(r"\d+", text))] for text in (value, first, last))
    for end in filter(None, (low, high)):
        # 2026-01-02 cannot be compared with 20260102.
        if len(end) > len(numbers) or (len(end) < len(numbers) and numbers[0] <= 9999 < end[0]):
            raise DataError(f"write the ends of {name}={first}..{last} in the form of {name}={value}")
    # A day takes in its hours.
    return low <= numbers and numbers[: len(high)] <= high
