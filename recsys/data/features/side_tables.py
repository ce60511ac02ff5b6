"""The parsed rows of side tables, which are stored with the encoder and joined to other rows by key."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from recsys.data.arrays import (
    MISSING_HASH,
    bag_lengths,
    bag_values,
    find_hashes,
    make_bags,
    make_vectors,
    plain,
    vector_values,
)
from recsys.data.errors import DataError
from recsys.data.features.parsing import parse_rows
from recsys.data.features.values import refuse
from recsys.data.readers.reading import Convert, find_row, read_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import Schema, SideTable

_GROWN_BYTES = 1 << 25


@dataclass(frozen=True, eq=False)
class SideRows:
    """One side table.

    Attributes:
        keys: The sorted hashes of its keys.
        columns: As `parse_rows` gives them. They have a row for each key, and a last one of missing values.
    """

    keys: np.ndarray
    columns: Mapping[str, pa.Array]

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The row of `columns` for each key."""
        return find_hashes(self.keys, hashes)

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
        for name in sorted(own.removeprefix("values.") for own in arrays if own.startswith("values.")):
            values, lengths = arrays[f"values.{name}"], arrays.get(f"lengths.{name}")
            if lengths is not None:
                columns[name] = make_bags(lengths, values)
            else:
                columns[name] = make_vectors(values) if values.ndim == 2 else pa.array(values)
        return cls(arrays["keys"], columns)


def read_side_table(
    paths: Sequence[Path], table: SideTable, own: Schema, check: Convert, findings: Findings
) -> SideRows:
    """`own` is the schema of the table's files. `check` sees the raw rows first."""

    def parse(rows: pa.Table) -> pa.Table:
        parsed = parse_rows(check(rows), own)
        refuse(parsed[table.key].to_numpy() == MISSING_HASH, plain(rows[table.key]), table.key, "a key")
        return parsed

    missing = parse_rows(pa.table({name: pa.nulls(1, pa.string()) for name in own.inputs}), own)
    rows = pa.concat_tables([*read_files(paths, own, parse, findings), missing])
    keys = rows[table.key].to_numpy()[:-1]
    order = keys.argsort(kind="stable")
    keys = keys[order]
    if len(repeats := np.flatnonzero(keys[1:] == keys[:-1])):
        first = repeats[order[repeats + 1].argmin()]
        (earlier, _), (later, row) = map(partial(find_row, paths, own), order[first : first + 2].tolist())
        raise DataError(
            f"{later}: column {table.key!r} repeats the key {repr(row[table.key])[:60]} of {earlier}; "
            "a side table needs one row for each key"
        )
    rows = rows.drop_columns(table.key).take(np.append(order, len(keys)))
    return SideRows(keys, {name: plain(rows[name]) for name in sorted(rows.column_names)})


def join(parsed: pa.Table, schema: Schema, side_rows: Mapping[str, SideRows]) -> pa.Table:
    """Add the side tables' columns that `parsed` lacks."""
    if not schema.side_tables:
        return parsed
    columns = dict(zip(parsed.column_names, parsed.columns, strict=True))
    for table in schema.side_tables:
        side = side_rows[table.name]
        rows = side.find(np.asarray(columns[table.key]))
        columns |= {name: own.take(rows) for name, own in side.columns.items() if name not in columns}
    return pa.table(dict(sorted(columns.items())))


def unjoined_tables(joined: pa.Table, schema: Schema, side_rows: Mapping[str, SideRows]) -> Iterator[str]:
    """A warning for each side table in which no row finds its key."""
    for table in schema.side_tables:
        side = side_rows[table.name]
        if not any((side.find(keys.to_numpy()) < len(side.keys)).any() for keys in joined[table.key].chunks):
            yield (
                f"no id in column {table.key!r} is a key of the side table {table.name}; check that they are "
                "written alike in both"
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
    joined = sum(own.nbytes // len(own) for side in side_rows.values() for own in side.columns.values())
    histories = sum(history.length * (8 + 4 * len(history.extras)) for history in schema.histories)
    return _GROWN_BYTES // max(joined + histories, 1) + 1
