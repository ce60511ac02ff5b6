"""Stream the rows of files of any format, parsing several pieces at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from recsys.data.errors import BadValueError, DataError
from recsys.data.prefetch import map_ahead
from recsys.data.readers.columnar import ColumnarFile
from recsys.data.readers.delimited import DelimitedFile
from recsys.data.readers.json_lines import JsonLinesFile
from recsys.data.readers.text import read_head
from recsys.data.schema import MAX_COLUMNS, Schema, listed

Convert = Callable[[pa.Table], pa.Table]

_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # A file, and a stream.


class Piece(Protocol):
    """Neighbouring rows of a file, which any thread may parse."""

    def table(self) -> pa.Table: ...

    def place(self, row: int) -> str:
        """File and line of a row of `table`, counted from 0."""


class RowFile(Protocol):
    """An opened file.

    Attributes:
        names: The columns, as the file spells them.
        names_place: The file, and the line if one gives the names.
        typed: Whether columns have types of their own. Otherwise every value is text.
    """

    names: Sequence[str]
    names_place: str
    typed: bool

    def pieces(self, positions: Mapping[str, int]) -> Iterator[Piece]:
        """The columns at `positions` in `names`, under the names that are its keys."""


def read_files(
    paths: Sequence[Path], schema: Schema, convert: Convert, *, require_label: bool = True
) -> Iterator[pa.Table]:
    """`convert` of each piece's rows, which have the schema's column names. No table is empty."""

    def read(placed: tuple[Path, Piece]) -> pa.Table:
        path, piece = placed
        rows = piece.table()
        try:
            return convert(rows)
        except BadValueError as error:
            raise DataError(f"{piece.place(error.row)}: {error.cause}") from None
        except DataError as error:
            raise DataError(f"{path}: {error}") from None

    tables = filter(len, map_ahead(read, _pieces(paths, schema, require_label)))
    first = next(tables, None)
    if first is None:
        raise no_rows(paths)
    yield first
    yield from tables


def read_tables(
    tables: Iterable[pa.Table], schema: Schema, convert: Convert, max_rows: int
) -> Iterator[pa.Table]:
    """As `read_files`, on this thread. With no rows the columns are still checked, and the table is empty."""
    before = 0
    for rows in map(schema.select, tables):
        for start in range(0, max(len(rows), 1), max_rows):
            try:
                yield convert(rows.slice(start, min(max_rows, len(rows))))
            except BadValueError as error:
                raise BadValueError(before + start + error.row, error.cause) from None
        before += len(rows)


def open_file(path: Path, schema: Schema) -> RowFile:
    """`schema` tells a header from the lines around it."""
    try:
        with path.open("rb") as stream:
            start = stream.read(8)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook; save it as CSV")
    file: RowFile
    is_parquet = start.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet"
    if is_parquet or start.startswith(_ARROW_STARTS) or path.suffix.lower() in (".arrow", ".feather"):
        file = ColumnarFile(path, is_parquet=is_parquet)
    else:
        head = read_head(path)
        is_json = {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}
        is_json_like = "".join(head).lstrip().startswith('{"')
        file = JsonLinesFile(path) if is_json or is_json_like else DelimitedFile(path, head, schema)
    if len(file.names) > MAX_COLUMNS:
        raise DataError(f"{file.names_place}: {len(file.names):,} columns; the limit is {MAX_COLUMNS:,}")
    return file


def locate_columns(file: RowFile, schema: Schema, *, require_label: bool = True) -> dict[str, int]:
    try:
        positions = schema.find_columns(file.names)
    except DataError as error:
        raise DataError(f"{file.names_place}: {error}") from None
    if require_label and schema.label not in positions:
        raise DataError(
            f"{file.names_place}: no label column {schema.label!r}, which training needs; "
            f"the columns are {listed(file.names)}"
        )
    return positions


def no_rows(paths: Sequence[Path]) -> DataError:
    return DataError(f"{paths[0]} has no rows" + (", nor have the files after it" if paths[1:] else ""))


def _pieces(paths: Iterable[Path], schema: Schema, require_label: bool) -> Iterator[tuple[Path, Piece]]:
    for path in paths:
        file = open_file(path, schema)
        for piece in file.pieces(locate_columns(file, schema, require_label=require_label)):
            yield path, piece
