"""CSV, TSV and the like: their separator and names from the first lines, then their rows as text."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys.data.arrays import plain, text_bytes
from recsys.data.errors import DataError, warn
from recsys.data.readers.text import MAX_LINE_BYTES, Block, read_blocks
from recsys.data.schema import Schema, listed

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


class DelimitedFile:
    typed = False

    def __init__(self, path: Path, head: Sequence[str], schema: Schema) -> None:
        self._path = path
        self._label = schema.label
        self._layout = _find_layout(path, head, schema)
        self.names: Sequence[str] = self._layout.names
        self.names_place = f"{path}, line {self._layout.names_line}"

    def pieces(self, positions: Mapping[str, int]) -> Iterator["_Lines"]:
        # With no label in it, a line of bare separators might have been meant as a row.
        should_tell = self._label not in positions and len(self.names) > 1
        bare = f"\n{self._layout.separator * (len(self.names) - 1)}\n".encode()
        for block in read_blocks(
            self._path, skipped_lines=self._layout.skipped_lines, separator=self._layout.separator
        ):
            if should_tell and (at := (b"\n" + block.data).find(bare)) >= 0:
                line, should_tell = block.first_line + block.data.count(b"\n", 0, at), False
                warn(f"{self._path}, line {line}: lines with no values are skipped")
            yield _Lines(block, self._layout, positions)


@dataclass(frozen=True)
class _Lines:
    """Arrow parses the usual block. Python's slower parser, which knows line numbers, takes the rest."""

    block: Block
    layout: TextLayout
    positions: Mapping[str, int]

    def table(self) -> pa.Table:
        """An empty field is null. Lines with no values are passed over."""
        columns = self._parse_with_arrow()
        if columns is None:
            rows = [fields for _, fields in self._numbered_rows()]
            return pa.table(
                {
                    name: pa.array([fields[at] or None for fields in rows], pa.string())
                    for name, at in self.positions.items()
                }
            )
        table = pa.table({name: columns[at] for name, at in self.positions.items()})
        if all(column.null_count for column in columns):  # Spreadsheets write `,,,`.
            table = table.filter(pc.is_valid(pc.coalesce(*columns)))
        return table

    def place(self, row: int) -> str:
        line, _ = next(islice(self._numbered_rows(), row, None))
        return f"{self.block.path}, line {line}"

    def _parse_with_arrow(self) -> list[pa.StringArray] | None:
        data, separator = self.block.data, self.layout.separator
        has_quotes = b'"' in data
        if has_quotes and f'{separator} "'.encode() in data:
            return None  # Arrow keeps the quotes of a value that has a space before it.
        names = [str(position) for position in range(len(self.layout.names))]
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(data),
                pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pa.csv.ParseOptions(delimiter=separator, newlines_in_values=has_quotes),
                pa.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [plain(column) for column in table.columns]
        # Arrow lets a quote that is never closed swallow the lines after it.
        return None if has_quotes and any(b"\n" in text_bytes(column) for column in columns) else columns

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        path, separator, width = self.block.path, self.layout.separator, len(self.layout.names)
        lines, start = self.block.lines(), 0
        dialect = {"delimiter": separator, "skipinitialspace": separator != " "}
        reader = csv.reader(lines, **dialect)  # type: ignore[arg-type]
        number = self.block.first_line
        try:
            for fields in reader:
                if reader.line_num > start + 1 or (fields and fields[-1].endswith("\n")):
                    next(csv.reader(lines[start : reader.line_num], strict=True, **dialect))  # type: ignore[arg-type]
                if len(fields) == width and any(fields):
                    yield number, fields
                elif "".join(fields).strip():
                    raise DataError(
                        f"{path}, line {number}: expected {width} columns separated by {separator!r}, "
                        f"found {len(fields)}"
                    )
                start = reader.line_num
                number = self.block.first_line + start
        except csv.Error:
            raise DataError(f"{path}, line {number}: a quote is not closed") from None


@dataclass(frozen=True)
class _HeadLine:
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


def _find_layout(path: Path, head: Sequence[str], schema: Schema) -> TextLayout:
    """The header is the line that names most of the schema's columns, and that settles the separator."""
    readings = {separator: _split(head, separator) for separator in f"{_SEPARATORS} "}
    if not all(readings.values()):
        raise DataError(f"{path} has no rows" + (f" in its first {len(head)} lines" if head else ""))
    keys = {schema.key(name) for name in (schema.label, *schema.inputs)}

    def merit(line: _HeadLine) -> tuple[int, bool, int]:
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


def _split(head: Sequence[str], separator: str) -> list[_HeadLine]:
    """The lines that are not empty."""
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " ")) for line in head)
    lines = (
        _HeadLine(at, separator, tuple(field.strip() for field in row)) for at, row in enumerate(rows, 1)
    )
    return [line for line in lines if line.filled]


def _splits_evenly(lines: Sequence[_HeadLine]) -> bool:
    return len({len(line.fields) for line in lines[len(lines) // 2 :]}) == 1


def _check_header(path: Path, header: _HeadLine, lines: Sequence[_HeadLine], keys: set[str]) -> None:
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


def _headerless_layout(path: Path, readings: dict[str, list[_HeadLine]], schema: Schema) -> TextLayout:
    columns = schema.headerless_columns
    unlabelled = tuple(name for name in columns if name != schema.label)

    def fit(lines: list[_HeadLine]) -> int:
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
