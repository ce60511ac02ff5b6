"""Rows to be scored, in their order and without the cache."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from recsys.config.columns import FORM_SETTINGS
from recsys.data.arrays import plain
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.point_in_time import PointInTimeJoin
from recsys.data.derive.seen_rows import Overlap
from recsys.data.derive.side_tables import join, join_in_pieces, rows_at_once
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.records import EncodedRows
from recsys.data.entries import map_table, write_tables
from recsys.data.errors import DataError, warn
from recsys.data.parse.fingerprints import ROW, with_fingerprints
from recsys.data.parse.rows import TIME, parse_rows, without_timelines, without_unused_label
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import Convert, Rows, Spread, open_files, read_files, read_tables, unchanged
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema
from recsys.data.sources.files import find_files
from recsys.data.sources.memory import as_tables, is_path
from recsys.data.spread import Chunk, Chunks
from recsys.data.workers import Workers
from recsys.storage import temporary_folder

if TYPE_CHECKING:
    from recsys.data.batch import Batch

_LARGE_TEXT_BYTES = 1 << 29
# A short last piece would draw a warning by chance too often.
_FEWEST_LATER_ROWS = 100


def read_batches(
    rows: Any,
    encoder: FeatureEncoder,
    *,
    labels: bool,
    max_rows: int = 8192,
    form: Mapping[str, Any] | None = None,
    overlap: Overlap | None = None,
    processes: bool = True,
) -> "Iterator[Batch]":
    """Stream a file, folder or glob, or rows in memory. A table with no rows gives one empty batch.

    A bad value raises `DataError` with its file and line, or its row.

    Args:
        labels: Whether to read the labels, weights and groups where the rows have labels. Otherwise their
            columns are ignored. Labelled rows are all read first if a history or rate has a lag, and so
            takes them in.
        form: Keys of `FileForm`, for rows that were saved otherwise than in training. None changes nothing.
        overlap: Is given the labelled rows.
        processes: Whether a large text file may be read by several.
    """
    from recsys.data.encode.batches import batch_of  # It imports torch, which those processes do without.

    schema = encoder.schema.with_form(form) if form else encoder.schema
    parse = partial(_parse, schema, labels)

    def counted(parsed: pa.Table) -> pa.Table:
        if overlap is not None and schema.label in parsed.column_names:
            overlap.add(parsed)
        return parsed

    def encoded_rows(held: ExitStack) -> Iterator[EncodedRows]:
        waits, event_log = labels and bool(schema.lagged), encoder.event_log
        if paths and not waits:
            spread = _spreading(paths, schema, held) if processes else map_ahead
            for piece in _read(paths, schema, partial(_Piece.of, parse, encoder, max_rows), spread):
                parsed = counted(piece.parsed)
                yield from (
                    [piece.encoded]
                    if piece.encoded
                    else _encoded([parsed], encoder, event_log, max_rows, map_ahead)
                )
            return
        tables = (
            _read(paths, schema, parse) if paths else read_tables(as_tables(rows), schema, parse, max_rows)
        )
        pieces: Iterable[pa.Table] = map(counted, tables)
        if waits:
            pieces, event_log = _with_their_events(iter(pieces), encoder, held)
        # A frame may be too small to repay threads.
        yield from _encoded(pieces, encoder, event_log, max_rows, map_ahead if paths else map)

    warned, missing = set[str](), encoder.missing_numbers()
    try:
        paths = find_files(os.fspath(rows)) if is_path(rows) else []
        # Reading runs ahead, and the caller may read other columns of the same files meanwhile.
        with unchanged(paths), ExitStack() as held:
            for index, encoded in enumerate(encoded_rows(held)):
                missing.add(encoded.dense)
                if index == 0 or len(encoded) >= _FEWEST_LATER_ROWS:
                    _warn_of_unknown_ids(rows, encoder, encoded, warned)
                for start in range(0, max(len(encoded), 1), max_rows):
                    yield batch_of(encoder.layout, encoded.cut(start, start + max_rows))
            missing.check(f"{rows}: " if is_path(rows) else "")
    except DataError as error:
        error.args = (_as_prediction_keys(str(error)),)
        raise


def _parse(schema: Schema, labels: bool, table: pa.Table) -> pa.Table:
    table = without_unused_label(table, schema, wanted=labels)
    if schema.label not in table.column_names:
        return parse_rows(table, schema)
    return with_fingerprints(parse_rows(without_timelines(table, schema.lagged), schema), schema)


@dataclass(frozen=True)
class _Piece:
    """Rows are encoded where they are parsed, unless side tables or histories make them too large."""

    parsed: pa.Table
    encoded: EncodedRows | None

    def __len__(self) -> int:
        return len(self.encoded or self.parsed)

    @staticmethod
    def of(parse: Convert, encoder: FeatureEncoder, least_rows: int, table: pa.Table) -> "_Piece":
        schema, parsed = encoder.schema, parse(table)
        if len(parsed) > max(rows_at_once(schema, encoder.side_rows), least_rows):
            return _Piece(parsed, None)
        counted = [name for name in (ROW, TIME, *schema.targets) if name in parsed.column_names]
        return _Piece(parsed.select(counted), encoder.encode_parsed(join(parsed, schema, encoder.side_rows)))


def _spreading(paths: Sequence[Path], schema: Schema, held: ExitStack) -> Spread:
    """Threads wait for the GIL while they parse text. Parquet is quick enough on them."""
    size = sum(path.stat().st_size for path in paths)
    if size < _LARGE_TEXT_BYTES or any(file.typed for file in open_files(paths, schema, Findings())):
        return map_ahead
    workers = Workers(held.enter_context(temporary_folder()), sharers=None)
    return partial(held.enter_context(workers).map, parts=sys.maxsize, size=size)


def _encoded(
    parsed: Iterable[pa.Table], encoder: FeatureEncoder, event_log: EventLog, least_rows: int, spread: Spread
) -> Iterator[EncodedRows]:
    pieces = join_in_pieces(parsed, encoder.schema, encoder.side_rows, least_rows)
    return spread(partial(encoder.encode_parsed, event_log=event_log), pieces)


def _with_their_events(
    pieces: Iterator[pa.Table], encoder: FeatureEncoder, held: ExitStack
) -> tuple[Iterable[pa.Table], EventLog]:
    """The pieces again, and an event log that has taken them in, if they are labelled."""
    schema, first = encoder.schema, next(pieces, None)
    if first is None or not len(first) or schema.label not in first.column_names:
        return chain([] if first is None else [first], pieces), encoder.event_log

    def labelled(rows: pa.Table) -> pa.Table:
        if schema.label not in rows.column_names:
            raise DataError(f"a history or rate with a lag needs the label {schema.label!r} in every row")
        return rows

    folder = held.enter_context(temporary_folder())
    joined = join_in_pieces(map(labelled, chain([first], pieces)), schema, encoder.side_rows)
    write_tables(joined, folder / "log")
    tables = [pa.table(batch) for batch in map_table(folder / "log").to_batches() if len(batch)]

    def in_one_era() -> Iterator[Chunk]:
        return (Chunk(table, np.zeros(len(table), np.int8)) for table in tables)

    with Workers(folder) as workers:
        log = Chunks([in_one_era], [0], workers)
        return tables, PointInTimeJoin(
            log, schema, encoder.event_log, encoder.seen_rows, lagged_only=True
        ).seen_by(1)


def read_columns(location: str, schema: Schema, names: Sequence[str]) -> Iterator[pa.Table]:
    """Any columns of the rows that `read_batches` gives, unparsed. It leaves the warnings to that."""
    spellings = {schema.key(name): name for name in schema.columns}
    found = [name if name in schema.columns else spellings.get(schema.key(name), name) for name in names]
    # Beside the model's own columns, so that the same header and rows are found.
    others = (name for name in found if name not in schema.columns)
    wider = replace(schema, categorical=(*schema.categorical, *others))

    def select(rows: pa.Table) -> pa.Table:
        if absent := [name for name in found if name not in rows.column_names]:
            raise DataError(f"column {absent[0]!r} is missing")
        return pa.table([plain(rows[name]) for name in found], names)

    try:
        yield from read_files(find_files(location), wider, select, Findings(), require_label=False)
    except DataError as error:
        raise DataError(_as_prediction_keys(str(error))) from None


def _read(
    paths: Sequence[Path], schema: Schema, convert: Callable[[pa.Table], Rows], spread: Spread = map_ahead
) -> Iterator[Rows]:
    findings, told = Findings(), 0
    for rows in chain(
        read_files(paths, schema, convert, findings, require_label=False, spread=spread), [None]
    ):
        for warning in list(findings.warnings.values())[told:]:
            warn(_as_prediction_keys(warning))
            told += 1
        if rows is not None:
            yield rows


def _warn_of_unknown_ids(rows: Any, encoder: FeatureEncoder, encoded: EncodedRows, warned: set[str]) -> None:
    unknown = encoder.unknown_ids
    for column, warning in unknown.warnings(unknown.count(encoded.features)).items():
        if column not in warned:
            warned.add(column)
            warn(f"{rows}: {warning}" if is_path(rows) else warning)


def _as_prediction_keys(message: str) -> str:
    key = rf"\bdataset\.({'|'.join(FORM_SETTINGS)})\b(=?)"
    return re.sub(key, lambda found: f"{found[1]}=" if found[2] else f"the setting {found[1]}", message)
