"""The backward pass: sum each run of a sorted trace, and hand the sum to `update_rows`.

Short runs share a program. A long run gets a program of its own, and where it covers whole windows
of the sorted ids, other programs have summed those first. Every sum has a fixed order, so results
repeat bit for bit.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import Settings, Trace, compute_dtype
from .geometry import (
    BY_FREQUENCY,
    EVERY_ID,
    FIRST_KEY,
    SELECTED,
    Geometry,
    Places,
    compute_type,
    dim_of,
    field,
    place,
)
from .runs import find_runs, unpack_run
from .search import first_greater
from .update import ACTIONS, load_rows, update_rows


class Terms(NamedTuple):
    """What is summed."""

    trace: Trace
    sorted_keys: Tensor
    order: Tensor
    gradient: Tensor  # [batch, output_dim], with adjacent columns; contiguous if there are winners
    winners: Tensor | None
    by_frequency: bool  # whether tables that ask for it are divided by the run's length


class Targets(NamedTuple):
    """The base of each kind of tensor that `Places` gives distances for."""

    weights: Tensor
    first_state: Tensor | None = None
    second_state: Tensor | None = None
    steps: Tensor | None = None


@triton.jit
def _terms(
    gradient, sources, scales, winners, order, index, live, columns, in_row,
    ALIGN: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    """What the sorted ids at `index` `[rows, 1]` add to their rows' gradients."""
    cells = tl.load(sources + index, live, 0).to(tl.int64) * ALIGN + columns
    term = tl.load(gradient + cells, live & in_row, 0.0).to(COMPUTE)
    if winners is not None:
        winner = tl.load(winners + cells, live & in_row, -1)
        term = tl.where((winner == EVERY_ID) | (winner == tl.load(order + index, live, 0)), term, 0.0)
    if scales is not None:
        term *= tl.load(scales + index, live, 0.0)
    return term


@triton.jit(do_not_specialize=["num_keys"])
def sum_windows_kernel(
    features,
    places,
    sorted_keys,
    order,
    bags,
    sources,
    scales,
    gradient,
    winners,
    window_sums,
    num_keys,
    NUM_FEATURES: tl.constexpr,
    COMMON_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
):
    COMPUTE: tl.constexpr = window_sums.dtype.element_ty
    first = tl.program_id(0) * WINDOW
    key = tl.load(sorted_keys + first)
    if (key == tl.load(sorted_keys + first + WINDOW - 1)) & (key < num_keys):
        feature = tl.load(bags + tl.load(order + first)) % NUM_FEATURES
        if place(places, feature, SELECTED) != 0:
            columns = tl.arange(0, WIDTH)[None, :]
            in_row = columns < dim_of(features, feature, COMMON_DIM, ALIGN)
            live = tl.full([SPAN, 1], True, tl.int1)
            total = tl.zeros([SPAN, WIDTH], COMPUTE)
            for step in range(0, WINDOW, SPAN):
                index = first + step + tl.arange(0, SPAN)[:, None]
                total += _terms(
                    gradient, sources, scales, winners, order, index, live, columns, in_row, ALIGN, COMPUTE
                )
            target = window_sums + tl.program_id(0).to(tl.int64) * WIDTH + columns
            tl.store(target, tl.sum(total, 0, keep_dims=True))


@triton.jit
def _sum_long_run(
    gradient, sources, scales, winners, order, window_sums, start, end, columns, in_row,
    ALIGN: tl.constexpr, COMPUTE: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    first_window = tl.cdiv(start, WINDOW)
    num_windows = tl.maximum(end // WINDOW - first_window, 0)
    num_loose = end - start - num_windows * WINDOW
    lanes = tl.arange(0, SPAN)[:, None]
    total = tl.zeros([SPAN, WIDTH], COMPUTE)
    for step in range(0, num_loose, SPAN):
        index = start + step + lanes
        index = tl.where(index < first_window * WINDOW, index, index + num_windows * WINDOW)
        total += _terms(
            gradient, sources, scales, winners, order, index, index < end, columns, in_row, ALIGN, COMPUTE
        )
    for step in range(0, num_windows, SPAN):
        window = (first_window + step + lanes).to(tl.int64)
        total += tl.load(window_sums + window * WIDTH + columns, step + lanes < num_windows, 0.0)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit(do_not_specialize=["num_ids", "seed"])
def reduce_runs_kernel(
    features,
    places,
    sorted_keys,
    order,
    runs,
    totals,
    sources,
    scales,
    gradient,
    winners,
    window_sums,
    factor,  # a scalar that multiplies every gradient
    weights,
    first_state,
    second_state,
    steps,
    row_squares,
    lr_tensor,
    lr: tl.float64,
    eps: tl.float64,
    weight_decay: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    seed,
    num_ids,
    ACTION: tl.constexpr,
    DECAY: tl.constexpr,
    DIVIDE: tl.constexpr,
    COMMON_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    COMPUTE: tl.constexpr,
    WINDOW: tl.constexpr,
    LONG: tl.constexpr,
    RUNS: tl.constexpr,  # at a time; 1 if LONG
    SPAN: tl.constexpr,  # ids of a run at a time
    WIDTH: tl.constexpr,
):
    if lr_tensor is not None:
        lr = tl.load(lr_tensor).to(tl.float64)
    settings = (
        tl.full([], lr, tl.float64),
        tl.full([], eps, tl.float64),
        tl.full([], weight_decay, tl.float64),
        tl.full([], beta1, tl.float64),
        tl.full([], beta2, tl.float64),
        seed,
    )
    columns = tl.arange(0, WIDTH)[None, :]
    # Only the device knows how many runs there are, so a fixed number of programs share them.
    num_runs = tl.load(totals + LONG)
    for first in range(tl.program_id(0) * RUNS, num_runs, tl.num_programs(0) * RUNS):
        slot = first + tl.arange(0, RUNS)[:, None]
        live = slot < num_runs
        start, feature, length = unpack_run(tl.load(runs + slot, live, 0))
        key = tl.load(sorted_keys + start)
        row = key - field(features, feature, FIRST_KEY)
        dim = dim_of(features, feature, COMMON_DIM, ALIGN)
        in_row = columns < dim
        cells = row * dim + columns
        weight, moment = load_rows(
            weights, first_state, places, feature, row, cells, live, live & in_row,
            ACTION, DECAY, ALIGN, COMPUTE,
        )  # fmt: skip

        if LONG:
            run_start = tl.max(start)
            run_key = tl.load(sorted_keys + run_start)
            # Most long runs end soon, and then one round of probes finds the end.
            near = tl.minimum(run_start + 128, num_ids)
            far = tl.where(tl.load(sorted_keys + near - 1) == run_key, num_ids, near)
            end = first_greater(sorted_keys, run_start, far, run_key, 128)
            length = end - start
            total = _sum_long_run(
                gradient, sources, scales, winners, order, window_sums, run_start, end, columns, in_row,
                ALIGN, COMPUTE, WINDOW, SPAN, WIDTH,
            )  # fmt: skip
        else:
            total = _terms(
                gradient, sources, scales, winners, order, start, live, columns, in_row, ALIGN, COMPUTE
            )
            for step in range(1, tl.max(length), SPAN):
                for ahead in tl.static_range(SPAN):
                    total += _terms(
                        gradient, sources, scales, winners, order, start + step + ahead,
                        step + ahead < length, columns, in_row, ALIGN, COMPUTE,
                    )  # fmt: skip

        if DIVIDE:
            total /= tl.where(live & (field(features, feature, BY_FREQUENCY) != 0), length, 1).to(COMPUTE)
        if factor is not None:
            total *= tl.load(factor).to(COMPUTE)
        update_rows(
            total, weight, moment, start, feature, row, columns, cells, live, live & in_row, features, places,
            weights, first_state, second_state, steps, row_squares, settings, ACTION, DECAY, ALIGN,
        )  # fmt: skip


def reduce_runs(
    geometry: Geometry,
    places: Places,
    terms: Terms,
    targets: Targets,
    settings: Settings,
    *,
    factor: Tensor | None = None,
    hold: Tensor | None = None,
    row_squares: Tensor | None = None,
) -> None:
    """Sum the gradient of each row that was looked up in the tables of `places`, and act on it.

    `row_squares` `[ids]` receives the result of the action "squares". Given to row-wise Adagrad, it
    stands in for the rows' own sums of squares. Nothing happens if `hold` is non-zero on the device.
    """
    trace, sorted_keys, order, gradient, winners, by_frequency = terms
    num_ids = order.shape[0]
    if num_ids == 0:
        return
    align = math.gcd(places.align, gradient.stride(0))
    runs = find_runs(geometry, places, trace, sorted_keys, order, gradient, align, hold)
    addends = (runs.sources, runs.scales, gradient, winners)
    shared = {"COMMON_DIM": places.common_dim, "ALIGN": align, "WINDOW": tiles.WINDOW}

    tile = tiles.for_windows(places.widest)
    num_windows = num_ids // tiles.WINDOW
    window_sums = gradient.new_empty((num_windows, tile.width), dtype=compute_dtype(targets.weights.dtype))
    if num_windows:
        sum_windows_kernel[(num_windows,)](
            geometry.matrix,
            places.matrix,
            sorted_keys,
            order,
            trace.bags,
            *addends,
            window_sums,
            geometry.num_keys,
            NUM_FEATURES=len(geometry.features),
            SPAN=tile.rows,
            WIDTH=tile.width,
            num_warps=tile.warps,
            **shared,
        )

    lr = (settings.lr, 0.0) if isinstance(settings.lr, Tensor) else (None, float(settings.lr))
    long, short = tiles.for_long_runs(places.widest), tiles.for_short_runs(places.widest)
    for is_long, listed, at_a_time, span, warps, most_programs in (
        (1, runs.long, 1, long.rows, long.warps, tiles.MOST_LONG_PROGRAMS),
        (0, runs.short, short.rows, short.unroll, short.warps, tiles.MOST_PROGRAMS),
    ):
        reduce_runs_kernel[(min(-(-listed.shape[0] // at_a_time), most_programs),)](
            geometry.matrix,
            places.matrix,
            sorted_keys,
            order,
            listed,
            runs.totals,
            *addends,
            window_sums,
            factor,
            *targets,
            row_squares,
            *lr,
            settings.eps,
            settings.weight_decay,
            *settings.betas,
            settings.seed,
            num_ids,
            ACTION=ACTIONS[settings.action],
            DECAY=settings.weight_decay != 0,
            DIVIDE=by_frequency and geometry.by_frequency,
            COMPUTE=compute_type(targets.weights.dtype),
            LONG=is_long,
            RUNS=at_a_time,
            SPAN=span,
            WIDTH=tile.width,
            num_warps=warps,
            **shared,
        )
