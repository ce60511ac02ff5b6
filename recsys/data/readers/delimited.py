"""CSV, TSV and the like, as columns of text."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys.data.arrays import plain, text_bytes
from recsys.data.errors import BadValueError, DataError
from recsys.data.readers.header import find_names
from recsys.data.readers.row_file import WHOLE, Findings, Part, RowFile
from recsys.data.readers.text import MAX_LINE_BYTES, Block, read_blocks, text_parts
from recsys.data.schema import Schema

# Both parsers split at one byte, so this takes the place of a longer separator.
_STAND_IN = "\x02"
_LABEL = re.compile(r"\s*([-+.\d]+|true|false|yes|no)\s*", re.IGNORECASE)
_TOTAL = re.compile(rb'"?((Grand )?Total|TOTAL):?"?')
_CONVINCING_SEPARATORS = 6
_COMMA_NUMBER = r"^(\s*[-+]?\d*),(\d+([eE][-+]?\d+)?\s*)$"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class DelimitedFile(RowFile[Block]):
    """Arrow parses the usual block. Python's slower parser, which knows line numbers, takes the rest."""

    def __init__(self, path: Path, head: Sequence[str], schema: Schema, findings: Findings) -> None:
        form = self._form = schema.form
        named = "\t" if form.separator == "\\t" else form.separator
        self._long_separator = named if named and len(named.encode()) > 1 else None
        if self._long_separator:
            head, named = [line.replace(self._long_separator, _STAND_IN) for line in head], _STAND_IN
        self._quote = "" if form.quote == "none" else form.quote
        self._escape = "\\" if form.escape == "backslash" else ""
        self._dialect: dict[str, Any] = {"quotechar": self._quote or None, "escapechar": self._escape or None}
        self._dialect["quoting"] = csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE
        first, is_header = find_names(path, head, schema, named, self._dialect)
        super().__init__(path, first.fields, findings, first.number)
        self._mark, self._separator = first.separator, self._long_separator or first.separator
        self._skipped_lines = first.number if is_header else 0
        self._header = head[first.number - 1].encode() if is_header and first.filled > 1 else None

    def parts(self) -> Iterator[Part]:
        return text_parts(self.path, self._form.text_encoding, self._quote, self._may_end_in_quotes)

    def pieces(self, part: Part = WHOLE) -> Iterator[Block]:
        encoding, skipped = self._form.text_encoding, self._skipped_lines
        return read_blocks(
            self.path, encoding, part, skipped_lines=skipped, ends_in_quotes=self._may_end_in_quotes
        )

    def place(self, piece: Block, row: int) -> str:
        line, _ = next(islice(self._numbered_rows(self._for_parsers(piece)), row, None))
        return f"{self.path}, line {line}"

    def _columns(self, piece: Block) -> list[pa.StringArray]:
        """An empty field is null. Lines with no values are passed over, unless they may be rows to score."""
        block = self._for_parsers(piece)
        self._refuse_other_lines(block)
        if (columns := self._parse_with_arrow(block.data)) is None:
            rows = [fields for _, fields in self._numbered_rows(block)]
            arrays = [
                pa.array([row[at] or None for row in rows], pa.string()) for at in self.positions.values()
            ]
        else:
            arrays = [columns[at] for at in self.positions.values()]
            if all(column.null_count for column in columns):  # Spreadsheets write `,,,`.
                has_values = pc.is_valid(pc.coalesce(*columns))
                arrays = [column.filter(has_values) for column in arrays]
        try:
            return [self._as_usual(name, column) for name, column in zip(self.positions, arrays, strict=True)]
        except BadValueError as error:
            raise DataError(f"{self.place(piece, error.row)}: {error.cause}") from None

    def _refuse_other_lines(self, block: Block) -> None:
        """Those of a joined file or of a spreadsheet, which could pass for rows."""
        if not (self._header or block.is_last):
            return
        data = b"\n" + block.data
        at, cause = data.find(b"\n" + self._header) if self._header else -1, "the header is repeated"
        if at < 0 and block.is_last and len(self.names) > 1:
            last = data.rstrip().rfind(b"\n")
            total = _TOTAL.match(data, last + 1)
            if total and data.startswith(self._mark.encode(), total.end()) and data.count(total[0]) == 1:
                at, cause = last, "this looks like a total of the rows"
        if at >= 0:
            line = block.first_line + block.data.count(b"\n", 0, at)
            raise DataError(f"{self.path}, line {line}: {cause}; remove this line")

    def _may_end_in_quotes(self, lines: str, before: bool) -> bool:
        """Only a quote that starts a field opens one. Counting would be misled by the one in 5" disk."""
        if not self._quote or self._quote not in lines:
            return before
        if self._escape:
            lines = lines.replace("\\\\", "x").replace(f"\\{self._quote}", "x")
        head, quote, _ = lines.replace(self._quote * 2, "").rpartition(self._quote)
        return not head or head.endswith(("\n", "\r", " ", self._separator)) if quote else before

    def _for_parsers(self, block: Block) -> Block:
        data, mark, quote = block.data, re.escape(self._mark), re.escape(self._quote)

        def refuse(found: int, cause: str) -> DataError:
            line = block.first_line + data.count(b"\n", 0, found)
            return DataError(f"{self.path}, line {line}: {cause}")

        if self._long_separator:
            if (found := data.find(_STAND_IN.encode())) >= 0:
                raise refuse(found, "a Ctrl-B character cannot be read with a separator of several bytes")
            data = data.replace(self._long_separator.encode(), _STAND_IN.encode())
        if self._escape and b"\\" in data:
            # Writers escape only what they must, and leave the backslash of C:\dir or \N as it is.
            data = re.sub(rf"(\\[\\\n{quote}{mark}])|\\".encode(), lambda match: match[1] or b"\\\\", data)
        elif quote and b"\\" in data:
            escaped = rf"(?m)(^|{mark}){quote}[^{quote}\n]*\\{quote}[^{quote}{mark}\n]"
            if match := re.search(escaped.encode(), data):
                raise refuse(match.start(), "a backslash escapes a quote; set dataset.escape=backslash")
        return replace(block, data=data)

    def _as_usual(self, name: str, column: pa.StringArray) -> pa.StringArray:
        """The values as a file in the default form has them."""
        schema = self.schema
        if self._long_separator and _STAND_IN.encode() in text_bytes(column):
            column = pc.replace_substring(column, _STAND_IN, self._long_separator)
        are_numbers = name in schema.number_lists
        if name in schema.lists or are_numbers:
            if self.names[self.positions[name]].endswith((":token_seq", ":float_seq")):
                column = pc.binary_join(pc.utf8_split_whitespace(column), schema.list_separator)
            if are_numbers and self._form.decimal == "comma" and schema.list_separator != ",":
                column = pc.replace_substring(column, ",", ".")
        elif self._form.decimal == "comma":
            # 1.234 is either a thousand times too small, or from a file that was saved otherwise.
            row = pc.index(pc.match_substring(column, "."), True).as_py() if name in schema.amounts else -1
            if row >= 0:
                cause = f"column {name!r} holds {column[row].as_py()[:60]!r}, but dataset.decimal is comma"
                raise BadValueError(row, f"{cause}; remove points between thousands, or set it to point")
            if b"," in text_bytes(column):
                column = pc.replace_substring_regex(column, _COMMA_NUMBER, r"\1.\2")
        return column

    def _parse_with_arrow(self, data: bytes) -> list[pa.StringArray] | None:
        has_quotes = bool(self._quote) and self._quote.encode() in data
        if has_quotes and f"{self._mark} {self._quote}".encode() in data:
            return None  # Arrow keeps the quotes of a value that has a space before it.
        if self.is_scored and len(self.names) == 1 and b"\n\n" in b"\n" + data:
            return None  # It passes over blank lines.
        names = [str(position) for position in range(len(self.names))]
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(data),
                pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pa.csv.ParseOptions(
                    delimiter=self._mark,
                    quote_char=self._quote or False,
                    escape_char=self._escape or False,
                    newlines_in_values=has_quotes,
                ),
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
        if (
            self.is_scored
            and all(column.null_count for column in columns)
            and pc.coalesce(*columns).null_count
        ):
            return None  # Arrow does not tell `""`, which is a row, from a line with no values.
        # Arrow lets a quote that is never closed swallow the lines after it.
        return None if has_quotes and any(b"\n" in text_bytes(column) for column in columns) else columns

    def _numbered_rows(self, block: Block) -> Iterator[tuple[int, list[str]]]:
        lines, start, width = block.lines(), 0, len(self.names)
        dialect: dict[str, Any] = {
            "delimiter": self._mark,
            "skipinitialspace": self._mark != " ",
            **self._dialect,
        }
        reader, number = csv.reader(lines, **dialect), block.first_line
        # Blank lines end many a file. So do a spreadsheet's empty rows, which labelled rows cannot be.
        ending = b" \n" + self._mark.encode() * (self.schema.label in self.positions)
        last_row = block.data.rstrip(ending).count(b"\n") if block.is_last else len(lines)
        try:
            for fields in reader:
                row_lines = lines[start : reader.line_num]
                if row_lines[1:] or (fields and fields[-1].endswith("\n")):
                    next(csv.reader(row_lines, strict=True, **dialect))
                    self._check_line_breaks(number, row_lines)
                is_quoted = bool(self._quote) and self._quote in row_lines[0]
                if len(fields) == width and (any(fields) or (is_quoted and self.is_scored)):
                    yield number, fields
                elif "".join(fields).strip():
                    raise DataError(
                        f"{self.path}, line {number}: expected {width} columns separated by "
                        f"{self._separator!r}, found {len(fields)}{self._remedy(row_lines[0])}"
                    )
                elif self.is_scored and start <= last_row and (width == 1 or len(fields) > 1):
                    raise DataError(
                        f"{self.path}, line {number}: a line with no values may be a row or a gap, which "
                        'would shift the predictions; remove it, or to score it write "" in its first field'
                    )
                start = reader.line_num
                number = block.first_line + start
        except csv.Error:
            remedy = self._remedy(lines[start])
            raise DataError(f"{self.path}, line {number}: a quote is not closed{remedy}") from None

    def _check_line_breaks(self, number: int, lines: list[str]) -> None:
        """Two stray quotes make one value of all the rows between them."""
        rows, width = [line.split(self._mark) for line in lines[1:] if line.strip()], len(self.names)
        label = self.positions.get(self.schema.label) if self._form.positive is None else None
        alike = sum(
            len(row) == width and (label is None or bool(_LABEL.fullmatch(row[label].strip('"\n') or "0")))
            for row in rows
        )
        are_all_alike = alike == len(rows) and len(lines[0].split(self._mark)) == width
        if are_all_alike or (alike > len(rows) / 2 and alike * (width - 1) >= _CONVINCING_SEPARATORS):
            raise DataError(
                f"{self.path}, line {number}: a quote opens a value that runs to line "
                f"{number + len(lines) - 1}, over lines that look like rows{self._remedy(lines[0])}; if it "
                "is one value, save the rows as Parquet or JSON Lines"
            )

    def _remedy(self, line: str) -> str:
        if not self._quote or self._quote not in line:
            return ""
        if not self._escape and f"\\{self._quote}" in line:
            return "; if a backslash escapes quotes, set dataset.escape=backslash"
        return "; if the file's values are not quoted, set dataset.quote=none"
