"""Stream the rows of files of any format, parsing several pieces at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from recsys.data.errors import BadValueError, DataError
from recsys.data.prefetch import map_ahead
from recsys.data.readers.delimited import DelimitedFile
from recsys.data.readers.row_file import ColumnarFile, RowFile
from recsys.data.readers.text import JsonLinesFile, read_head
from recsys.data.schema import Schema

Convert = Callable[[pa.Table], pa.Table]

_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # A file, and a stream.


def read_files(
    paths: Sequence[Path], schema: Schema, convert: Convert, *, require_label: bool = True
) -> Iterator[pa.Table]:
    """`convert` of each piece's rows, which have the schema's column names. No table is empty."""

    def pieces() -> Iterator[tuple[RowFile, Any]]:
        for path in paths:
            file = open_file(path, schema)
            file.locate(schema, require_label=require_label)
            yield from ((file, piece) for piece in file.pieces())

    def read(placed: tuple[RowFile, Any]) -> pa.Table:
        file, piece = placed
        rows = file.table(piece)
        try:
            return convert(rows)
        except BadValueError as error:
            raise DataError(f"{file.place(piece, error.row)}: {error.cause}") from None
        except DataError as error:
            raise DataError(f"{file.path}: {error}") from None

    tables = filter(len, map_ahead(read, pieces()))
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
    is_parquet = start.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet"
    if is_parquet or start.startswith(_ARROW_STARTS) or path.suffix.lower() in (".arrow", ".feather"):
        return ColumnarFile(path, is_parquet=is_parquet)
    head = read_head(path)
    is_json = {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    is_json_like = "".join(head).lstrip().startswith('{"')
    return JsonLinesFile(path) if is_json or is_json_like else DelimitedFile(path, head, schema)


def no_rows(paths: Sequence[Path]) -> DataError:
    return DataError(f"{paths[0]} has no rows" + (", nor have the files after it" if paths[1:] else ""))
