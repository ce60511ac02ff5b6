"""Stream a delimited text file as columns of strings, and trace faults back to their lines."""

import csv
import io
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys.data.errors import DataError

MAX_LINE_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 22
_HEAD_LINES = 50


@dataclass(frozen=True)
class TextLayout:
    """Where the rows are in a file.

    Attributes:
        skipped_lines: Lines above the first row: a header, and whatever precedes it.
        width: Fields on each line.
        positions: The field that holds each wanted column, counted from 0.
    """

    separator: str
    skipped_lines: int
    width: int
    positions: dict[str, int]


@dataclass(frozen=True)
class DelimitedFile:
    """UTF-8 text, compressed as its extension says, or the first of `members` in a tar archive."""

    path: Path
    members: Sequence[str] = ()

    def head(self) -> list[str]:
        """The first lines, from which to work out the layout."""
        return list(islice(self._lines(), _HEAD_LINES))

    def chunks(self, layout: TextLayout) -> Iterator[pa.Table]:
        """The wanted columns as strings, with null for an empty field. Blank lines are passed over."""
        names = [str(position) for position in range(layout.width)]
        read = pa.csv.ReadOptions(column_names=names, skip_rows=layout.skipped_lines, block_size=_BLOCK_BYTES)
        parse = pa.csv.ParseOptions(delimiter=layout.separator, invalid_row_handler=_skip_if_blank)
        convert = pa.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        with self._open() as stream:
            try:
                for batch in pa.csv.open_csv(stream, read, parse, convert):
                    # An unclosed quote in the last field swallows lines without changing the field count.
                    if pc.any(pc.match_substring_regex(batch[-1], "[\r\n]")).as_py():
                        raise pa.ArrowInvalid("a quoted value runs over several lines")
                    table = pa.table({name: batch[at] for name, at in layout.positions.items()})
                    if all(column.null_count for column in batch.columns):  # Spreadsheets write `,,,`.
                        table = table.filter(pc.is_valid(pc.coalesce(*batch.columns)))
                    yield table
            except pa.ArrowInvalid as error:
                self._check_lines(layout)
                raise DataError(f"{self.path} cannot be parsed: {error}") from error

    def line_of_row(self, layout: TextLayout, row: int) -> int:
        """The line, counted from 1, of a row of `chunks`, counted from 0."""
        return next(islice(self._numbered_rows(layout), row, None))[0]

    def _check_lines(self, layout: TextLayout) -> None:
        """Name the faulty line, which Arrow cannot. This is slow, so it runs only after a failure."""
        for number, fields in self._numbered_rows(layout):
            if fields[-1].endswith("\n"):
                raise DataError(f"{self.path}, line {number}: a quote is not closed")
            if len(fields) != layout.width:
                raise DataError(
                    f"{self.path}, line {number}: expected {layout.width} columns separated by "
                    f"{layout.separator!r}, found {len(fields)}"
                )

    def _numbered_rows(self, layout: TextLayout) -> Iterator[tuple[int, list[str]]]:
        for number, line in islice(enumerate(self._lines(), 1), layout.skipped_lines, None):
            fields = split_line(line, layout.separator)
            if any(fields) if len(fields) == layout.width else line.strip():
                yield number, fields

    def _lines(self) -> Iterator[str]:
        with self._open() as stream:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig")
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
                    if len(line) > MAX_LINE_BYTES:
                        raise DataError(f"{self.path}, line {number}: longer than {MAX_LINE_BYTES:,} bytes")
                    yield line
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{self.path} is not UTF-8 text; save it as UTF-8 or, if it is compressed, "
                    "end its name in .gz, .bz2, .zst or .lz4"
                ) from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            if self.path.name.endswith((".tar", ".tar.gz", ".tgz")):
                with tarfile.open(self.path) as archive:
                    yield self._member(archive)
            else:
                with pa.input_stream(str(self.path)) as stream:
                    yield stream
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise DataError(f"{self.path} cannot be read: {error}") from error

    def _member(self, archive: tarfile.TarFile) -> IO[bytes]:
        for member in archive:
            if PurePosixPath(member.name).name in self.members and (content := archive.extractfile(member)):
                return content
        raise DataError(f"{self.path} holds no {' or '.join(self.members)}")


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def _skip_if_blank(row: "pa.csv.InvalidRow") -> str:
    return "error" if row.text.strip() else "skip"
