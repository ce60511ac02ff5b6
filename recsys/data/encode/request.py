"""Encoding one request: a few rows of Python values, and a context that all of them share.

It is joined, derived and looked up by the same code as a file. Only the parsing of plain values differs: the
file parser makes a dozen calls of Arrow for each column, so here all ids are spelled and hashed in one such
pass, and all numbers read in another. Any other value goes to the file parser.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from recsys.config.columns import MAX_BAG_IDS
from recsys.data.arrays import (
    MISSING_HASH,
    Columns,
    as_columns,
    bag_lengths,
    bags_of_kept,
    hash_text,
)
from recsys.data.derive.columns import derive
from recsys.data.derive.side_tables import join_columns
from recsys.data.encode.encoder import FeatureEncoder
from recsys.data.encode.records import Column
from recsys.data.errors import BadValueError, DataError
from recsys.data.parse.rows import parse_rows
from recsys.data.parse.values import read_ids
from recsys.data.schema import Schema, check_column_count, listed
from recsys.data.sources.memory import as_tables

Names = tuple[str, ...]
ID_TYPES, _NUMBER_TYPES = {str, int, NoneType}, {float, int, NoneType}
_PRINTED_LIST_MARKS = "[{("
_EXACT_NUMBERS = 2.0**53


class UnusualValueError(Exception):
    """One that only the file parser reads."""


@dataclass(frozen=True, eq=False)
class EncodedRequest:
    """
    Attributes:
        dense: `[rows, dense features]`, float32.
        features: The table rows of each feature, in a batch's order.
        unknown: As `UnknownIds.count` gives it. The ids of the context count once.
    """

    dense: np.ndarray
    features: list[Column]
    unknown: np.ndarray

    def __len__(self) -> int:
        return len(self.dense)

    def pieces(self, most_rows: int, most_ids: int) -> Iterator["EncodedRequest"]:
        """The rows in order, with so many ids in a piece once the context is repeated, or about."""
        ids_in_a_row = sum(
            [len(column.values) // column.rows for column in self.features if column.lengths is not None]
        )
        size = min(most_rows, most_ids // (ids_in_a_row + 1) + 1)
        if len(self) <= size:
            yield self
            return
        for start in range(0, len(self), size):
            features = [column.cut(start, start + size) for column in self.features]
            yield EncodedRequest(self.dense[start : start + size], features, self.unknown)

    def repeated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """With the context in every row: a batch's ids, its lengths `[features, rows]`, and any weights."""
        rows, ids, weights = len(self), [], {}
        lengths = np.ones((len(self.features), rows), np.int32)
        for at, column in enumerate(self.features):
            is_shared = column.rows != rows
            ids.append(np.tile(column.values, rows) if is_shared else column.values)
            if column.lengths is not None:
                lengths[at] = column.lengths
            if column.weights is not None:
                weights[at] = np.tile(column.weights, rows) if is_shared else column.weights
        return np.concatenate(ids), lengths, joined_weights(ids, weights)


def joined_weights(ids: Sequence[np.ndarray], weights: Mapping[int, np.ndarray]) -> np.ndarray | None:
    """`weights` has those of some of the parts of `ids`, by position. The others weigh 1."""
    if not weights:
        return None
    return np.concatenate([weights.get(at, np.ones(len(part), np.float32)) for at, part in enumerate(ids)])


class RequestEncoder:
    """
    Attributes:
        listed: The columns that hold a list in each row, and `numeric` those that hold numbers.
        feature_columns: The column behind each feature.
    """

    def __init__(self, encoder: FeatureEncoder) -> None:
        schema = encoder.schema
        self.encoder, self.schema = encoder, schema
        self.feature_columns = tuple(feature.column for feature, _ in encoder.features)
        self.listed = {*schema.lists, *schema.number_lists, *schema.history_lists}
        self.numeric = {*schema.dense, *schema.number_lists, *schema.rate_values} - {*schema.lists}
        self._plain_lists = [
            name for name in schema.lists if name not in {*schema.list_weights, *schema.padding}
        ]
        self._arrow_lists = {name for name, _ in schema.attended}.union(
            *(side.columns for side in encoder.side_rows.values())
        )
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
        raw = {**columns, **{name: [value] for name, value in context.items()}}
        check_lengths = partial(check_list_lengths, longest_list, context)
        try:
            parsed = self._parse_plain(raw, check_lengths)
        except UnusualValueError:
            parsed = {}
        if rest := {name: cells for name, cells in raw.items() if name not in parsed}:
            if joined and not all(_has_one_type(cells, name in self.numeric) for name, cells in rest.items()):
                raise UnusualValueError
            parsed |= self._parse_any({name: cells for name, cells in rest.items() if name not in context})
            try:
                parsed |= self._parse_any({name: cells for name, cells in rest.items() if name in context})
            except BadValueError as error:
                raise DataError(f"context: {error.cause}") from None
            for name in filter(rest.__contains__, self.schema.lists):
                check_lengths(name, bag_lengths(parsed[name]))
        encoder = self.encoder
        parsed = join_columns(parsed, self.schema, encoder.side_rows)
        dense, features = encoder.look_up(parsed | derive(parsed, self.schema, encoder.event_log), rows)
        return EncodedRequest(np.ascontiguousarray(dense.T), features, encoder.unknown_ids.count(features))

    def _parse_plain(
        self, raw: Mapping[str, Any], check_lengths: Callable[[str, np.ndarray], None]
    ) -> Columns:
        """The numbers, the ids and the lists of ids without weights."""
        schema, lengths = self.schema, {}
        if set(map(type, raw.values())) != {list}:
            raise UnusualValueError
        numbers = {name: raw[name] for name in schema.dense if name in raw}
        ids = {name: raw[name] for name in (*schema.categorical, *schema.keys) if name in raw}
        for name in filter(raw.__contains__, self._plain_lists):
            ids[name], lengths[name] = _items(raw[name], schema.list_separator)
            check_lengths(name, lengths[name])
        ids = {name: _as_text(cells) for name, cells in ids.items()}
        parsed = _all_at_once(_read_numbers, numbers) | _all_at_once(partial(_hash_ids, schema), ids)
        for name, counts in lengths.items():
            kept = parsed[name] != MISSING_HASH
            if name in self._arrow_lists:
                parsed[name] = bags_of_kept(counts, parsed[name], kept)
            else:  # It is only looked up, and Arrow's calls would slow a small request by a quarter.
                parsed[name] = Column(parsed[name], counts).only(kept)
        return parsed

    def _parse_any(self, columns: Mapping[str, Any]) -> Columns:
        if not columns:
            return {}
        for name, cells in columns.items():
            check_nesting(name, cells, name in self.listed)
        schema = self.schema if self.schema.time in (None, *columns) else replace(self.schema, time=None)
        return as_columns(parse_rows(next(as_tables(columns)), schema))


def _match(schema: Schema, names: Names, shared: Names) -> tuple[dict[str, str], dict[str, str]]:
    """For each column that is read, its name among those of the rows, or else of the context."""
    spelled = (*names, *shared)
    check_column_count(len(spelled), "the request")
    found = {name: at for name, at in schema.find_columns(spelled).items() if name not in schema.outcomes}
    for together in (*schema.list_weights.items(), *(history.columns for history in schema.histories)):
        if len({found[name] < len(names) for name in together if name in found}) > 1:
            raise DataError(f"give the columns {listed(together)} all in the context, or all in the rows")
    of_rows = {name: spelled[at] for name, at in found.items() if at < len(names)}
    return of_rows, {name: spelled[at] for name, at in found.items() if name not in of_rows}


def check_list_lengths(longest: int, context: Mapping[str, Any], name: str, lengths: np.ndarray) -> None:
    if lengths[row := int(lengths.argmax())] > longest:
        cause = f"column {name!r} holds {lengths[row]:,} items; the limit is {longest:,}"
        raise DataError(f"context: {cause}") if name in context else BadValueError(row, cause)


def check_nesting(name: str, cells: Any, is_listed: bool) -> None:
    """Arrow would refuse these without naming the row."""
    if type(cells) is list and list in set(map(type, cells)):
        for row, cell in enumerate(cells):
            is_single = isinstance(cell, str | int | float) and cell == cell  # NaN is a missing list.
            if is_single if is_listed else type(cell) is list:
                cause = (
                    "one value, where other rows have lists" if is_listed else "a list, but takes one value"
                )
                raise BadValueError(row, f"column {name!r} holds {cause}")


def _all_at_once(read: Callable[[list[Any]], np.ndarray], columns: Mapping[str, list[Any]]) -> Columns:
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
    if not types <= ID_TYPES:
        raise UnusualValueError
    if NoneType in types:
        return ["" if cell is None else str(cell) for cell in cells]
    return list(map(str, cells)) if int in types else cells


def _hash_ids(schema: Schema, cells: list[str]) -> np.ndarray:
    try:
        return hash_text(read_ids(pa.array(cells, pa.string()), "", schema.id_rules, exact=True))
    except (UnicodeEncodeError, BadValueError):
        raise UnusualValueError from None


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
