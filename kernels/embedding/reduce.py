"""The backward pass: sum each run of equal keys in a sorted trace, and hand the sum to `update_rows`.

The first launch goes through the sorted ids once, in order, so that a table's share of the output gradient
is still in the cache when it is needed again. Each program finds the runs that start in its window of ids. It
finishes all but the hot ones, whose pieces it sums for the last launch. Every sum has a fixed order, so
results repeat bit for bit.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.arguments import Settings, Trace, compute_dtype
from ..common.caches import cached_with_first
from ..common.geometry import SELECTED, Geometry, Places, dim_of, keep_if_captured, place
from ..common.launch import Forms, Launcher, forms
from ..common.rows import spread, thread_row
from ..common.search import first_greater
from .bags import longest_first
from .pieces import cells_of, first_piece_row, fold_pieces_kernel, piece_rows, sum_pieces
from .runs import (
    WINDOW,
    add_terms,
    feature_of,
    find_runs,
    key_at,
    lanes_with,
    load_term,
    lowest_lane,
    read_ids,
    scaled,
    sum_long_run,
    window_of,
)
from .update import ACTIONS, STATES, load_rows, read_settings, update_rows


class Terms(NamedTuple):
    """What is summed."""

    trace: Trace
    sorted_keys: Tensor
    order: Tensor
    gradient: Tensor  # [batch, output_dim], with adjacent columns; contiguous if there are winners
    winners: Tensor | None
    by_frequency: bool  # whether tables that ask for it are divided by the run's length
    slots: Tensor | None  # with a cache, where each id's row lies


class Targets(NamedTuple):
    """The base of each kind of tensor that `Places` gives distances for."""

    weights: Tensor
    first_state: Tensor | None = None
    second_state: Tensor | None = None
    steps: Tensor | None = None


class Options(NamedTuple):
    """What the kernel is compiled for."""

    action: int
    decay: bool
    divide: bool
    num_features: int
    common_dim: int
    align: int
    far_sources: bool  # whether places in the gradient need 64 bits
    longest_short: int
    chunk: int
    fold: int


@triton.jit
def _reduce_short_runs(
    addends, tables, window, runs, first, settings,
    OPTIONS: tl.constexpr, TILE: tl.constexpr, COMPUTE: tl.constexpr
):  # fmt: skip
    """Each row of the tile takes a run. Runs of like length go together, as the longest sets the time."""
    keys, features, lengths = runs
    count, ranked = tl.sum((lengths > 0).to(tl.int32)), longest_first(lengths)
    for taken in range(0, count, TILE.rows):
        rank = taken + thread_row(TILE)
        lane, live = tl.gather(ranked, rank & (WINDOW - 1), 0), rank < count
        key, feature = tl.gather(keys, lane, 0), tl.gather(features, lane, 0)
        length = tl.where(live, tl.gather(lengths, lane, 0), 0)
        dim = dim_of(tables[0], spread(feature, TILE), OPTIONS.common_dim, OPTIONS.align)
        term = load_term(addends, window, lane, live, dim, OPTIONS, TILE)
        rows = load_rows(tables, feature, key, first + lane, dim, live, OPTIONS, TILE, COMPUTE)
        # Or the assembler would load the rows only once the sum is done.
        tl.debug_barrier()
        total = scaled(addends, window, term, lane, live, TILE, COMPUTE)
        total = add_terms(
            total, addends, window, lane + 1, length - 1, tl.max(length) - 1, dim, 1, OPTIONS, TILE
        )
        update_rows(tables, rows, total, length, first + lane, settings, OPTIONS, TILE)


@triton.jit
def _reduce_long_runs(
    addends, tables, window, runs, kinds, keys, piece_sums, first, num_ids, settings,
    OPTIONS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The whole tile takes one run or piece after another."""
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    CHUNK: tl.constexpr = OPTIONS.chunk
    features, lengths = runs
    going_on, first_pieces, later_pieces = kinds
    waiting, slot, chunk = lanes_with(lengths > 0), thread_row(TILE), first // CHUNK
    while waiting != 0:
        lane = lowest_lane(waiting)
        waiting &= waiting - 1
        is_first, is_piece = (first_pieces >> lane) & 1, ((first_pieces | later_pieces) >> lane) & 1
        end = tl.minimum((chunk + 2 - is_piece) * CHUNK, num_ids) * ((going_on >> lane) & 1)
        count = tl.sum(tl.where(tl.arange(0, WINDOW) == lane, lengths, 0))
        key, start = tl.load(keys + first + lane), first + lane + 0 * slot
        feature = tl.gather(features, lane + 0 * slot, 0)
        dim = dim_of(tables[0], spread(feature, TILE), OPTIONS.common_dim, OPTIONS.align)
        rows = load_rows(
            tables, feature, key, start, dim, (slot == 0) & (is_piece == 0), OPTIONS, TILE, COMPUTE
        )
        run = (key, lane, count, first + WINDOW, end)
        total, length = sum_long_run(addends, tables[0], keys, window, run, dim, OPTIONS, TILE, COMPUTE)
        if is_piece != 0:
            row = tl.where(is_first != 0, first_piece_row(chunk, tl.cdiv(num_ids, CHUNK)), chunk)
            tl.store(cells_of(piece_sums, row + slot, TILE), total, spread(slot == 0, TILE))
        else:
            update_rows(tables, rows, total, length, start, settings, OPTIONS, TILE)


@triton.jit
def _reduce_window(
    addends, tables, keys, piece_sums, num_ids, unused, settings,
    OPTIONS: tl.constexpr, SHORT: tl.constexpr, LONG: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    first = tl.program_id(0) * WINDOW
    index = first + tl.arange(0, WINDOW)
    position = tl.load(addends[2] + index, index < num_ids, 0)
    key, length, goes_on, first_piece, later_piece = find_runs(keys, first, num_ids, OPTIONS.chunk)
    wanted = (length > 0) & (key < unused)
    if lanes_with(wanted) != 0:
        bag, scale = read_ids(addends, position, key >= 0)
        feature, window = (
            feature_of(bag, OPTIONS),
            window_of(addends, tables[0], position, bag, scale, OPTIONS),
        )
        wanted &= place(tables[1], feature, SELECTED) != 0
        is_long = (length > OPTIONS.longest_short) | goes_on | later_piece
        kinds = (lanes_with(goes_on), lanes_with(first_piece), lanes_with(later_piece))
        if lanes_with(wanted & ~is_long) != 0:
            short = (key, feature, tl.where(wanted & ~is_long, length, 0))
            _reduce_short_runs(addends, tables, window, short, first, settings, OPTIONS, SHORT, COMPUTE)
        long = (feature, tl.where(wanted & is_long, length, 0))
        _reduce_long_runs(
            addends, tables, window, long, kinds, keys, piece_sums, first, num_ids, settings, OPTIONS, LONG
        )


@triton.jit
def _finish_hot_runs(
    bags, tables, keys, piece_sums, num_ids, unused, settings, OPTIONS: tl.constexpr, TILE: tl.constexpr
):
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    CHUNK: tl.constexpr = OPTIONS.chunk
    PROBES: tl.constexpr = TILE.rows * TILE.lanes
    chunks, slot = tl.cdiv(num_ids, CHUNK), thread_row(TILE)
    # Of two neighbouring chunks, at most one begins a hot run, which then holds the first id after both.
    for even in range(2 * tl.program_id(0), chunks - 2, 2 * tl.num_programs(0)):
        key, position = tl.load(keys + (even + 2) * CHUNK), tl.load(tables[7] + (even + 2) * CHUNK)
        in_even = key == tl.load(keys + (even + 1) * CHUNK - 1)
        in_odd = (key == tl.load(keys + (even + 2) * CHUNK - 1)) & (
            key == key_at(keys, (even + 3) * CHUNK, num_ids)
        )
        if (key != key_at(keys, even * CHUNK - 1, num_ids)) & (in_even | in_odd) & (key < unused):
            chunk = tl.where(in_even, even, even + 1)
            feature = feature_of(tl.load(bags + position + 0 * slot), OPTIONS)
            count = first_greater(keys, chunk + 3, chunks, key, PROBES, CHUNK) - chunk - 1
            start, end = (chunk + 1) * CHUNK, (chunk + count) * CHUNK
            # Only these need to know where in its first and last chunks the run starts and ends.
            if OPTIONS.divide or tables[6] is not None:
                start = first_greater(keys, start - CHUNK, start, key - 1, PROBES)
            if OPTIONS.divide:
                end = first_greater(keys, end, tl.minimum(end + CHUNK, num_ids), key, PROBES)
            live = (slot == 0) & (place(tables[1], feature, SELECTED) != 0)
            dim = dim_of(tables[0], spread(feature, TILE), OPTIONS.common_dim, OPTIONS.align)
            rows = load_rows(tables, feature, key, start + 0 * slot, dim, live, OPTIONS, TILE, COMPUTE)
            total = sum_pieces(piece_sums, chunk, count, chunks, OPTIONS.fold, TILE)
            update_rows(tables, rows, total, end - start, start + 0 * slot, settings, OPTIONS, TILE)


@triton.jit(do_not_specialize=["seed", "num_ids", "num_keys", "row_stride"])
def reduce_kernel(
    keys,
    order,
    bags,
    scales,
    gradient,
    winners,
    hold,
    piece_sums,
    features,
    places,
    weights,
    first_state,
    second_state,
    steps,
    row_squares,
    slots,
    factor,  # a scalar that multiplies every gradient
    lr_tensor,
    lr: tl.float64,
    eps: tl.float64,
    weight_decay: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    seed,
    num_ids,
    num_keys: tl.int64,
    row_stride: tl.int64,  # of the gradient, in units of the alignment
    OPTIONS: tl.constexpr,
    SHORT: tl.constexpr,  # None in the launch for hot runs
    LONG: tl.constexpr,
):
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    tables = (features, places, weights, first_state, second_state, steps, row_squares, order, slots)
    settings = read_settings(factor, lr_tensor, lr, eps, weight_decay, beta1, beta2, seed, OPTIONS, COMPUTE)
    unused = num_keys.to(keys.dtype.element_ty)  # the least key that is passed over
    if hold is not None:
        unused = tl.where(tl.load(hold) == 0, unused, 0)
    if SHORT is None:
        _finish_hot_runs(bags, tables, keys, piece_sums, num_ids, unused, settings, OPTIONS, LONG)
    else:
        addends = (gradient, row_stride, order, bags, scales, winners)
        _reduce_window(addends, tables, keys, piece_sums, num_ids, unused, settings, OPTIONS, SHORT, LONG)


def reduce_runs(
    geometry: Geometry,
    places: Places,
    terms: Terms,
    targets: Targets,
    settings: Settings,
    factor: Tensor | None,
    hold: Tensor | None,
    row_squares: Tensor | None,
) -> None:
    """Sum the gradient of each row that was looked up in the tables of `places`, and act on it.

    `row_squares` `[ids]` receives the result of the action "squares". Given to row-wise Adagrad, it
    stands in for the rows' own sums of squares. Nothing happens if `hold` is non-zero on the device.
    """
    (_, bags, scales), keys, order, gradient, winners, by_frequency, slots = terms
    action, lr, eps, weight_decay, betas, seed = settings
    num_ids, row_stride = order.shape[0], gradient.stride(0)
    if num_ids == 0:
        return
    lr_tensor, lr = (lr, 0.0) if isinstance(lr, Tensor) else (None, lr)
    addends = (keys, order, bags, scales, gradient, winners, hold)
    rest = (*targets, row_squares, slots, factor, lr_tensor)
    align = math.gcd(places.align, row_stride)
    far_sources = gradient.shape[0] * row_stride // align + geometry.output_dim >= 2**31
    plan, reducer, folder, finisher = _plan(
        geometry,
        places,
        (action, weight_decay != 0, by_frequency),
        (align, far_sources, targets.weights.dtype),
        num_ids > tiles.MANY_IDS,
        forms(*addends, *rest),
    )
    keep_if_captured(geometry, places)
    chunks = -(-num_ids // plan.chunk)
    piece_sums = keys.new_empty(
        (piece_rows(plan, chunks), plan.hot.width), dtype=compute_dtype(targets.weights.dtype)
    )
    arguments = (
        (*addends, piece_sums, geometry.matrix, places.matrix, *rest),
        lr, eps, weight_decay, *betas, seed, num_ids, geometry.num_keys, row_stride // align,
    )  # fmt: skip
    reducer.launch(-(-num_ids // WINDOW.value), *arguments)
    if 0 < plan.fold <= chunks:
        folder.launch(chunks // plan.fold, (keys, piece_sums), chunks)
    if chunks > 2:
        finisher.launch(min(chunks // 2, tiles.MOST_HOT_PROGRAMS), *arguments)


@cached_with_first
def _plan(
    geometry: Geometry,
    places: Places,
    task: tuple[str, bool, bool],
    layout: tuple[int, bool, torch.dtype],
    many_ids: bool,
    _: Forms,
) -> tuple[tiles.Reduction, Launcher, Launcher, Launcher]:
    (action, decay, by_frequency), (align, far_sources, dtype) = task, layout
    plan, divide = tiles.for_reduction(places.widest, align, many_ids), by_frequency and geometry.by_frequency
    options = Options(
        ACTIONS[action], decay, divide, len(geometry.features), places.common_dim, align, far_sources,
        plan.longest_short, plan.chunk, plan.fold,
    )  # fmt: skip
    # Beside the sum, a program holds rows of weights and of state, and for max pooling the winners.
    matrices = 2 + STATES.get(action, 0) + geometry.has_max
    registers = tiles.reduction_registers(plan, matrices * compute_dtype(dtype).itemsize // 4)
    warps, unfolded = plan.hot.warps, options._replace(fold=0)
    return (
        plan,
        Launcher(
            reduce_kernel, plan.short.warps, registers, OPTIONS=unfolded, SHORT=plan.short, LONG=plan.long
        ),
        Launcher(fold_pieces_kernel, warps, CHUNK=plan.chunk, FOLD=plan.fold, TILE=plan.hot),
        Launcher(reduce_kernel, warps, OPTIONS=options, SHORT=None, LONG=plan.hot),
    )
