"""Adding up the window sums of a hot run.

One program finishes a run, so the hottest row sets the time of its launch. In a large batch, aligned
groups of `fold` windows that lie inside one run are therefore added up first, by other programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .tiles import Reduction


def allocate_window_sums(plan: Reduction, sorted_keys: Tensor, dtype: torch.dtype) -> Tensor:
    """A row for each whole window, then one for each whole group of them."""
    windows = sorted_keys.shape[0] // plan.window
    return sorted_keys.new_empty(
        (windows + (plan.fold and windows // plan.fold), plan.long.width), dtype=dtype
    )


@triton.jit
def _add_rows(total, window_sums, first, count, gap_at, gap, UNROLL: tl.constexpr):
    """Add `count` rows from `first` on to the rows of `total`, passing over `gap` rows at `gap_at`."""
    ROWS: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    for step in range(0, count, ROWS * UNROLL):
        for ahead in tl.static_range(UNROLL):
            taken = step + ahead * ROWS + tl.arange(0, ROWS)[:, None]
            row = tl.where(first + taken < gap_at, first + taken, first + taken + gap).to(tl.int64)
            total += tl.load(window_sums + row * WIDTH + tl.arange(0, WIDTH)[None, :], taken < count, 0.0)
    return total


@triton.jit
def add_windows(total, window_sums, first, count, all_windows, FOLD: tl.constexpr, UNROLL: tl.constexpr):
    """Add `count` windows of one run, from `first` on, to the rows of `total`."""
    if FOLD == 0:
        total = _add_rows(total, window_sums, first, count, 0, 0, UNROLL)
    else:
        group = tl.cdiv(first, FOLD)
        groups = tl.maximum((first + count) // FOLD - group, 0)
        total = _add_rows(
            total, window_sums, first, count - groups * FOLD, group * FOLD, groups * FOLD, UNROLL
        )
        total = _add_rows(total, window_sums, all_windows + group, groups, 0, 0, UNROLL)
    return total


@triton.jit(do_not_specialize=["all_windows"])
def fold_windows_kernel(
    keys,
    window_sums,
    all_windows,
    WINDOW: tl.constexpr,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):
    # A run that the launch does not cover has no window sums; nothing reads what they add up to.
    first = tl.program_id(0) * FOLD
    if tl.load(keys + first * WINDOW) == tl.load(keys + (first + FOLD) * WINDOW - 1):
        total = tl.zeros([ROWS, WIDTH], window_sums.dtype.element_ty)
        total = tl.sum(_add_rows(total, window_sums, first, FOLD, 0, 0, UNROLL), 0, keep_dims=True)
        row = (all_windows + tl.program_id(0)).to(tl.int64)
        tl.store(window_sums + row * WIDTH + tl.arange(0, WIDTH)[None, :], total)


def fold_windows(plan: Reduction, sorted_keys: Tensor, window_sums: Tensor) -> None:
    windows, tile = sorted_keys.shape[0] // plan.window, plan.long
    if groups := window_sums.shape[0] - windows:
        constants = {
            "WINDOW": plan.window,
            "FOLD": plan.fold,
            "ROWS": tile.rows,
            "WIDTH": tile.width,
            "UNROLL": tile.unroll,
        }
        values = (sorted_keys, window_sums, windows)
        launch(fold_windows_kernel, groups, sorted_keys.device.index, values, constants, tile.warps)
