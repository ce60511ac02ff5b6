"""Work out a delimited file's separator and column names from its first lines."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recsys.data.errors import DataError
from recsys.data.readers.row_file import EmptyFileError
from recsys.data.readers.text import HEAD_LINES
from recsys.data.schema import MAX_COLUMNS, Schema, listed
from recsys.data.sources.partitions import folder_values

_SEPARATORS = "\t,;|\x01 "  # Hive writes Ctrl-A.
_NUMBER = re.compile(r"[-+]?[\d.]+")
# How pandas, Spark, R, Polars, DuckDB and Arrow number columns that have no names.
_NUMBERED = re.compile(r"(|_c?|[VX]|column_?|f)0*([01])")
_FEWEST_NUMBERED_COLUMNS = 6  # Fewer could well be a row.
_SPARSE_ROW = re.compile(r"[-+\d.,]+( +(qid|\d+)(:[-+.\w]+){1,2})+ *(#.*)?\n")


@dataclass(frozen=True)
class HeadLine:
    number: int
    separator: str
    fields: tuple[str, ...]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.fields))

    @property
    def is_numbered(self) -> bool:
        """Whether the fields count up from 0 or 1, but for an index that has no name."""
        names = [name.removesuffix(".0") for name in self.fields if name]
        if len(names) < 2 or not (first := _NUMBERED.fullmatch(names[0])):
            return False
        numbered = enumerate(names, int(first[2]))
        return all(name.removeprefix(first[1]).lstrip("0") == str(at).lstrip("0") for at, name in numbered)


def find_names(
    path: Path, head: Sequence[str], schema: Schema, separator: str | None, dialect: dict[str, Any]
) -> tuple[HeadLine, bool]:
    """The header, or else the first row with the names as its fields, and whether that line is a header.

    The header is the line that names most of the schema's columns, and that settles the separator.
    """
    marks = separator or _SEPARATORS
    readings = {mark: _split(head, mark, dialect) for mark in marks}
    if not all(readings.values()):
        if len(head) < HEAD_LINES:
            raise EmptyFileError(f"{path} has no rows")
        raise DataError(f"{path} has no rows in its first {len(head)} lines")
    if (schema.criteo or not schema.headerless_columns) and all(map(_SPARSE_ROW.fullmatch, head[:5])):
        raise DataError(f"{path} is in libsvm or libffm format; save it as a table with a column per field")
    keys = {schema.key(name) for name in schema.columns}

    def header_score(line: HeadLine) -> tuple[int, bool, int]:
        named = len(keys & {schema.key(field) for field in line.fields if len(field) < 1000})
        # Names may hold spaces, and a title may be the label's name.
        return named, line.separator != " " and line.filled > 1, line.filled

    plausible = [mark for mark in marks if mark != " " or separator or _may_be_spaced(readings)]
    header = max((line for mark in plausible for line in readings[mark]), key=header_score)
    # Where a header is optional, a few matches do not make one: "c1" is also a hex id.
    # And Spark's `_c1`, which it calls the second column, is not Criteo's C1.
    needed = len(schema.inputs) / (1 if header.is_numbered else 2) if schema.headerless_columns else 1
    if header_score(header)[0] >= max(needed, 1):
        _check_header(path, header, readings[header.separator], keys)
        return header, True
    if schema.headerless_columns:
        return _headerless_names(path, readings, schema)
    first = max((readings[mark][0] for mark in separator or marks[:-1]), key=lambda line: len(line.fields))
    if keys <= set(map(schema.key, folder_values(path))):
        return first, True
    raise DataError(
        f"{path}, line {first.number}: column {(schema.inputs or [schema.label])[0]!r} is missing among "
        f"{listed(first.fields)}; "
        + ("name what is between the fields in dataset.separator, and " if len(first.fields) == 1 else "")
        + "to train on files with no header, name their columns in dataset.columns"
    )


def _split(head: Sequence[str], separator: str, dialect: dict[str, Any]) -> list[HeadLine]:
    """The lines that are not empty."""
    lines = []
    for number, line in enumerate(head, 1):
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " ", **dialect))
        # More than the limit is enough to be refused, if this is the header.
        lines.append(HeadLine(number, separator, tuple(field.strip() for field in fields[: MAX_COLUMNS + 1])))
    return [line for line in lines if line.filled]


def _may_be_spaced(readings: dict[str, list[HeadLine]]) -> bool:
    """Whether spaces may part the fields. A title or a name that is split at its own must not be a header."""

    def splits_evenly(lines: Sequence[HeadLine]) -> bool:
        return len({len(line.fields) for line in lines}) == 1 and len(lines[0].fields) > 1

    spaced, others = readings[" "], (lines for mark, lines in readings.items() if mark != " ")
    return splits_evenly(spaced[len(spaced) // 2 :]) and not any(map(splits_evenly, others))


def _check_header(path: Path, header: HeadLine, lines: Sequence[HeadLine], keys: set[str]) -> None:
    # With dataset.label=0, many a row seems to name the label.
    if all(key.isdigit() and len(key) == 1 for key in keys) and not header.is_numbered:
        raise DataError(
            f"{path}, line {header.number}: this may be a row or a header; name the columns in "
            "dataset.columns"
        )
    for line in lines:
        is_full = len(line.fields) == len(header.fields) and line.filled > max(2, header.filled / 2)
        if line.number < header.number and is_full and any(map(_NUMBER.fullmatch, line.fields)):
            raise DataError(
                f"{path}, line {line.number}: this looks like a row, but the header is on line "
                f"{header.number}; move the header up or remove this line"
            )


def _headerless_names(
    path: Path, readings: dict[str, list[HeadLine]], schema: Schema
) -> tuple[HeadLine, bool]:
    columns = schema.headerless_columns
    unlabelled = tuple(name for name in columns if name not in schema.outcomes)

    def fit(lines: list[HeadLine]) -> int:
        return min(
            max(len(line.fields) for line in lines), len(unlabelled) + (len(unlabelled) == 1 < len(columns))
        )

    lines = max(readings.values(), key=fit)
    first = lines[0]
    width = len(first.fields)
    is_header = first.is_numbered and first.filled >= len(unlabelled)
    if _has_index(lines, schema, is_header):
        width, index = width - 1, ["Unnamed: 0"]
    else:
        index = []
    # Separators that end every line add columns with nothing in them.
    has_surplus = any(field for line in lines for field in line.fields[len(index) + len(columns) :])
    if (width < len(columns) and width != len(unlabelled)) or (width > len(columns) and has_surplus):
        expected = (
            "Criteo's 40 columns (a label, 13 counts and 26 ids) or a header that names them "
            "(label, I1 to I13, C1 to C26)"
            if schema.criteo
            else f"the {len(columns)} columns of dataset.columns or a header that names them"
        )
        found = f"{width} column{'s' * (width != 1)}"
        if (len(readings) > 1 and first.separator != "\t") or (
            width == 1 and len(first.fields[0]) > len(columns)
        ):
            found += "; if other text is between the fields, name it in dataset.separator"
        raise DataError(f"{path}, line {first.number}: expected {expected}, found {found}")
    names = unlabelled if width < len(columns) else columns + ("",) * (width - len(columns))
    if is_header and width < _FEWEST_NUMBERED_COLUMNS and not index and first.fields[0].isdigit():
        if first.fields[0] != "0":  # As likely a row that starts with a click.
            return replace(first, fields=names), False
        raise DataError(
            f"{path}, line {first.number}: this may be a row or column numbers; start the file with a "
            "header of names"
        )
    return replace(first, fields=(*index, *names)), is_header


def _has_index(lines: list[HeadLine], schema: Schema, is_header: bool) -> bool:
    """Whether pandas wrote its row numbers in front."""
    if is_header:
        return not lines[0].fields[0]
    numbers, surplus = (
        [line.fields[0] for line in lines],
        len(lines[0].fields) - len(schema.headerless_columns),
    )
    if len(lines) < 3 or surplus not in ((0, 1) if schema.criteo else (1,)):
        return False
    # Criteo's first column is a label, so three distinct numbers there tell enough.
    is_shuffled = schema.criteo and surplus == 1 and all(map(str.isdigit, numbers))
    if is_shuffled and len(set(numbers)) == len(numbers):
        return True
    has_last = schema.criteo or any(line.fields[-1] for line in lines)
    return has_last and numbers == [*map(str, range(len(numbers)))]
