"""Encoding one request: a few rows of Python values, and a context that all of them share.

The training parser makes a dozen calls of Arrow for each column. Here all ids are spelled and hashed in one
such pass, and all numbers read in another. Other columns, and any value that is not plain, go to the training
parser, so that results and errors are the same.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise, repeat
from types import NoneType
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from recsys.config.dataset import MAX_BAG_IDS
from recsys.data.arrays import (
    MISSING_HASH,
    bag_values,
    hash_text,
    make_bags,
    plain,
    vector_values,
)
from recsys.data.errors import BadValueError, DataError
from recsys.data.features.derived import derive
from recsys.data.features.encoder import FeatureEncoder, dense_columns
from recsys.data.features.parsing import TIME, parse_rows, weights_column
from recsys.data.features.side_tables import filled
from recsys.data.features.values import read_ids
from recsys.data.schema import Schema, check_column_count, listed
from recsys.data.sources.memory import as_tables

Names = tuple[str, ...]
Parsed = dict[str, Any]  # NumPy arrays, and for lists a `Column` or Arrow's. The context's have one row.
_ID_TYPES, _NUMBER_TYPES = {str, int, NoneType}, {float, int, NoneType}
_PRINTED_LIST_MARKS = "[{("
_EXACT_NUMBERS = 2.0**53


class UnusualValueError(Exception):
    """One that only the training parser reads."""


class Column(NamedTuple):
    """A value for each row, or with `lengths` a list. A column of the context has one row."""

    values: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def only(self, kept: np.ndarray) -> "Column":
        """Lists of the values that the mask `kept` marks."""
        if kept.all():
            return self
        owners = np.arange(self.rows).repeat(1 if self.lengths is None else self.lengths)
        weights = None if self.weights is None else self.weights[kept]
        return Column(self.values[kept], np.bincount(owners[kept], minlength=self.rows), weights)

    def cut(self, start: int, stop: int) -> "Column":
        if self.rows == 1:
            return self
        if self.lengths is None:
            return Column(self.values[start:stop])
        own = slice(self.lengths[:start].sum(), self.lengths[:stop].sum())
        return Column(
            self.values[own], self.lengths[start:stop], None if self.weights is None else self.weights[own]
        )


@dataclass(frozen=True, eq=False)
class EncodedRequest:
    """
    Attributes:
        dense: `[rows, dense features]`, float32.
        features: The table rows of each feature, in a batch's order.
        unknown: As `FeatureEncoder.count_unknown` gives it. The ids of the context count once.
    """

    dense: np.ndarray
    features: list[Column]
    unknown: np.ndarray

    def __len__(self) -> int:
        return len(self.dense)

    def pieces(self, most_rows: int, most_ids: int) -> Iterator["EncodedRequest"]:
        """The rows in order, with so many ids in a piece once the context is repeated, or about."""
        ids_in_a_row = sum([len(own.values) // own.rows for own in self.features if own.lengths is not None])
        size = min(most_rows, most_ids // (ids_in_a_row + 1) + 1)
        if len(self) <= size:
            yield self
            return
        for start in range(0, len(self), size):
            features = [own.cut(start, start + size) for own in self.features]
            yield EncodedRequest(self.dense[start : start + size], features, self.unknown)

    def repeated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """With the context in every row: a batch's ids, its lengths `[features, rows]`, and any weights."""
        rows, ids, weights = len(self), [], {}
        lengths = np.ones((len(self.features), rows), np.int32)
        for at, own in enumerate(self.features):
            is_shared = own.rows != rows
            ids.append(np.tile(own.values, rows) if is_shared else own.values)
            if own.lengths is not None:
                lengths[at] = own.lengths
            if own.weights is not None:
                weights[at] = np.tile(own.weights, rows) if is_shared else own.weights
        return np.concatenate(ids), lengths, joined_weights(ids, weights)


def joined_weights(ids: Sequence[np.ndarray], weights: Mapping[int, np.ndarray]) -> np.ndarray | None:
    """`weights` has those of some of the parts of `ids`, by position. The others weigh 1."""
    if not weights:
        return None
    return np.concatenate([weights.get(at, np.ones(len(own), np.float32)) for at, own in enumerate(ids)])


class RequestEncoder:
    """
    Attributes:
        listed: The columns that hold a list in each row, and `numeric` those that hold numbers.
        feature_columns: The column behind each feature.
    """

    def __init__(self, encoder: FeatureEncoder) -> None:
        schema = encoder.schema
        self._encoder, self.schema = encoder, schema
        self._features = [(feature.column, table) for table in encoder.tables for feature in table.members]
        self.feature_columns = tuple(column for column, _ in self._features)
        self.listed = {*schema.lists, *schema.number_lists, *schema.history_lists}
        self.numeric = {*schema.dense, *schema.number_lists, *schema.rate_values} - {*schema.lists}
        self._dense = dense_columns(schema)
        self._plain_lists = [
            name for name in schema.lists if name not in {*schema.list_weights, *schema.padding}
        ]
        # Comparing spellings takes longer than encoding a row, and a client's names seldom change.
        self.match = lru_cache(maxsize=16)(partial(_match, schema))

    def encode(
        self,
        columns: Mapping[str, Any],
        context: Mapping[str, Any],
        rows: int,
        *,
        longest_list: int = MAX_BAG_IDS,
        joined: bool = False,
    ) -> EncodedRequest:
        """Both mappings have the names that `match` gives. There is at least one row.

        Args:
            joined: The rows are those of several requests. Arrow reads a column of mixed types as one of
                them, so a row's result could depend on its neighbours. That raises `UnusualValueError`.
        """
        given = {**columns, **{name: [value] for name, value in context.items()}}
        check_lengths = partial(_check_lengths, longest_list, context)
        try:
            parsed = self._parse_plain(given, check_lengths)
        except UnusualValueError:
            parsed = {}
        if rest := {name: own for name, own in given.items() if name not in parsed}:
            if joined and not all(_has_one_type(own, name in self.numeric) for name, own in rest.items()):
                raise UnusualValueError
            parsed |= self._parse_any({name: own for name, own in rest.items() if name not in context})
            try:
                parsed |= self._parse_any({name: own for name, own in rest.items() if name in context})
            except BadValueError as error:
                raise DataError(f"context: {error.cause}") from None
            for name in filter(rest.__contains__, self.schema.lists):
                check_lengths(name, _lengths(parsed[name]))
        self._add_stored(parsed, rows)
        return self._encode_parsed(parsed, rows)

    def _parse_plain(
        self, given: Mapping[str, Any], check_lengths: Callable[[str, np.ndarray], None]
    ) -> Parsed:
        """The numbers, the ids and the lists of ids without weights."""
        schema, lengths = self.schema, {}
        if set(map(type, given.values())) != {list}:
            raise UnusualValueError
        numbers = {name: given[name] for name in schema.dense if name in given}
        ids = {name: given[name] for name in (*schema.categorical, *schema.keys) if name in given}
        for name in filter(given.__contains__, self._plain_lists):
            ids[name], lengths[name] = _items(given[name], schema.list_separator)
            check_lengths(name, lengths[name])
        ids = {name: _as_text(cells) for name, cells in ids.items()}
        parsed = _all_at_once(_read_numbers, numbers) | _all_at_once(partial(_hash_ids, schema), ids)
        for name, counts in lengths.items():
            parsed[name] = Column(parsed[name], counts).only(parsed[name] != MISSING_HASH)
        return parsed

    def _parse_any(self, columns: Mapping[str, Any]) -> Parsed:
        if not columns:
            return {}
        for name, cells in columns.items():
            _check_nesting(name, cells, name in self.listed)
        schema = self.schema if self.schema.time in (None, *columns) else replace(self.schema, time=None)
        parsed = parse_rows(next(as_tables(columns)), schema)
        return {name: _as_parsed(own) for name, own in zip(parsed.column_names, parsed.columns, strict=True)}

    def _add_stored(self, parsed: Parsed, rows: int) -> None:
        """Side tables and derived columns. What follows from the context alone has one row."""
        schema, past = self.schema, self._encoder.past
        parsed |= {name: _as_arrow(parsed[name]) for name, _ in schema.sequences if name in parsed}
        for table in schema.side_tables:
            side = self._encoder.side_rows[table.name]
            found = pa.array(side.find(parsed[table.key]))
            for name, own in side.columns.items():
                stored = own.take(found)
                parsed[name] = _as_parsed(
                    filled(_as_arrow(parsed[name]), stored) if name in parsed else stored
                )
        if rows == 1 or not schema.timelines:
            parsed |= derive(parsed, schema, past)
            return
        shared = [own for own in schema.histories if all(len(parsed[key]) == 1 for key in (TIME, *own.by))]
        others = tuple(own for own in schema.histories if own not in shared)
        keys = {TIME, *(key for own in schema.timelines for key in own.by)}
        repeated = parsed | {key: parsed[key].repeat(rows) for key in keys if len(parsed[key]) == 1}
        parsed |= derive(parsed, replace(schema, histories=tuple(shared), rates=()), past)
        parsed |= derive(repeated, replace(schema, histories=others, sequences=(), time_features=()), past)

    def _encode_parsed(self, parsed: Parsed, rows: int) -> EncodedRequest:
        encoder, schema, start = self._encoder, self.schema, 0
        numbers = np.empty((encoder.num_dense, rows), np.float32)
        for name, keys in self._dense.items():
            values = vector_values(parsed[name]).T if name in schema.vectors else parsed[name]
            numbers[start : (start := start + len(keys))] = values
        dense = encoder.scaling.apply(numbers).T.astype(np.float32, order="C")
        features: list[Column] = []
        unknown: list[int] = []
        for name, table in self._features:
            values = parsed[name]
            if isinstance(values, np.ndarray):
                features.append(Column(table.rows(values)))
            elif isinstance(values, Column):
                features.append(Column(table.rows(values.values), values.lengths))
            else:
                weights = bag_values(parsed[weights_column(name)]) if name in schema.list_weights else None
                features.append(Column(table.rows(bag_values(values)), _lengths(values), weights))
            unknown += encoder.unknown_ids.among(table, features[-1].values)
        return EncodedRequest(dense, features, np.array(unknown).reshape(-1, 2))


def _match(schema: Schema, names: Names, shared: Names) -> tuple[dict[str, str], dict[str, str]]:
    """For each column that is read, its name among those of the rows, or else of the context."""
    given = (*names, *shared)
    check_column_count(len(given), "the request")
    found = {name: at for name, at in schema.find_columns(given).items() if name not in schema.outcomes}
    for together in (*schema.list_weights.items(), *(own.columns for own in schema.histories)):
        if len({found[name] < len(names) for name in together if name in found}) > 1:
            raise DataError(f"give the columns {listed(together)} all in the context, or all in the rows")
    own = {name: given[at] for name, at in found.items() if at < len(names)}
    return own, {name: given[at] for name, at in found.items() if name not in own}


def _check_lengths(longest: int, context: Mapping[str, Any], name: str, lengths: np.ndarray) -> None:
    if lengths[row := int(lengths.argmax())] > longest:
        cause = f"column {name!r} holds {lengths[row]:,} items; the limit is {longest:,}"
        raise DataError(f"context: {cause}") if name in context else BadValueError(row, cause)


def _check_nesting(name: str, cells: Any, is_listed: bool) -> None:
    """Arrow would refuse these without naming the row."""
    if type(cells) is list and list in set(map(type, cells)):
        for row, cell in enumerate(cells):
            is_single = isinstance(cell, str | int | float) and cell == cell  # NaN is a missing list.
            if is_single if is_listed else type(cell) is list:
                cause = (
                    "one value, where other rows have lists" if is_listed else "a list, but takes one value"
                )
                raise BadValueError(row, f"column {name!r} holds {cause}")


def _as_parsed(column: pa.Array | pa.ChunkedArray) -> Any:
    return plain(column) if pa.types.is_nested(column.type) else column.to_numpy()


def _as_arrow(parsed: Any) -> pa.Array:
    if isinstance(parsed, Column):
        return make_bags(_lengths(parsed), parsed.values)
    return pa.array(parsed) if isinstance(parsed, np.ndarray) else parsed


def _lengths(lists: Any) -> np.ndarray:
    return cast(np.ndarray, lists.lengths) if isinstance(lists, Column) else np.diff(lists.offsets)


def _all_at_once(read: Callable[[list[Any]], np.ndarray], columns: Mapping[str, list[Any]]) -> Parsed:
    if not columns:
        return {}
    values, bounds = read(_joined(columns.values())), accumulate(map(len, columns.values()), initial=0)
    return {name: values[start:stop] for name, (start, stop) in zip(columns, pairwise(bounds), strict=True)}


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))


def _has_one_type(cells: list[Any], is_numeric: bool) -> bool:
    types = set(map(type, cells)) - {NoneType}
    if types == {list}:
        return _has_one_type(_joined(filter(None, cells)), is_numeric)
    return len(types) <= 1 or (is_numeric and types <= _NUMBER_TYPES)


def _items(cells: list[Any], separator: str) -> tuple[list[Any], np.ndarray]:
    """All the items of a column of lists, or of text that stands for lists, and how many each row has."""
    types = set(map(type, cells))
    if NoneType in types:
        cells = [("" if str in types else []) if cell is None else cell for cell in cells]
    if types <= {list, NoneType}:
        items, lengths = _joined(cells), np.fromiter(map(len, cells), np.int64, len(cells))
    elif (
        types <= {str, NoneType}
        and len(separator) == 1
        and not any(map((text := separator.join(cells)).__contains__, _PRINTED_LIST_MARKS))
    ):
        items = text.split(separator)
        lengths = np.fromiter(map(str.count, cells, repeat(separator)), np.int64, len(cells)) + 1
    else:
        raise UnusualValueError
    return items, lengths


def _as_text(cells: list[Any]) -> list[str]:
    types = set(map(type, cells))
    if not types <= _ID_TYPES:
        raise UnusualValueError
    if NoneType in types:
        return ["" if cell is None else str(cell) for cell in cells]
    return list(map(str, cells)) if int in types else cells


def _hash_ids(schema: Schema, cells: list[str]) -> np.ndarray:
    try:
        text = pa.array(cells, pa.string())
    except UnicodeEncodeError:
        raise UnusualValueError from None
    return hash_text(read_ids(text, "", schema.id_rules))


def _read_numbers(cells: list[Any]) -> np.ndarray:
    if not set(map(type, cells)) <= _NUMBER_TYPES:
        raise UnusualValueError
    try:
        numbers = np.array(cells, np.float64)
    except OverflowError:
        raise UnusualValueError from None
    if (np.abs(numbers) >= _EXACT_NUMBERS).any():
        raise UnusualValueError
    return numbers.astype(np.float32)
