"""The sums of the pieces of hot runs, which pass from the first launch of a reduction to the last.

One program finishes a run, so the hottest row sets the time of its launch. In a large batch, aligned
groups of `fold` pieces of one run are therefore added up first, by a program for each whole group.
"""

import triton
import triton.language as tl

from ..common import tiles
from ..common.rows import spread, sum_of_rows, thread_columns, thread_row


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
