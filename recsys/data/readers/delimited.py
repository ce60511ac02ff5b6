"""CSV, TSV and the like: their separator and names from the first lines, then their rows as text."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys.data.arrays import plain, text_bytes
from recsys.data.errors import DataError, warn
from recsys.data.readers.row_file import RowFile
from recsys.data.readers.text import MAX_LINE_BYTES, Block, read_blocks
from recsys.data.schema import Schema, listed

_SEPARATORS = "\t,;|\x01"  # Hive writes the last.
_NUMBER = re.compile(r"[-+]?[\d.]+")
_FEWEST_NUMBERED_COLUMNS = 6  # Fewer could well be a row.

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class DelimitedFile(RowFile[Block]):
    """Arrow parses the usual block. Python's slower parser, which knows line numbers, takes the rest."""

    def __init__(self, path: Path, head: Sequence[str], schema: Schema) -> None:
        first, is_header = _find_names(path, head, schema)
        super().__init__(path, first.fields, first.number)
        self._label, self._separator = schema.label, first.separator
        self._skipped_lines = first.number if is_header else first.number - 1

    def pieces(self) -> Iterator[Block]:
        # With no label in it, a line of bare separators might have been meant as a row.
        should_tell = self._label not in self.positions and len(self.names) > 1
        bare = f"\n{self._separator * (len(self.names) - 1)}\n".encode()
        for block in read_blocks(self.path, skipped_lines=self._skipped_lines, separator=self._separator):
            if should_tell and (at := (b"\n" + block.data).find(bare)) >= 0:
                line, should_tell = block.first_line + block.data.count(b"\n", 0, at), False
                warn(f"{self.path}, line {line}: lines with no values are skipped")
            yield block

    def table(self, piece: Block) -> pa.Table:
        """An empty field is null. Lines with no values are passed over."""
        columns = self._parse_with_arrow(piece.data)
        if columns is None:
            rows = [fields for _, fields in self._numbered_rows(piece)]
            own = [pa.array([row[at] or None for row in rows], pa.string()) for at in self.positions.values()]
            return pa.table(own, list(self.positions))
        table = pa.table({name: columns[at] for name, at in self.positions.items()})
        if all(column.null_count for column in columns):  # Spreadsheets write `,,,`.
            table = table.filter(pc.is_valid(pc.coalesce(*columns)))
        return table

    def place(self, piece: Block, row: int) -> str:
        line, _ = next(islice(self._numbered_rows(piece), row, None))
        return f"{self.path}, line {line}"

    def _parse_with_arrow(self, data: bytes) -> list[pa.StringArray] | None:
        separator = self._separator
        has_quotes = b'"' in data
        if has_quotes and f'{separator} "'.encode() in data:
            return None  # Arrow keeps the quotes of a value that has a space before it.
        names = [str(position) for position in range(len(self.names))]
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

    def _numbered_rows(self, block: Block) -> Iterator[tuple[int, list[str]]]:
        path, separator, width = self.path, self._separator, len(self.names)
        lines, start = block.lines(), 0
        dialect = {"delimiter": separator, "skipinitialspace": separator != " "}
        reader = csv.reader(lines, **dialect)  # type: ignore[arg-type]
        number = block.first_line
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
                number = block.first_line + start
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


def _find_names(path: Path, head: Sequence[str], schema: Schema) -> tuple[_HeadLine, bool]:
    """The header, or else the first row with the names as its fields, and whether that line is a header.

    The header is the line that names most of the schema's columns, and that settles the separator.
    """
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
        return header, True
    if schema.headerless_columns:
        return _headerless_names(path, readings, schema)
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


def _headerless_names(
    path: Path, readings: dict[str, list[_HeadLine]], schema: Schema
) -> tuple[_HeadLine, bool]:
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
    return replace(first, fields=names), is_header
