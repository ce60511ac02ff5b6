"""How kernels learn about the tables: a small int64 matrix with one row per feature.

Tables are separate allocations. A kernel reaches them all through one base pointer and a second
matrix, of places, that holds each table's distance from that base in elements.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arguments import EVERY_ID_WINS
from .caches import cached_with_first

SUM, MEAN, MAX = (tl.constexpr(code) for code in range(3))
MODE_CODES = {"sum": SUM.value, "mean": MEAN.value, "max": MAX.value}
EVERY_ID = tl.constexpr(EVERY_ID_WINS)
# Enough elements for 16-byte accesses to a 16-bit table.
WIDEST_ALIGNMENT = 8


class Feature(NamedTuple):
    table: int
    rows: int
    dim: int
    column: int  # where its pooled vector starts in the output
    mode: int
    padding: int  # -1 for none
    first_key: int  # id + first_key is unique over all tables
    by_frequency: int
    first_row: int  # first_row, first_column and salt key the noise of stochastic rounding
    first_column: int
    salt: int
    full_dim: int  # of the table that this one is a column shard of
    row_step: int
    resident_rows: int  # those of its cache, if it has one


FIELDS = tl.constexpr(len(Feature._fields))
TABLE, ROWS, DIM, COLUMN, MODE, PADDING, FIRST_KEY, BY_FREQUENCY, FIRST_ROW, FIRST_COLUMN, SALT, FULL_DIM = (
    tl.constexpr(index) for index in range(FIELDS.value - 2)
)
ROW_STEP, RESIDENT_ROWS = tl.constexpr(FIELDS.value - 2), tl.constexpr(FIELDS.value - 1)

# A row of places: whether the launch covers the feature's table, then a distance per kind of tensor.
PLACE_FIELDS = tl.constexpr(5)
SELECTED, WEIGHT, FIRST_STATE, SECOND_STATE, STEP = (
    tl.constexpr(index) for index in range(PLACE_FIELDS.value)
)


@triton.jit
def field(features, feature, FIELD: tl.constexpr):
    return tl.load(features + feature * FIELDS + FIELD)


@triton.jit
def place(places, feature, FIELD: tl.constexpr):
    return tl.load(places + feature * PLACE_FIELDS + FIELD)


@triton.jit
def slot_at(slots, position, resident_rows, live):
    """Where in its table's cache an id's row lies, and whether it does. After bad input it may not."""
    slot = tl.load(slots + position, live, -1)
    return slot, (slot >= 0) & (slot < resident_rows)


@triton.jit
def aligned(multiple, ALIGN: tl.constexpr):
    """The same value, in a form from which the compiler sees that it may vectorise."""
    # Triton learns from the product; the mask then lets LLVM drop the signed division.
    return (multiple & -ALIGN) // ALIGN * ALIGN


@triton.jit
def dim_of(features, feature, COMMON_DIM: tl.constexpr, ALIGN: tl.constexpr):
    if COMMON_DIM > 0:
        dim = COMMON_DIM
    else:
        dim = aligned(field(features, feature, DIM).to(tl.int32), ALIGN)
    return dim


class Geometry:
    """The features of a set of tables, on one device."""

    def __init__(self, features: Sequence[Feature], device: torch.device, reads_padding: bool) -> None:
        self.features = tuple(features)
        self.device = device
        self.matrix = torch.tensor(self.features, dtype=torch.int64, device=device)
        self.tables = tuple(range(features[-1].table + 1))
        self.dims = tuple(feature.dim for feature in features)
        self.output_dim = sum(self.dims)
        self.num_keys = max(feature.first_key + feature.rows for feature in features)
        self.has_mean = any(feature.mode == MEAN.value for feature in features)
        self.has_max = any(feature.mode == MAX.value for feature in features)
        self.skips_padding = not reads_padding and any(feature.padding >= 0 for feature in features)
        self.by_frequency = any(feature.by_frequency for feature in features)
        self.caches: dict[Any, Any] = defaultdict(dict)


class Places:
    """Where the tables that a launch covers lie. Every dim, column and distance is a multiple of `align`.

    `kinds` are the distances of `tables`, in the order of the fields; `()` skips a field.
    """

    def __init__(self, geometry: Geometry, tables: tuple[int, ...], *kinds: tuple[int, ...]) -> None:
        kinds += ((),) * (PLACE_FIELDS.value - 1 - len(kinds))
        rows = {table: [1, *(kind[at] if kind else 0 for kind in kinds)] for at, table in enumerate(tables)}
        matrix = [rows.get(feature.table, [0] * PLACE_FIELDS.value) for feature in geometry.features]
        selected = [feature for feature in geometry.features if feature.table in rows]
        dims = {feature.dim for feature in selected}
        columns = [feature.column for feature in selected]
        vectorised = [distance for kind in kinds[: STEP.value - 1] for distance in kind]
        self.matrix = torch.tensor(matrix, dtype=torch.int64, device=geometry.device)
        self.align = math.gcd(WIDEST_ALIGNMENT, geometry.output_dim, *dims, *columns, *vectorised)
        self.widest = max(dims)
        self.common_dim = max(dims) if len(dims) == 1 else 0


locate = cached_with_first(Places)


def distances(tensors: Sequence[Tensor]) -> tuple[Tensor, tuple[int, ...]]:
    """A base for `tensors` of one type, and how many elements after it each one starts."""
    at, starts = _distances(tuple(map(Tensor.data_ptr, tensors)), tensors[0].element_size())
    return tensors[at], starts


@lru_cache(maxsize=1024)
def _distances(addresses: tuple[int, ...], size: int) -> tuple[int, tuple[int, ...]]:
    origin = max(addresses)  # an empty shard has address 0, and must not become the base
    return addresses.index(origin), tuple((at - origin) // size if at else 0 for at in addresses)


# A CUDA graph holds the addresses of their matrices, and nothing tells when it is freed.
_captured: set[tuple[Geometry, Places]] = set()


def keep_if_captured(geometry: Geometry, places: Places) -> None:
    """Call this before every launch that reads `places`."""
    if places.matrix.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add((geometry, places))
