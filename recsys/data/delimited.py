"""CSV, TSV and the like, as columns of text."""

import csv
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys.data.columns import plain
from recsys.data.errors import DataError
from recsys.data.hashing import text_bytes
from recsys.data.header import TextLayout, find_layout
from recsys.data.schema import Schema
from recsys.data.text import Block, read_blocks


class DelimitedFile:
    typed = False

    def __init__(self, path: Path, head: Sequence[str], schema: Schema) -> None:
        self._path = path
        self._label = schema.label
        self._layout = find_layout(path, head, schema)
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
                print(
                    f"warning: {self._path}, line {line}: lines with no values are skipped", file=sys.stderr
                )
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
