"""Telling a model in this process of later events, and of new rows of its side tables."""

import os
from collections.abc import Callable, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any

import pyarrow as pa

from recsys.data.derive.live_state import LiveState
from recsys.data.encode.posted import PostedRows
from recsys.data.errors import BadValueError, DataError, warn
from recsys.data.readers.reading import read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema, check_column_count
from recsys.data.sources.files import find_files
from recsys.data.sources.memory import as_tables, is_path

NO_LAG = (
    "no history or rate of this model has a lag, so events change none of its scores; train it with "
    "dataset.lag_seconds=0, or the time that an event takes to arrive"
)


def observed(state: LiveState, posted: PostedRows, rows: Any) -> LiveState:
    if not state.schema.lagged:
        warn(NO_LAG)
    return _after(state, rows, state.schema, lambda state, piece: state.with_events(posted.events(piece)))


def updated(state: LiveState, posted: PostedRows, name: str, rows: Any) -> LiveState:
    def update(state: LiveState, piece: dict[str, Any]) -> LiveState:
        return state.with_side_rows(name, *posted.side_rows(name, piece))

    return _after(state, rows, posted.side_schema(name), update)


def as_columns(rows: list[dict[str, Any]], keys: Mapping[str, str]) -> dict[str, list[Any]]:
    """Each name's values, by its key. One that is left out by mistake must not pass for a missing one."""
    try:
        return {name: list(map(itemgetter(key), rows)) for name, key in keys.items()}
    except KeyError as error:
        at = next(at for at, row in enumerate(rows) if error.args[0] not in row)
        raise BadValueError(at, f"column {error!s:.70} is missing; send null for no value") from None


def all_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    # With as many names in every row, one that the first row lacks shows as another that is missing.
    names = dict.fromkeys(chain.from_iterable(rows if len(set(map(len, rows))) > 1 else rows[:1]))
    check_column_count(len(names), "the rows")
    return as_columns(rows, {name: name for name in names})


def _after(
    state: LiveState, rows: Any, schema: Schema, add: Callable[[LiveState, dict[str, Any]], LiveState]
) -> LiveState:
    if is_path(rows):
        tables = read_files(find_files(os.fspath(rows)), schema, lambda table: table, Findings())
    else:
        is_records = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
        tables = as_tables(all_columns(rows) if is_records else rows)
    before = 0
    for table in filter(len, tables):
        try:
            state, before = add(state, _by_name(table)), before + len(table)
        except BadValueError as error:
            raise BadValueError(before + error.row, error.cause) from None
    return state


def _by_name(table: pa.Table) -> dict[str, Any]:
    if len(columns := dict(zip(table.column_names, table.columns, strict=True))) < table.num_columns:
        raise DataError("a column appears more than once; rename or remove one")
    return columns
