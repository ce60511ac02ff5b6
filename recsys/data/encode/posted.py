"""Parsing the rows that a deployed model is told of: events, and rows of its side tables."""

import time
from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys.config.columns import TIME_UNITS, SideTableSettings
from recsys.data.arrays import MISSING_HASH, Columns, as_columns, plain
from recsys.data.derive.columns import are_strays, check_times
from recsys.data.derive.event_log import EventLog
from recsys.data.derive.events import row_weights, source_columns
from recsys.data.encode.request import ID_TYPES, check_nesting
from recsys.data.errors import DataError
from recsys.data.parse.rows import TIME, parse_rows
from recsys.data.parse.times import NEAR_1970, SECOND
from recsys.data.parse.values import refuse
from recsys.data.schema import BINARY, Schema, check_column_count, listed
from recsys.data.sources.memory import as_tables

_MOST_AHEAD = 86_400 * SECOND  # A local time with no zone is read as UTC.
_MOST_WEIGHT = 2.0**28  # Totals must fit int64.
_LARGE = 1e15  # Any integer below it is a float too.
# From 2001 to 2030, a count since 1970 has one possible unit, and does not look like a written date.
_PLAIN_TIMES = range(10**18, 19 * 10**17)


class _Range(NamedTuple):
    """Numbers that the parser takes in some column."""

    low: float = -_LARGE
    high: float = _LARGE
    may_be_empty: bool = True
    only_ends: bool = False

    def holds(self, cells: list[Any]) -> bool:
        try:
            values = set(cells)
            if self.may_be_empty:
                values.discard(None)
            if self.only_ends:
                return values <= {self.low, self.high}
            return self.low <= min(values, default=self.low) and max(values, default=self.low) <= self.high
        except TypeError:  # Text, a list, or an empty value.
            return False


class PostedRows:
    """`rows` are columns by the names that they were sent under. A bad value raises `BadValueError`.

    Attributes:
        needed: The columns that an event must have.
    """

    def __init__(self, schema: Schema, stored: EventLog) -> None:
        self._schema, self._stored, self._sources = schema, stored, source_columns(schema)
        names = (schema.time, *schema.targets, schema.weight, *(spec.where for spec in schema.histories))
        self.needed = tuple(dict.fromkeys(name for name in (*self._sources.values(), *names) if name))
        self._ids = {*schema.categorical, *schema.keys} - {*names}
        self._sides = {
            table.name: (table.key, schema.of_side_table(table, SideTableSettings()))
            for table in schema.side_tables
        }
        self._find, self._ranges = lru_cache(16)(partial(_find, schema)), _plain_ranges(schema)

    def events(self, rows: Mapping[str, Any], *, only_check: bool = False) -> Columns:
        """New ones, of which every column that the model has is checked.

        Args:
            only_check: For lists of Python values. Of plain ones, which cannot be wrong, it gives at most the
                newest time, since the parser would take longer than storing them.
        """
        schema, found = self._schema, self._find(tuple(rows))
        if missing := [name for name in self.needed if name not in found]:
            raise DataError(f"an event needs the column{'s' * (len(missing) > 1)} {listed(missing)}")
        columns = {name: rows[key] for name, key in found.items()}
        for name in self._ids & {*columns} if only_check else ():
            if set(map(type, columns[name])) <= ID_TYPES:
                del columns[name]
        if not columns:
            return {}
        if only_check and (newest := self._newest_if_plain(columns)):
            return {TIME: np.array([newest])}
        raw = _as_table(columns, schema)
        parsed = as_columns(parse_rows(raw, schema))
        if schema.time is None:
            return parsed
        times, name = plain(raw[schema.time]), schema.time
        refuse(parsed[TIME] > time.time_ns() + _MOST_AHEAD, times, name, "a time that has come yet")
        refuse(are_strays(parsed[TIME], self._stored), times, name, "a time in the unit of the model's log")
        if schema.weight is not None and schema.rates:
            is_heavy = row_weights(parsed, schema) > _MOST_WEIGHT
            refuse(is_heavy, plain(raw[schema.weight]), schema.weight, "a weight on the scale of training's")
        return parsed

    def _newest_if_plain(self, columns: Mapping[str, list[Any]]) -> int | None:
        schema = self._schema
        if schema.time is None or schema.form.time_format or self._stored.bounds.item(0) <= NEAR_1970:
            return None
        for name, cells in columns.items():
            if name != schema.time and not (name in self._ranges and self._ranges[name].holds(cells)):
                return None
        types = set(map(type, times := columns[schema.time]))
        if not types <= {int, float} or ((last := max(times)) > _LARGE and float in types):
            return None
        first = min(times)
        for unit in TIME_UNITS.values() if schema.time_unit == "auto" else [TIME_UNITS[schema.time_unit]]:
            if _PLAIN_TIMES.start <= first * unit <= last * unit < _PLAIN_TIMES.stop:
                newest = int(Decimal(repr(last)) * unit)  # A float counts as it is printed.
                return newest if newest <= time.time_ns() + _MOST_AHEAD else None
        return None

    def stored_events(self, rows: Mapping[str, Any]) -> tuple[Columns, bool]:
        """Those that this or an earlier model accepted, and whether they lack one of its id columns."""
        schema, found, count = self._schema, self._find(tuple(rows)), len(next(iter(rows.values())))
        columns = {name: rows[found[name]] for name in (*self.needed, *self._sources) if name in found}
        missing = {name: [None] * count for name in self.needed if name not in found}
        parsed = as_columns(parse_rows(_as_table(columns | missing, schema), schema))
        if schema.time is not None:
            check_times(parsed[TIME], schema, self._stored)
        return parsed, any(name in self._sources for name in missing)

    def side_schema(self, name: str) -> Schema:
        if name not in self._sides:
            raise DataError(
                f"there is no side table {name[:60]!r}; the model has {listed(list(self._sides)) or 'none'}"
            )
        return self._sides[name][1]

    def side_rows(self, name: str, rows: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, pa.Array]]:
        """The hashes of their keys, and the other columns that they have."""
        schema, key = self.side_schema(name), self._sides[name][0]
        found = _find(schema, tuple(rows))
        if key not in found or len(found) == 1:
            others = [column for column in schema.inputs if column != key]
            raise DataError(f"a row of the side table {name} needs {key!r}, and some of {listed(others)}")
        raw = _as_table({column: rows[spelled] for column, spelled in found.items()}, schema)
        parsed = parse_rows(raw, schema)
        refuse((keys := parsed[key].to_numpy()) == MISSING_HASH, plain(raw[key]), key, "a key")
        return keys, {column: plain(parsed[column]) for column in parsed.column_names if column != key}


def _plain_ranges(schema: Schema) -> dict[str, _Range]:
    ranges = dict.fromkeys(
        filter(None, (*schema.dense, *(spec.where for spec in schema.histories))), _Range()
    )
    if schema.weight is not None:
        ranges[schema.weight] = _Range(0, min(_MOST_WEIGHT * schema.weight_unit / 2, _LARGE), False)
    kinds = {BINARY: _Range(0, 1, only_ends=True), "soft": _Range(0, 1), "log_regression": _Range(0)}
    for name, kind in schema.targets.items():
        ranges[name] = kinds.get(kind, _Range()) if schema.label_threshold is None else _Range()
        ranges[name] = ranges[name]._replace(may_be_empty=bool(schema.labels))
    return {} if schema.form.positives else ranges


def _find(schema: Schema, names: Collection[str]) -> dict[str, str]:
    """For each of the schema's columns that is among `names`, how it is spelled there."""
    check_column_count(len(names), "the rows")
    keys = set(map(schema.key, names))
    spelled = [*names, *(name for name in schema.inputs if schema.key(name) not in keys)]
    return {name: spelled[at] for name, at in schema.find_columns(spelled).items() if at < len(names)}


def _as_table(columns: Mapping[str, Any], schema: Schema) -> pa.Table:
    for name, cells in columns.items():
        check_nesting(name, cells, name in (*schema.lists, *schema.number_lists, *schema.history_lists))
    return next(as_tables(columns))
