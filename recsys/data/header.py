"""Work out a delimited file's separator and column names from its first lines."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from recsys.data.errors import DataError
from recsys.data.schema import Schema, listed
from recsys.data.text import MAX_LINE_BYTES

_SEPARATORS = "\t,;|\x01"  # Hive writes the last.
_NUMBER = re.compile(r"[-+]?[\d.]+")
_FEWEST_NUMBERED_COLUMNS = 6  # Fewer could well be a row.

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class TextLayout:
    """Where the rows are in a file.

    Attributes:
        names: One for each field of a line.
        names_line: The header or, if there is none, the first row.
        skipped_lines: Lines above the first row: a header, and whatever precedes it.
    """

    separator: str
    names: tuple[str, ...]
    names_line: int
    skipped_lines: int


@dataclass(frozen=True)
class _Line:
    number: int
    separator: str
    fields: tuple[str, ...]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.fields))

    @property
    def is_numbered(self) -> bool:
        """pandas numbers the columns of a frame that has no names, and leaves its index unnamed."""
        return self.filled > 1 and [*filter(None, self.fields)] == [*map(str, range(self.filled))]


def find_layout(path: Path, head: Sequence[str], schema: Schema) -> TextLayout:
    """The header is the line that names most of the schema's columns, and that settles the separator."""
    readings = {separator: _split(head, separator) for separator in f"{_SEPARATORS} "}
    if not all(readings.values()):
        raise DataError(f"{path} has no rows" + (f" in its first {len(head)} lines" if head else ""))
    keys = {schema.key(name) for name in (schema.label, *schema.inputs)}

    def merit(line: _Line) -> tuple[int, bool, int]:
        named = len(keys & {schema.key(field) for field in line.fields if len(field) < 1000})
        # Names may hold spaces, and a title may be the label's name.
        return named, line.separator != " " and line.filled > 1, line.filled

    # A title that is split at its spaces must not outdo the header.
    by_space = readings[" "] if _splits_evenly(readings[" "]) else []
    header = max([*(line for mark in _SEPARATORS for line in readings[mark]), *by_space], key=merit)
    # Where a header is optional, a few matches do not make one: "c1" is also a hex id.
    if merit(header)[0] >= max(len(schema.inputs) / 2 if schema.headerless_columns else 1, 1):
        _check_header(path, header, readings[header.separator], keys)
        return TextLayout(header.separator, header.fields, header.number, header.number)
    if schema.headerless_columns:
        return _headerless_layout(path, readings, schema)
    first = max((readings[mark][0] for mark in _SEPARATORS), key=lambda line: len(line.fields))
    raise DataError(
        f"{path}, line {first.number}: column {(schema.inputs or [schema.label])[0]!r} is missing among "
        f"{listed(first.fields)}; to train on files with no header, name their columns in dataset.columns"
    )


def _split(head: Sequence[str], separator: str) -> list[_Line]:
    """The lines that are not empty."""
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " ")) for line in head)
    lines = (_Line(at, separator, tuple(field.strip() for field in row)) for at, row in enumerate(rows, 1))
    return [line for line in lines if line.filled]


def _splits_evenly(lines: Sequence[_Line]) -> bool:
    return len({len(line.fields) for line in lines[len(lines) // 2 :]}) == 1


def _check_header(path: Path, header: _Line, lines: Sequence[_Line], keys: set[str]) -> None:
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


def _headerless_layout(path: Path, readings: dict[str, list[_Line]], schema: Schema) -> TextLayout:
    columns = schema.headerless_columns
    unlabelled = tuple(name for name in columns if name != schema.label)

    def fit(lines: list[_Line]) -> int:
        return min(max(len(line.fields) for line in lines), len(unlabelled) + (len(columns) == 2))

    lines = max(readings.values(), key=fit)
    first = lines[0]
    width = len(first.fields)
    # Separators that end every line add columns with nothing in them.
    has_surplus = any(field for line in lines for field in line.fields[len(columns) :])
    if width < len(unlabelled) or (width > len(columns) and has_surplus):
        expected = (
            "Criteo's 40 columns (a label, 13 counts and 26 ids) or a header that names them "
            "(label, I1 to I13, C1 to C26)"
            if schema.criteo
            else f"the {len(columns)} columns of dataset.columns or a header that names them"
        )
        found = f"{width} column{'s' * (width != 1)}"
        raise DataError(f"{path}, line {first.number}: expected {expected}, found {found}")
    names = unlabelled if width < len(columns) else columns + ("",) * (width - len(columns))
    is_header = first.is_numbered and first.filled >= len(unlabelled)
    if is_header and width < _FEWEST_NUMBERED_COLUMNS:
        raise DataError(
            f"{path}, line {first.number}: this may be a row or column numbers; start the file with a "
            "header of names"
        )
    return TextLayout(first.separator, names, first.number, first.number - (not is_header))
