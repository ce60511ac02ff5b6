"""The parsed rows of side tables, which are stored with the encoder and joined to other rows by key."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys.data.arrays import (
    MISSING_HASH,
    Columns,
    as_column,
    as_columns,
    bag_lengths,
    bag_values,
    choose_rows,
    find_hashes,
    hash_text,
    make_bags,
    make_vectors,
    plain,
    vector_values,
)
from recsys.data.errors import DataError
from recsys.data.parse.fingerprints import hash_cells
from recsys.data.parse.rows import parse_rows
from recsys.data.parse.values import read_ids, refuse
from recsys.data.readers.reading import Convert, find_row, read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema, SideTable
from recsys.data.spread import Each

_GROWN_BYTES = 1 << 25
_FEW_SHARE = 0.05
_SAMPLE_KEYS = 100_000
_RAW_KEY = " key"
# Spreadsheets and databases drop or add leading zeros, and change letter case.
SPELLINGS: tuple[Callable[[pa.Array], pa.Array], ...] = (
    lambda keys: pc.replace_substring_regex(keys, r"^0+(\d+)$", r"\1"),
    pc.utf8_lower,
    pc.utf8_upper,
    *(partial(pc.utf8_lpad, width=width, padding="0") for width in range(2, 21)),
)


@dataclass(frozen=True, eq=False)
class SideRows:
    """One side table.

    Attributes:
        keys: The sorted hashes of its keys.
        columns: As `parse_rows` gives them. They have a row for each key, and a last one of missing values.
        posted: The rows that have come since, and take the place of these. They are not stored.
    """

    keys: np.ndarray
    columns: Mapping[str, pa.Array]
    posted: "SideRows | None" = None

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The row of `columns` for each key."""
        return find_hashes(self.keys, hashes)

    def take(self, hashes: np.ndarray, names: Iterable[str]) -> dict[str, pa.Array]:
        """These columns' values for each key."""
        rows = pa.array(self.find(hashes))
        found = {name: self.columns[name].take(rows) for name in names}
        if self.posted and (is_posted := self.posted.find(hashes) < len(self.posted.keys)).any():
            newer = self.posted.take(hashes, found)
            return {name: choose_rows(is_posted, newer[name], values) for name, values in found.items()}
        return found

    def over(self, earlier: "SideRows") -> Self:
        """With the rows of `earlier` whose keys it lacks."""
        keys, first = np.unique(np.concatenate([self.keys, earlier.keys]), return_index=True)
        rows = np.append(first + (first >= len(self.keys)), len(self.keys))
        columns = self.columns.items()
        return type(self)(
            keys,
            {name: pa.concat_arrays([column, earlier.columns[name]]).take(rows) for name, column in columns},
        )

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {"keys": self.keys}
        for name, column in self.columns.items():
            if pa.types.is_large_list(column.type):
                arrays |= {f"lengths.{name}": bag_lengths(column), f"values.{name}": bag_values(column)}
            else:
                is_vector = pa.types.is_fixed_size_list(column.type)
                arrays[f"values.{name}"] = vector_values(column) if is_vector else column.to_numpy()
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        columns = {}
        for name in sorted(key.removeprefix("values.") for key in arrays if key.startswith("values.")):
            values, lengths = arrays[f"values.{name}"], arrays.get(f"lengths.{name}")
            if lengths is not None:
                columns[name] = make_bags(lengths, values)
            else:
                columns[name] = make_vectors(values) if values.ndim == 2 else pa.array(values)
        return cls(arrays["keys"], columns)


def read_side_table(
    paths: Sequence[Path],
    table: SideTable,
    schema: Schema,
    check: Convert,
    findings: Findings,
    wanted: np.ndarray,
) -> SideRows:
    """
    Args:
        schema: That of the table's files.
        check: Sees the raw rows first.
        wanted: The hashes of some of the log's keys, whose spelling the table's are brought into.
    """

    def parse(rows: pa.Table) -> pa.Table:
        parsed = parse_rows(check(rows), schema)
        refuse(parsed[table.key].to_numpy() == MISSING_HASH, plain(rows[table.key]), table.key, "a key")
        return parsed.append_column(_RAW_KEY, read_ids(plain(rows[table.key]), table.key, schema.id_rules))

    missing = parse_rows(pa.table({name: pa.nulls(1, pa.string()) for name in schema.inputs}), schema)
    rows = pa.concat_tables(read_files(paths, schema, parse, findings))
    keys = _as_spelled_in(np.unique(wanted), rows[table.key].to_numpy(), plain(rows[_RAW_KEY]))
    rows = pa.concat_tables([rows.drop_columns(_RAW_KEY), missing])
    order = keys.argsort(kind="stable")
    keys = keys[order]
    if len(repeats := np.flatnonzero(keys[1:] == keys[:-1])):
        first = repeats[order[repeats + 1].argmin()]
        (earlier, _), (later, row) = map(partial(find_row, paths, schema), order[first : first + 2].tolist())
        raise DataError(
            f"{later}: column {table.key!r} repeats the key {repr(row[table.key])[:60]} of {earlier}; "
            "a side table needs one row for each key"
        )
    rows = rows.drop_columns(table.key).take(np.append(order, len(keys)))
    return SideRows(keys, {name: plain(rows[name]) for name in sorted(rows.column_names)})


def _as_spelled_in(wanted: np.ndarray, hashes: np.ndarray, keys: pa.StringArray) -> np.ndarray:
    """`hashes`, or those of another spelling of `keys` that matches more, loses none and joins none."""
    is_found = np.isin(hashes, wanted)
    if is_found.sum() == min(len(wanted), len(hashes)):
        return hashes
    step = len(keys) // _SAMPLE_KEYS + 1
    sample, best, most = keys[::step], None, is_found[::step].sum()
    for spell in SPELLINGS:
        if (count := np.isin(hash_text(spell(sample)), wanted).sum()) > most:
            best, most = spell, count
    spelled = hashes if best is None else hash_text(best(keys))
    return spelled if (spelled == hashes)[is_found].all() and len(np.unique(spelled)) == len(keys) else hashes


def join(parsed: pa.Table, schema: Schema, side_rows: Mapping[str, SideRows]) -> pa.Table:
    """Add the side tables' values that `parsed` lacks."""
    if not schema.side_tables:
        return parsed
    return pa.table(dict(sorted(join_columns(as_columns(parsed), schema, side_rows).items())))


def join_columns(
    columns: Columns, schema: Schema, side_rows: Mapping[str, SideRows], only: Container[str] | None = None
) -> Columns:
    """Cell by cell, so that a row's result does not depend on the columns that other rows bring."""
    columns = dict(columns)
    for table in schema.side_tables:
        side = side_rows[table.name]
        names = [name for name in side.columns if only is None or name in only]
        for name, values in side.take(columns[table.key], names).items() if names else ():
            if name in columns:
                brought = columns[name] if isinstance(columns[name], pa.Array) else pa.array(columns[name])
                values = choose_rows(~_is_missing(brought), brought, values)
            columns[name] = as_column(values)
    return columns


def _is_missing(column: pa.Array) -> np.ndarray:
    if pa.types.is_large_list(column.type):
        return bag_lengths(column) == 0
    if pa.types.is_fixed_size_list(column.type):
        return np.isnan(vector_values(column)).all(1)
    values = column.to_numpy()
    return values == MISSING_HASH if values.dtype == np.uint64 else np.isnan(values)


def check_keys(each: Each, table: SideTable, side: SideRows) -> None:
    """Refuse a table that hardly a row finds its key in. `each` goes through the log's keys."""
    known = side.keys

    def found(keys: np.ndarray) -> np.ndarray:
        return keys[find_hashes(known, keys) < len(known)]

    matched, rows = map(sum, zip(*each(lambda keys: (len(found(keys)), len(keys))), strict=True))
    if matched < _FEW_SHARE * rows and len(np.unique(np.concatenate([*each(found)]))) < _FEW_SHARE * len(
        known
    ):
        raise DataError(
            f"only {matched:,} of {rows:,} rows find their {table.key!r} among the "
            f"{len(side.keys):,} keys of the side table {table.name}; write the keys alike in both, or mend "
            f"dataset.side_tables.{table.name}.key"
        )


def check_values(sample: pa.Table, table: SideTable, side: SideRows) -> None:
    """Refuse a table whose values the log's own would hide."""
    rows = side.find(sample[table.key].to_numpy())
    for name in table.columns:
        if name in side.columns:
            logged, stored = plain(sample[name]), side.columns[name].take(rows)
            known = np.flatnonzero(~_is_missing(stored))
            differs = (hash_cells(logged) != hash_cells(stored))[known]
            if differs.sum() > _FEW_SHARE * len(known):
                raise DataError(
                    f"column {name!r} is in the log and in the side table {table.name}, with other values in "
                    f"{differs.mean():.0%} of the rows; to keep both, rename one, and to keep the log's, "
                    f"name it in dataset.side_tables.{table.name}.ignore"
                )


def join_in_pieces(
    tables: Iterable[pa.Table], schema: Schema, side_rows: Mapping[str, SideRows], least_rows: int = 1
) -> Iterator[pa.Table]:
    step = max(rows_at_once(schema, side_rows), least_rows)
    for parsed in tables:
        for start in range(0, max(len(parsed), 1), step):
            yield join(parsed.slice(start, min(step, len(parsed))), schema, side_rows)


def rows_at_once(schema: Schema, side_rows: Mapping[str, SideRows]) -> int:
    """A short key may bring a long vector or history. So many rows grow to a bounded size."""
    joined = sum(
        column.nbytes // len(column) for side in side_rows.values() for column in side.columns.values()
    )
    return _GROWN_BYTES // max(joined + history_bytes(schema), 1) + 1


def history_bytes(schema: Schema) -> int:
    """The most that a row's histories take while it is encoded."""
    return sum(history.length * (8 + 4 * len(history.extras)) for history in schema.histories)
