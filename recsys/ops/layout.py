"""How a set of tables, or of table shards, is numbered and laid out in a lookup's output."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from recsys.kernels.common.caches import cached_with_first as cached_with_first
from recsys.tables import TableSpec

OUT_OF_RANGE_POLICIES = ("error", "ignore")


class Table(NamedTuple):
    """A block of a table: usually the whole. Rows and dim may be zero."""

    name: str
    rows: int
    dim: int
    num_features: int = 1
    mode: str = "sum"
    padding_idx: int | None = None
    by_frequency: bool = False
    first_row: int = 0
    first_column: int = 0
    other_columns: int = 0  # of the same rows, in other shards
    row_step: int = 1  # between its rows in the whole table
    cache_rows: int = 0  # if it lives on the host

    @classmethod
    def from_spec(cls, spec: TableSpec) -> "Table":
        spec = spec.as_rows()
        return cls(
            spec.name,
            spec.num_embeddings,
            spec.embedding_dim,
            spec.num_slots,
            spec.mode,
            spec.padding_idx,
            bool(spec.scale_grad_by_freq),
            cache_rows=min(spec.cache_rows or 0, spec.num_embeddings),
        )

    @property
    def salt(self) -> int:
        """Gives each table its own random numbers."""
        return zlib.crc32(self.name.encode())


class Layout:
    """Immutable, and one object per distinct content: get one from `layout_of`.

    It is freed with the last layer that uses it, and with it all that is `cached_with_first` on it.

    Attributes:
        text: The content as a string, which is how a layout passes through a compiled graph.
        number: Identifies the layout in a kernel's fault report.
        reads_padding: The padding row is looked up like any other, and only gets no gradient.
        cells: Each column of the one table has its own id.
        stacked: The output is `[units, unit]`. Vectors lie end to end, and an "example" is where one starts.
        resident_shapes: Of what kernels are given: a table, or its cache.
        first_keys, first_columns, first_features: Where each table starts, then the total.
    """

    def __init__(self, text: str, number: int) -> None:
        self.text, self.number = text, number
        tables, self.out_of_range, self.reads_padding, self.cells, *more = json.loads(text)
        self.stacked = any(more)  # exported programs may hold a text without it
        self.tables = tuple(Table(*table) for table in tables)
        self.shapes = [(table.rows, table.dim) for table in self.tables]
        self.resident_shapes = [(table.cache_rows or table.rows, table.dim) for table in self.tables]
        self.first_keys = (0, *accumulate(table.rows for table in self.tables))
        self.first_columns = (0, *accumulate(table.dim * table.num_features for table in self.tables))
        self.first_features = (0, *accumulate(table.num_features for table in self.tables))
        self.num_keys = self.first_keys[-1]
        self.output_dim = self.first_columns[-1]
        self.num_features = self.first_features[-1]
        self.feature_tables = tuple(table for table in self.tables for _ in range(table.num_features))
        self.has_mean = any(table.mode == "mean" for table in self.tables)
        self.has_max = any(table.mode == "max" for table in self.tables)
        self.by_frequency = any(table.by_frequency for table in self.tables)
        self.caches: dict[Any, Any] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_from_text, (self.text,)


_layouts: WeakValueDictionary[str, Layout] = WeakValueDictionary()
_numbers = count()


def layout_from_text(text: str) -> Layout:
    return _layouts.get(text) or _layouts.setdefault(text, Layout(text, next(_numbers)))


def layout_from_number(number: int) -> Layout | None:
    return next((layout for layout in list(_layouts.values()) if layout.number == number), None)


def layout_of(
    tables: Iterable[Table],
    *,
    out_of_range: str = "error",
    reads_padding: bool = False,
    cells: bool = False,
    stacked: bool = False,
) -> Layout:
    if out_of_range not in OUT_OF_RANGE_POLICIES:
        raise ValueError(f"out_of_range must be one of {OUT_OF_RANGE_POLICIES}, got {out_of_range!r}")
    return layout_from_text(json.dumps([list(tables), out_of_range, reads_padding, cells, stacked]))
