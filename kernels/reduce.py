"""The backward pass: sum each run of equal keys in a sorted trace, and hand the sum to `update_rows`.

The first launch takes the short runs, several to a program, and also sums every window of the sorted ids
that lies inside one run, which is how a hot row is split across programs. The second gives each long run
a program, which adds its windows and the ids around them. Every sum has a fixed order, so results repeat
bit for bit.

`addends` is the tuple (gradient, sources, order, scales, winners).
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import Settings, Trace, compute_dtype
from .geometry import EVERY_ID, FIRST_KEY, Geometry, Places, dim_of, field
from .launch import launch
from .runs import find_runs, unpack_run
from .search import first_greater
from .update import ACTIONS, load_rows, read_settings, update_rows
from .windows import add_windows, allocate_window_sums, fold_windows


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


class Options(NamedTuple):
    """What the kernel is compiled for."""

    action: int
    decay: bool
    divide: bool
    common_dim: int
    align: int
    window: int
    fold: int


@triton.jit
def _terms(addends, index, live, columns, dim, OPTIONS: tl.constexpr, COMPUTE: tl.constexpr):
    """What the sorted ids at `index` `[rows, 1]` add to their rows' gradients."""
    gradient, sources, order, scales, winners = addends
    mask = live & (columns < dim)
    cells = tl.load(sources + index, live, 0).to(tl.int64) * OPTIONS.align + columns
    term = tl.load(gradient + cells, mask, 0.0).to(COMPUTE)
    if winners is not None:
        winner = tl.load(winners + cells, mask, -1)
        term = tl.where((winner == EVERY_ID) | (winner == tl.load(order + index, live, 0)), term, 0.0)
    if scales is not None:
        term *= tl.load(scales + tl.load(order + index, live, 0), live, 0.0)
    return term


@triton.jit
def _sum_window(
    addends, features, window_sums, run, OPTIONS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    COMPUTE: tl.constexpr = window_sums.dtype.element_ty
    start, feature, _ = unpack_run(run)
    dim = dim_of(features, feature, OPTIONS.common_dim, OPTIONS.align)
    columns = tl.arange(0, WIDTH)[None, :]
    live = tl.full([ROWS, 1], True, tl.int1)
    total = tl.zeros([ROWS, WIDTH], COMPUTE)
    for step in tl.range(0, OPTIONS.window, ROWS, loop_unroll_factor=2):
        total += _terms(
            addends, start + step + tl.arange(0, ROWS)[:, None], live, columns, dim, OPTIONS, COMPUTE
        )
    target = window_sums + (start // OPTIONS.window).to(tl.int64) * WIDTH + columns
    tl.store(target, tl.sum(total, 0, keep_dims=True))


@triton.jit
def _finish_short_runs(
    addends,
    tables,
    keys,
    runs,
    live,
    settings,
    OPTIONS: tl.constexpr,
    COMPUTE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    start, feature, length = unpack_run(runs)
    dim = dim_of(tables[0], feature, OPTIONS.common_dim, OPTIONS.align)
    columns = tl.arange(0, WIDTH)[None, :]
    row = tl.load(keys + start) - field(tables[0], feature, FIRST_KEY)
    rows = load_rows(tables, feature, row, dim, columns, live, OPTIONS, COMPUTE)
    total = _terms(addends, start, live, columns, dim, OPTIONS, COMPUTE)
    for step in range(1, tl.max(length)):
        total += _terms(addends, start + step, step < length, columns, dim, OPTIONS, COMPUTE)
    update_rows(tables, rows, total, length, start, columns, live, settings, OPTIONS)


@triton.jit
def _finish_long_run(
    addends, tables, keys, window_sums, run, num_ids, settings,
    OPTIONS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = window_sums.dtype.element_ty
    WINDOW: tl.constexpr = OPTIONS.window
    start, feature, _ = unpack_run(run)
    key, one_row = tl.load(keys + start), tl.zeros([1, 1], tl.int32)
    dim = dim_of(tables[0], feature, OPTIONS.common_dim, OPTIONS.align)
    columns, lanes = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    row = key - field(tables[0], feature, FIRST_KEY)
    rows = load_rows(tables, feature + one_row, row + one_row, dim, columns, one_row == 0, OPTIONS, COMPUTE)

    # Most long runs end soon, and then one round of probes finds the end.
    near = tl.minimum(start + 128, num_ids)
    end = first_greater(keys, start, tl.where(tl.load(keys + near - 1) == key, num_ids, near), key, 128)
    first_window = tl.cdiv(start, WINDOW)
    num_windows = tl.maximum(end // WINDOW - first_window, 0)
    total = tl.zeros([ROWS, WIDTH], COMPUTE)
    for step in range(0, end - start - num_windows * WINDOW, ROWS):
        index = start + step + lanes
        index = tl.where(index < first_window * WINDOW, index, index + num_windows * WINDOW)
        total += _terms(addends, index, index < end, columns, dim, OPTIONS, COMPUTE)
    total = add_windows(
        total, window_sums, first_window, num_windows, num_ids // WINDOW, OPTIONS.fold, UNROLL
    )
    total = tl.sum(total, 0, keep_dims=True)
    update_rows(tables, rows, total, end - start, start + one_row, columns, one_row == 0, settings, OPTIONS)


@triton.jit(do_not_specialize=["seed", "num_ids"])
def reduce_kernel(
    keys,
    order,
    scales,
    gradient,
    winners,
    sources,
    short_runs,
    long_runs,
    windows,
    totals,
    window_sums,  # see allocate_window_sums
    features,
    places,
    weights,
    first_state,
    second_state,
    steps,
    row_squares,
    factor,  # a scalar that multiplies every gradient
    lr_tensor,
    lr: tl.float64,
    eps: tl.float64,
    weight_decay: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    seed,
    num_ids,
    OPTIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    LONG: tl.constexpr,
):
    COMPUTE: tl.constexpr = window_sums.dtype.element_ty
    addends = (gradient, sources, order, scales, winners)
    tables = (features, places, weights, first_state, second_state, steps, row_squares)
    settings = read_settings(factor, lr_tensor, lr, eps, weight_decay, beta1, beta2, seed, OPTIONS, COMPUTE)
    # Only the device knows how long the lists are, so a fixed number of programs share them.
    program, programs = tl.program_id(0), tl.num_programs(0)
    if LONG:
        for slot in range(program, tl.load(totals + 1), programs):
            run = tl.load(long_runs + slot)
            _finish_long_run(
                addends, tables, keys, window_sums, run, num_ids, settings, OPTIONS, ROWS, WIDTH, UNROLL
            )
    else:
        # Windows mostly read the cache and short runs the memory, so they gain from running side by side.
        for slot in range(program, tl.load(totals + 2), programs):
            _sum_window(addends, features, window_sums, tl.load(windows + slot), OPTIONS, ROWS, WIDTH)
        num_runs = tl.load(totals)
        for first in range((programs - 1 - program) * ROWS, num_runs, programs * ROWS):
            slots = first + tl.arange(0, ROWS)[:, None]
            runs = tl.load(short_runs + slots, slots < num_runs, 0)
            _finish_short_runs(
                addends, tables, keys, runs, slots < num_runs, settings, OPTIONS, COMPUTE, WIDTH
            )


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
    plan = tiles.for_reduction(places.widest, num_ids)
    options = Options(
        ACTIONS[settings.action],
        settings.weight_decay != 0,
        by_frequency and geometry.by_frequency,
        places.common_dim,
        math.gcd(places.align, gradient.stride(0)),
        plan.window,
        plan.fold,
    )
    runs = find_runs(geometry, places, trace.bags, sorted_keys, order, gradient, hold, options.align, plan)
    window_sums = allocate_window_sums(plan, sorted_keys, compute_dtype(targets.weights.dtype))
    values = (
        sorted_keys,
        order,
        trace.scales,
        gradient,
        winners,
        *runs,
        window_sums,
        geometry.matrix,
        places.matrix,
        *targets,
        row_squares,
        factor,
        *((settings.lr, 0.0) if isinstance(settings.lr, Tensor) else (None, float(settings.lr))),
        settings.eps,
        settings.weight_decay,
        *settings.betas,
        settings.seed,
        num_ids,
    )
    for long, tile, programs in (
        (False, plan.short, min(-(-num_ids // plan.short.rows), tiles.MOST_PROGRAMS)),
        (True, plan.long, min(runs.long.shape[0], tiles.MOST_LONG_PROGRAMS)),
    ):
        if long:
            fold_windows(plan, sorted_keys, window_sums)
        constants = {
            "OPTIONS": options,
            "WIDTH": tile.width,
            "ROWS": tile.rows,
            "UNROLL": tile.unroll,
            "LONG": long,
        }
        launch(reduce_kernel, programs, geometry.device.index, values, constants, tile.warps)
