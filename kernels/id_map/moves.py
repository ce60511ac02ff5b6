"""What a hash map's moves do to rows: a raw id's starts anew, and a cache's is swapped with the host's.

A launch moves one kind of tensor. `places` has the fields below for each table of the hash map: those of its
`RowStore`, with distances in elements for tensors, or zeros if the launch passes the table over.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.caches import cached_with_first
from ..common.geometry import aligned, distances
from ..common.launch import Launcher, launch
from ..common.rounding import mix
from ..common.tiles import power_of_two
from . import arguments as e
from .arguments import MapTensors, Moves, RowStore
from .chains import hash_of, walk
from .workspace import move_at

PLACE_FIELDS = tl.constexpr(11)
WIDTH, STORED, CACHED, FIRST_BYTE, SECTION = map(tl.constexpr, range(5))
FIRST_ROW, ROW_STEP, ROWS, FIRST_COLUMN, FIRST_VALUES, FULL_WIDTH = map(tl.constexpr, range(5, 11))
CHOICES, GROUP = tl.constexpr(e.FIRST_VALUES), tl.constexpr(e.COLUMN_GROUP)
VALUES_PER_PROGRAM = 2048
PAGE = 2**12  # bytes of host memory whose rows are moved together
MOST_PROGRAMS, MOST_SWAPPERS = 2048, 256
# A few programs fill the bus, and leave the GPU to the step. More compete for the translations of pages.
MOST_COPIERS = 12


class MovePlan:
    """One kind of tensor, over all tables. Widths and distances are multiples of `align`."""

    first_values: Tensor | None

    def __init__(self, stores: Mapping[int, RowStore], tables: int, device: torch.device) -> None:
        listed = list(stores.values())
        self.base, starts = distances(
            [
                part
                for store in listed
                for part in (store.rows, store.rows if store.cached is None else store.cached)
            ]
        )
        sources = [store.first_values for store in listed if store.first_values is not None]
        self.first_values, origins = distances(sources) if sources else (None, (0,) * len(listed))
        places, sizes, self.pages = [[0] * PLACE_FIELDS.value] * tables, [*starts, *origins], 0
        for at, (table, store) in enumerate(stores.items()):
            width, full_width = math.prod(store.rows.shape[1:]), sources[at].shape[1] if sources else 0
            first_byte = self.pages * PAGE + store.rows.data_ptr() % PAGE
            section = -1 if store.cached is None else store.section
            shard = (store.first_row, store.row_step, len(store.rows), store.first_column)
            places[table] = [
                width,
                *starts[2 * at : 2 * at + 2],
                first_byte,
                section,
                *shard,
                origins[at],
                full_width,
            ]
            self.pages = (first_byte + store.rows.nbytes) // PAGE + 1
            sizes += [width, full_width, store.first_column]
        self.places, self.device = torch.tensor(places, device=device), device
        self.widest, self.align = (
            max(place[0] for place in places),
            math.gcd(16 // self.base.element_size(), *sizes),
        )
        self.caches: dict[Any, Any] = defaultdict(dict)


@triton.jit
def _place(places, table, FIELD: tl.constexpr):
    return tl.load(places + table * PLACE_FIELDS + FIELD)


@triton.jit
def _cells(base, start, columns, ALIGN: tl.constexpr):
    return base + aligned(start[:, None], ALIGN) + columns


@triton.jit
def _inside(columns, width, live, ALIGN: tl.constexpr):
    return live[:, None] & (columns < aligned(width.to(tl.int32)[:, None], ALIGN))


@triton.jit(do_not_specialize=["widest"])
def renew_kernel(
    moves,
    count,
    places,
    base,
    first_values,  # None to write `value`
    sections,  # with `heads` and `nodes`, the cache's hash map; None if no table is cached
    heads,
    nodes,
    value: tl.float64,
    widest,
    ALIGN: tl.constexpr,
    MOVES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    total = tl.load(count)
    for step in range(tl.program_id(0) * MOVES, total, tl.num_programs(0) * MOVES):
        index = step + tl.arange(0, MOVES)
        table, slot, id, _old = move_at(moves, index, index < total)
        width, apart = (
            _place(places, table, WIDTH),
            tl.maximum(_place(places, table, ROW_STEP), 1).to(tl.int32),
        )
        offset = (slot - _place(places, table, FIRST_ROW)).to(tl.int32)
        row = offset // apart
        live = (index < total) & (offset >= 0) & (row * apart == offset) & (row < _place(places, table, ROWS))
        start = _place(places, table, STORED) + row * width
        if sections is not None:
            cache_table = _place(places, table, SECTION)
            cached, _last_used = walk(
                sections,
                heads,
                nodes,
                tl.maximum(cache_table, 0),
                row.to(tl.int64),
                live & (cache_table >= 0),
            )
            start = tl.where(cached >= 0, _place(places, table, CACHED) + cached * width, start)
        for first in range(0, widest, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            mask = _inside(columns, width, live, ALIGN)
            if first_values is None:
                values = tl.full([MOVES, COLUMNS], value, tl.float64).to(base.dtype.element_ty)
            else:
                whole = columns + aligned(_place(places, table, FIRST_COLUMN).to(tl.int32)[:, None], ALIGN)
                choice = (mix(hash_of(id)[:, None] + (whole // GROUP).to(tl.uint32)) & (CHOICES - 1)).to(
                    tl.int32
                )
                source = (
                    choice * aligned(_place(places, table, FULL_WIDTH).to(tl.int32)[:, None], ALIGN) + whole
                )
                values = tl.load(
                    _cells(first_values, _place(places, table, FIRST_VALUES), source, ALIGN), mask
                )
            tl.store(_cells(base, start, columns, ALIGN), values, mask)


@triton.jit(do_not_specialize=["room", "num_pages"])
def pages_kernel(moves, count, places, base, pages, room, num_pages, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = (index < tl.load(count)) & (index < room)
    table, _slot, new, old = move_at(moves, index, live)
    first_byte = _place(places, table, FIRST_BYTE)
    row_bytes = _place(places, table, WIDTH) * (base.dtype.element_ty.primitive_bitwidth // 8)
    written, read = (
        (first_byte + tl.maximum(old, 0) * row_bytes) // PAGE,
        (first_byte + new * row_bytes) // PAGE,
    )
    tl.store(pages + 2 * index, tl.where(live, written, num_pages), index < room)
    tl.store(pages + 2 * index + 1, tl.where(live, read, num_pages), index < room)


@triton.jit(do_not_specialize=["widest", "room"])
def swap_kernel(
    moves,
    count,
    places,
    base,
    evicted,  # [room, widest]: the rows that the first moves evict; `copy_kernel` finishes those
    widest,
    room,
    ALIGN: tl.constexpr,
    MOVES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    total = tl.load(count)
    for step in range(tl.program_id(0) * MOVES, total, tl.num_programs(0) * MOVES):
        index = step + tl.arange(0, MOVES)
        live, later = index < total, index < room
        table, slot, new, old = move_at(moves, index, live)
        width, store = _place(places, table, WIDTH), _place(places, table, STORED)
        for first in range(0, widest, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            cached = _cells(base, _place(places, table, CACHED) + slot * width, columns, ALIGN)
            leaves, enters = (
                _inside(columns, width, live & (old >= 0), ALIGN),
                _inside(columns, width, live & ~later, ALIGN),
            )
            leaving = tl.load(cached, leaves)
            entering = tl.load(_cells(base, store + new * width, columns, ALIGN), enters)
            if evicted is not None:
                tl.store(
                    _cells(evicted, index.to(tl.int64) * widest, columns, ALIGN),
                    leaving,
                    leaves & later[:, None],
                )
            tl.store(_cells(base, store + old * width, columns, ALIGN), leaving, leaves & ~later[:, None])
            # Threads may hold the same cell, and all must have read it.
            tl.debug_barrier()
            tl.store(cached, entering, enters)


@triton.jit(do_not_specialize=["widest", "room"])
def copy_kernel(
    moves, count, places, base, evicted, order, widest, room,
    ALIGN: tl.constexpr, MOVES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    total = 2 * tl.minimum(tl.load(count), room)
    for step in range(tl.program_id(0) * MOVES, total, tl.num_programs(0) * MOVES):
        turn = step + tl.arange(0, MOVES)
        job = tl.load(order + turn, turn < total, 0)
        index, fetches = job // 2, job % 2 == 1
        table, slot, new, old = move_at(moves, index, turn < total)
        width, store = _place(places, table, WIDTH), _place(places, table, STORED)
        fetch, put = (turn < total) & fetches, ~fetches & (old >= 0)
        target = tl.where(fetches, _place(places, table, CACHED) + slot * width, store + old * width)
        for first in range(0, widest, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)[None, :]
            entering = tl.load(
                _cells(base, store + new * width, columns, ALIGN), _inside(columns, width, fetch, ALIGN)
            )
            leaving = tl.load(
                _cells(evicted, index.to(tl.int64) * widest, columns, ALIGN),
                _inside(columns, width, put, ALIGN),
            )
            values = tl.where(fetches[:, None], entering, leaving)
            tl.store(
                _cells(base, target, columns, ALIGN), values, _inside(columns, width, fetch | put, ALIGN)
            )


@cached_with_first
def _launcher(plan: MovePlan, kernel, _variant: bool) -> tuple[Launcher, int]:
    """Also returns the moves that a program takes at a time."""
    columns = min(power_of_two(plan.widest), 256)
    each = min(VALUES_PER_PROGRAM // columns, 128)
    return Launcher(kernel, 4, ALIGN=plan.align, MOVES=each, COLUMNS=columns), each


def _run(kernel, most: int, moves: Moves, plan: MovePlan, tensors: tuple, *numbers: float) -> None:
    launcher, each = _launcher(plan, kernel, tensors[-1] is None)
    programs = min(-(-moves.records.shape[0] // each), most)
    launcher.launch(programs, (*moves, plan.places, plan.base, *tensors), *numbers)


def renew(moves: Moves, plan: MovePlan, value: float, cache: MapTensors | None) -> None:
    hash_map = (None, None, None) if cache is None else (cache.sections, cache.heads, cache.nodes)
    _run(renew_kernel, MOST_PROGRAMS, moves, plan, (plan.first_values, *hash_map), float(value), plan.widest)


def swap(moves: Moves, plan: MovePlan) -> None:
    _run(swap_kernel, MOST_SWAPPERS, moves, plan, (None,), plan.widest, 0)


def pages_of(moves: Moves, plan: MovePlan, room: int) -> Tensor:
    """The page that each of the first `room` moves writes to, and the one that it reads; or `plan.pages`."""
    pages = moves.total.new_empty(2 * room)
    tensors = (*moves, plan.places, plan.base, pages)
    launch(pages_kernel, 4, -(-room // 256), tensors, room, plan.pages, PAGE=PAGE, BLOCK=256)
    return pages


def evict(moves: Moves, plan: MovePlan, room: int) -> Tensor:
    """Begin `swap` for the first `room` moves, and finish it for the rest. Returns their old rows."""
    evicted = torch.empty((room, plan.widest), dtype=plan.base.dtype, device=plan.device)
    _run(swap_kernel, MOST_PROGRAMS, moves, plan, (evicted,), plan.widest, room)
    return evicted


def copy(moves: Moves, plan: MovePlan, evicted: Tensor, order: Tensor) -> None:
    """Finish what `evict` began, in the `order` of its pages."""
    _run(copy_kernel, MOST_COPIERS, moves, plan, (evicted, order), plan.widest, evicted.shape[0])
