"""The backward pass: sum each run of equal keys in a sorted trace, and hand the sum to `update_rows`.

The first launch goes through the sorted ids once, in order, so that a table's share of the output gradient
is still in the cache when it is needed again. It finishes all runs but the hot ones, whose pieces it sums
for the second launch. Every sum has a fixed order, so results repeat bit for bit.

One program finishes a run, so the hottest row sets the time of its launch. In a large batch, aligned
groups of `fold` pieces of one run are therefore added up first, by a program for each whole group.

`addends` is the tuple (gradient, sources, order, scales, winners).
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
from ..common.geometry import EVERY_ID, Geometry, Places, dim_of, keep_if_captured
from ..common.launch import Forms, Launcher, forms
from ..common.rows import spread, sum_of_rows, thread_columns, thread_row
from ..common.search import first_greater
from .runs import FIRST_PIECE, WHOLE, run_finder, runs_dtype, sections, unpack_entry, unpack_header
from .update import ACTIONS, load_rows, read_settings, update_rows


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
    common_dim: int
    align: int
    chunk: int
    sharers: int
    fold: int


def piece_rows(plan: tiles.Reduction, chunks: int) -> int:
    """A row for each chunk's later piece; one for each two chunks' first piece; one for each group."""
    return chunks + chunks // 2 + (plan.fold and chunks // plan.fold)


@triton.jit
def first_piece_row(chunk, chunks):
    return chunks + chunk // 2


@triton.jit
def _group_row(group, chunks):
    return chunks + chunks // 2 + group


@triton.jit
def cells_of(piece_sums, row, TILE: tl.constexpr):
    return (
        piece_sums
        + thread_columns(TILE)
        + spread(row, TILE).to(tl.int64) * (TILE.lanes * TILE.vector * TILE.parts)
    )


@triton.jit
def _add_rows(total, piece_sums, first, count, gap_at, gap, TILE: tl.constexpr):
    """Add `count` rows from `first` on to the rows of `total`, passing over `gap` rows at `gap_at`."""
    for step in range(0, count, TILE.rows * TILE.unroll):
        for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
            taken = step + ahead * TILE.rows + thread_row(TILE)
            row = tl.where(first + taken < gap_at, first + taken, first + taken + gap)
            total += tl.load(cells_of(piece_sums, row, TILE), spread(taken < count, TILE), 0.0)
    return total


@triton.jit
def sum_pieces(piece_sums, chunk, count, chunks, FOLD: tl.constexpr, TILE: tl.constexpr):
    """In every row, the sum of the run that starts in `chunk` and has `count` later pieces."""
    slot, first = thread_row(TILE), chunk + 1
    total = tl.load(
        cells_of(piece_sums, first_piece_row(chunk, chunks) + slot, TILE), spread(slot == 0, TILE), 0.0
    )
    if FOLD == 0:
        total = _add_rows(total, piece_sums, first, count, 0, 0, TILE)
    else:
        group = tl.cdiv(first, FOLD)
        groups = tl.maximum((first + count) // FOLD - group, 0)
        total = _add_rows(total, piece_sums, first, count - groups * FOLD, group * FOLD, groups * FOLD, TILE)
        total = _add_rows(total, piece_sums, _group_row(group, chunks), groups, 0, 0, TILE)
    return sum_of_rows(total, TILE)


@triton.jit(do_not_specialize=["chunks"])
def fold_pieces_kernel(keys, piece_sums, chunks, CHUNK: tl.constexpr, FOLD: tl.constexpr, TILE: tl.constexpr):
    # A run that the launch does not cover has no sums; nothing reads what they add up to.
    first, slot = tl.program_id(0) * FOLD, thread_row(TILE)
    if tl.load(keys + first * CHUNK) == tl.load(keys + (first + FOLD - 1) * CHUNK):
        total = tl.zeros(thread_columns(TILE).shape, piece_sums.dtype.element_ty)
        total = sum_of_rows(_add_rows(total, piece_sums, first, FOLD, 0, 0, TILE), TILE)
        row = _group_row(tl.program_id(0), chunks) + slot
        tl.store(cells_of(piece_sums, row, TILE), total, spread(slot == 0, TILE))


@triton.jit
def _terms(addends, index, live, dim, OPTIONS: tl.constexpr, TILE: tl.constexpr, COMPUTE: tl.constexpr):
    """What the sorted ids at `index` add to their rows' gradients."""
    gradient, sources, order, scales, winners = addends
    columns = thread_columns(TILE)
    mask = spread(live, TILE) & (columns < dim)
    start = spread(tl.load(sources + index, live, 0), TILE).to(tl.int64) * OPTIONS.align
    term = tl.load(gradient + columns + start, mask, 0.0).to(COMPUTE)
    if winners is not None:
        winner = tl.load(winners + columns + start, mask, -1)
        term = tl.where(
            (winner == EVERY_ID) | (winner == spread(tl.load(order + index, live, 0), TILE)), term, 0.0
        )
    if scales is not None:
        term *= spread(tl.load(scales + tl.load(order + index, live, 0), live, 0.0), TILE)
    return term


@triton.jit
def _reduce_chunk(
    addends, tables, keys, runs, piece_sums, num_ids, settings, OPTIONS: tl.constexpr, TILE: tl.constexpr
):
    """A few programs share a chunk's tasks. A task is one long entry, or `TILE.rows` short ones."""
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    _sources, entries, headers = sections(runs, num_ids, OPTIONS.chunk)
    chunk, slot = tl.program_id(0) // OPTIONS.sharers, thread_row(TILE)
    first = chunk * OPTIONS.chunk
    num_long, num_short, _ = unpack_header(tl.load(headers + chunk))
    for task in range(
        tl.program_id(0) % OPTIONS.sharers, num_long + tl.cdiv(num_short, TILE.rows), OPTIONS.sharers
    ):
        long = task < num_long
        at = tl.where(long, task, num_long + (task - num_long) * TILE.rows + slot)
        start, length, kind, feature = unpack_entry(
            tl.load(entries + first + at, at < num_long + num_short, 0)
        )
        start += first
        leads = tl.where(long, slot == 0, length > 0)
        whole = leads & (kind == WHOLE)
        dim = dim_of(tables[0], spread(feature, TILE), OPTIONS.common_dim, OPTIONS.align)
        rows = load_rows(tables, feature, tl.load(keys + start), start, dim, whole, OPTIONS, TILE, COMPUTE)

        skip, stride = tl.where(long, slot, 0), tl.where(long, TILE.rows, 1)
        total = _terms(addends, start + skip, skip < length, dim, OPTIONS, TILE, COMPUTE)
        step, longest = stride, tl.max(length)
        while step < longest:
            for _ahead in tl.static_range(tl.constexpr(TILE.unroll)):
                total += _terms(
                    addends, start + skip + step, skip + step < length, dim, OPTIONS, TILE, COMPUTE
                )
                step += stride
        if long:
            total = sum_of_rows(total, TILE)
            row = tl.where(
                kind == FIRST_PIECE, first_piece_row(chunk, tl.cdiv(num_ids, OPTIONS.chunk)), chunk
            )
            tl.store(cells_of(piece_sums, row, TILE), total, spread(leads & ~whole, TILE))
        update_rows(tables, rows, total, length, start, settings, OPTIONS, TILE)


@triton.jit
def _finish_hot_runs(
    tables, keys, runs, piece_sums, num_ids, settings, OPTIONS: tl.constexpr, TILE: tl.constexpr
):
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    CHUNK: tl.constexpr = OPTIONS.chunk
    _, entries, headers = sections(runs, num_ids, CHUNK)
    chunks, slot = tl.cdiv(num_ids, CHUNK), thread_row(TILE)
    # Of two neighbouring chunks, at most one begins a hot run.
    for even in range(2 * tl.program_id(0), chunks - 2, 2 * tl.num_programs(0)):
        even_long, _even_short, even_hot = unpack_header(tl.load(headers + even))
        odd_long, _odd_short, odd_hot = unpack_header(tl.load(headers + even + 1))
        if even_hot + odd_hot > 0:
            chunk, num_long = even + odd_hot, tl.where(odd_hot > 0, odd_long, even_long)
            start, _length, _kind, feature = unpack_entry(
                tl.load(entries + chunk * CHUNK + num_long - 1 + 0 * slot)
            )
            start += chunk * CHUNK
            key = tl.load(keys + (chunk + 1) * CHUNK)
            dim = dim_of(tables[0], spread(feature, TILE), OPTIONS.common_dim, OPTIONS.align)
            rows = load_rows(tables, feature, key, start, dim, slot == 0, OPTIONS, TILE, COMPUTE)
            # Only frequency scaling needs to know where in its last chunk the run ends.
            count = first_greater(keys, chunk + 3, chunks, key, TILE.rows * TILE.lanes, CHUNK) - chunk - 1
            end = (chunk + count) * CHUNK
            if OPTIONS.divide:
                end = first_greater(keys, end, tl.minimum(end + CHUNK, num_ids), key, TILE.rows * TILE.lanes)
            total = sum_pieces(piece_sums, chunk, count, chunks, OPTIONS.fold, TILE)
            update_rows(tables, rows, total, end - start, start, settings, OPTIONS, TILE)


@triton.jit(do_not_specialize=["seed", "num_ids"])
def reduce_kernel(
    keys,
    order,
    scales,
    gradient,
    winners,
    runs,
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
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
    HOT: tl.constexpr,
):
    COMPUTE: tl.constexpr = piece_sums.dtype.element_ty
    tables = (features, places, weights, first_state, second_state, steps, row_squares, order, slots)
    settings = read_settings(factor, lr_tensor, lr, eps, weight_decay, beta1, beta2, seed, OPTIONS, COMPUTE)
    if HOT:
        _finish_hot_runs(tables, keys, runs, piece_sums, num_ids, settings, OPTIONS, TILE)
    else:
        addends = (gradient, runs, order, scales, winners)
        _reduce_chunk(addends, tables, keys, runs, piece_sums, num_ids, settings, OPTIONS, TILE)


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
    addends, rest = (
        (keys, order, scales, gradient, winners),
        (*targets, row_squares, slots, factor, lr_tensor),
    )
    align = math.gcd(places.align, row_stride)
    index_dtype = runs_dtype(geometry, gradient.shape[0] * row_stride // align)
    plan, finder, reducer, folder, finisher = _plan(
        geometry,
        places,
        (action, weight_decay != 0, by_frequency),
        align,
        num_ids > tiles.MANY_IDS,
        (index_dtype, *forms(*addends, *rest, bags, hold)),
    )
    keep_if_captured(geometry, places)
    chunks, device, matrices = -(-num_ids // plan.chunk), geometry.device, (geometry.matrix, places.matrix)
    runs = torch.empty(chunks * (2 * plan.chunk + 1), dtype=index_dtype, device=device)
    piece_sums = torch.empty(
        piece_rows(plan, chunks), plan.runs.width, dtype=compute_dtype(targets.weights.dtype), device=device
    )
    finder.launch(chunks, (*matrices, keys, order, bags, hold, runs), num_ids, geometry.num_keys, row_stride)
    arguments = ((*addends, runs, piece_sums, *matrices, *rest), lr, eps, weight_decay, *betas, seed, num_ids)
    reducer.launch(chunks * plan.sharers, *arguments)
    if 0 < plan.fold <= chunks:
        folder.launch(chunks // plan.fold, (keys, piece_sums), chunks)
    if chunks > 2:
        finisher.launch(min(chunks // 2, tiles.MOST_HOT_PROGRAMS), *arguments)


@cached_with_first
def _plan(
    geometry: Geometry, places: Places, task: tuple[str, bool, bool], align: int, many_ids: bool, _: Forms
) -> tuple[tiles.Reduction, Launcher, Launcher, Launcher, Launcher]:
    action, decay, by_frequency = task
    plan, divide = tiles.for_reduction(places.widest, align, many_ids), by_frequency and geometry.by_frequency
    options = Options(
        ACTIONS[action], decay, divide, places.common_dim, align, plan.chunk, plan.sharers, plan.fold
    )
    return (
        plan,
        run_finder(geometry, align, plan),
        Launcher(reduce_kernel, plan.runs.warps, OPTIONS=options, TILE=plan.runs, HOT=False),
        Launcher(fold_pieces_kernel, plan.hot.warps, CHUNK=plan.chunk, FOLD=plan.fold, TILE=plan.hot),
        Launcher(reduce_kernel, plan.hot.warps, OPTIONS=options, TILE=plan.hot, HOT=True),
    )
