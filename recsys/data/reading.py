"""Stream the rows of files of any format, parsing several pieces at once."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.data.batch import Batch
from recsys.data.columns import is_blank, plain
from recsys.data.delimited import DelimitedFile
from recsys.data.drift import unfamiliar_columns
from recsys.data.encoder import FeatureEncoder
from recsys.data.errors import BadValueError, DataError, DataWarning
from recsys.data.files import find_files
from recsys.data.json_lines import JsonLinesFile
from recsys.data.memory import as_tables
from recsys.data.parquet import ParquetFile
from recsys.data.parsing import parse_rows
from recsys.data.pieces import Piece, RowFile
from recsys.data.prefetch import map_ahead
from recsys.data.schema import MAX_COLUMNS, Schema, listed
from recsys.data.text import read_head

Convert = Callable[[pa.Table], pa.Table]


def read_rows(path: str | os.PathLike[str], encoder: FeatureEncoder) -> Iterator[pa.Table]:
    """Stream a file, folder or glob in order, as tables that `encoder.encode` takes.

    The tables hold the encoder's columns under its names, and the label if the file has labels. Every value
    has been checked, and a bad one raises `DataError` with its file and line.
    """
    schema = encoder.schema

    def checked(rows: pa.Table) -> pa.Table:
        if schema.label in rows.column_names and is_blank(plain(rows[schema.label])):
            rows = rows.drop_columns(schema.label)
        parse_rows(rows, schema)
        return rows

    for index, rows in enumerate(
        read_files(find_files(os.fspath(path)), schema, checked, require_label=False)
    ):
        if index == 0:
            for warning in unfamiliar_columns(encoder, encoder.encode_parsed(parse_rows(rows, schema))):
                print(f"warning: {path}: {warning}", file=sys.stderr)
        yield rows


def read_batches(
    rows: Any, encoder: FeatureEncoder, *, labels: bool, max_rows: int = 8192
) -> Iterator[Batch]:
    """Stream files, or rows in memory, in order. A table with no rows gives one empty batch."""
    schema = encoder.schema

    def parse(table: pa.Table) -> pa.Table:
        if schema.label in table.column_names and (not labels or is_blank(plain(table[schema.label]))):
            table = table.drop_columns(schema.label)
        return parse_rows(table, schema)

    def parse_tables() -> Iterator[pa.Table]:
        before = 0
        for table in as_tables(rows):
            found = schema.find_columns(table.column_names)
            table = pa.table({name: table.column(at) for name, at in found.items()})
            for start in range(0, max(len(table), 1), max_rows):
                try:
                    yield parse(table.slice(start, max_rows))
                except BadValueError as error:
                    raise BadValueError(before + start + error.row, error.cause) from None
            before += len(table)

    is_path = isinstance(rows, str | os.PathLike)
    pieces = (
        read_files(find_files(os.fspath(rows)), schema, parse, require_label=False)
        if is_path
        else parse_tables()
    )
    for index, parsed in enumerate(pieces):
        encoded = encoder.encode_parsed(parsed)
        for warning in unfamiliar_columns(encoder, encoded) if index == 0 else ():
            warnings.warn(f"{rows}: {warning}" if is_path else warning, DataWarning, stacklevel=2)
        for start in range(0, max(len(encoded), 1), max_rows):
            part = encoded.take(np.arange(start, min(start + max_rows, len(encoded))))
            yield encoder.layout.batch(part, labelled=schema.label in parsed.column_names)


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


def open_file(path: Path, schema: Schema) -> RowFile:
    """`schema` tells a header from the lines around it."""
    try:
        with path.open("rb") as stream:
            is_parquet = stream.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook; save it as CSV")
    file: RowFile
    if is_parquet:
        file = ParquetFile(path)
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
