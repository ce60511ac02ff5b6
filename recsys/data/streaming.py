"""Rows to be scored, in their order and without the cache."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.config.columns import FORM_SETTINGS
from recsys.data.arrays import plain
from recsys.data.batch import Batch
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.point_in_time import PointInTimeJoin
from recsys.data.derive.seen_rows import Overlap
from recsys.data.derive.side_tables import join_in_pieces
from recsys.data.encode.batches import batch_of
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.records import EncodedRows
from recsys.data.entries import map_table, write_tables
from recsys.data.errors import DataError, warn
from recsys.data.parse.fingerprints import with_fingerprints
from recsys.data.parse.rows import parse_rows, without_timelines, without_unused_label
from recsys.data.prefetch import map_ahead
from recsys.data.readers.reading import Convert, read_files, read_tables, unchanged
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema
from recsys.data.sources.files import find_files
from recsys.data.sources.memory import as_tables, is_path
from recsys.engine import connect
from recsys.storage import temporary_folder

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
) -> Iterator[Batch]:
    """Stream a file, folder or glob, or rows in memory. A table with no rows gives one empty batch.

    A bad value raises `DataError` with its file and line, or its row.

    Args:
        labels: Whether to read the labels, weights and groups where the rows have labels. Otherwise their
            columns are ignored. Labelled rows are all read first if a history or rate has a lag, and so
            takes them in.
        form: Keys of `FileForm`, for rows that were saved otherwise than in training. None changes nothing.
        overlap: Is given the labelled rows.
    """
    schema = encoder.schema.with_form(form) if form else encoder.schema

    def parse(table: pa.Table) -> pa.Table:
        table = without_unused_label(table, schema, wanted=labels)
        if schema.label not in table.column_names:
            return parse_rows(table, schema)
        return with_fingerprints(parse_rows(without_timelines(table, schema.lagged), schema), schema)

    def counted(parsed: pa.Table) -> pa.Table:
        if overlap is not None and schema.label in parsed.column_names:
            overlap.add(parsed)
        return parsed

    warned, missing = set[str](), encoder.missing_numbers()
    try:
        paths = find_files(os.fspath(rows)) if is_path(rows) else []
        parsed = (
            _read(paths, schema, parse) if paths else read_tables(as_tables(rows), schema, parse, max_rows)
        )
        pieces: Iterable[pa.Table] = map(counted, parsed)
        # Reading runs ahead, and the caller may read other columns of the same files meanwhile.
        with unchanged(paths), ExitStack() as held:
            event_log = encoder.event_log
            if labels and schema.lagged:
                pieces, event_log = _with_their_events(iter(pieces), encoder, held)
            for index, encoded in enumerate(_encoded(pieces, encoder, event_log, max_rows, bool(paths))):
                missing.add(encoded.dense)
                if index == 0 or len(encoded) >= _FEWEST_LATER_ROWS:
                    _warn_of_unknown_ids(rows, encoder, encoded, warned)
                for start in range(0, max(len(encoded), 1), max_rows):
                    yield batch_of(encoder.layout, encoded.cut(start, start + max_rows))
            missing.check(f"{rows}: " if is_path(rows) else "")
    except DataError as error:
        error.args = (_as_prediction_keys(str(error)),)
        raise


def _encoded(
    pieces: Iterable[pa.Table], encoder: FeatureEncoder, event_log: EventLog, least_rows: int, is_file: bool
) -> Iterator[EncodedRows]:
    """From parsed rows. A frame may be too small to repay threads."""
    encode = partial(encoder.encode_parsed, event_log=event_log)
    pieces = join_in_pieces(pieces, encoder.schema, encoder.side_rows, least_rows)
    return map_ahead(encode, pieces) if is_file else map(encode, pieces)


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

    def in_one_era() -> Iterator[tuple[pa.Table, np.ndarray]]:
        return ((table, np.ones(len(table), np.uint8)) for table in tables)

    with connect(folder) as engine:
        events = PointInTimeJoin(
            in_one_era, schema, encoder.event_log, encoder.seen_rows, engine, folder, lagged_only=True
        )
        return tables, events.seen_by(1)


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


def _read(paths: Sequence[Path], schema: Schema, convert: Convert) -> Iterator[pa.Table]:
    findings, told = Findings(), 0
    for rows in chain(read_files(paths, schema, convert, findings, require_label=False), [None]):
        for warning in list(findings.warnings.values())[told:]:
            warn(_as_prediction_keys(warning))
            told += 1
        if rows is not None:
            yield rows


def _warn_of_unknown_ids(rows: Any, encoder: FeatureEncoder, encoded: EncodedRows, warned: set[str]) -> None:
    for column, warning in encoder.unknown_ids.warnings(encoder.count_unknown(encoded)).items():
        if column not in warned:
            warned.add(column)
            warn(f"{rows}: {warning}" if is_path(rows) else warning)


def _as_prediction_keys(message: str) -> str:
    key = rf"\bdataset\.({'|'.join(FORM_SETTINGS)})\b(=?)"
    return re.sub(key, lambda found: f"{found[1]}=" if found[2] else f"the setting {found[1]}", message)
