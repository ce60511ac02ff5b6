"""Which bags a program of a forward pass pools, and where their ids lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.caches import cached_with_first
from ..common.faults import BAD_OFFSETS, report
from ..common.geometry import Geometry, aligned
from ..common.rows import thread_row

NEIGHBOURS = tl.constexpr(32)  # bags that are sorted by length together
# A long bag that starts among this many last programs would still be running when all else is done.
LATE_PROGRAMS = tl.constexpr(16384)


@cached_with_first
def slice_features(geometry: Geometry, width: int) -> tuple[Tensor | None, int]:
    """Cut each feature into slices of `width` columns. One with no columns still has its ids checked."""
    slices = [(at, first) for at, dim in enumerate(geometry.dims) for first in range(0, max(dim, 1), width)]
    if len(set(geometry.dims)) == 1:
        return None, len(slices)
    return torch.tensor(slices, dtype=torch.int32, device=geometry.device), len(slices)


@triton.jit
def longest_first(lengths):
    """The indices of a warp's `lengths` in that order, by a bitonic network. Always a permutation."""
    lane = tl.arange(0, NEIGHBOURS)
    ranked = lane - tl.minimum(tl.maximum(lengths, 0), 1 << 20).to(tl.int32) * NEIGHBOURS
    for level in tl.static_range(1, 6):
        for bit in tl.static_range(level - 1, -1, -1):
            other = tl.gather(ranked, lane ^ (1 << bit), 0)
            keeps_lower = ((lane >> bit) ^ (lane >> level)) & 1 == 0
            ranked = tl.where(keeps_lower, tl.minimum(ranked, other), tl.maximum(ranked, other))
    return ranked & (NEIGHBOURS - 1)


@triton.jit
def _late_leaders_first(TEAM: tl.constexpr):
    """This program's number in an order where the first of each late `TEAM` goes ahead of all others.

    Those have the longest bags, if the batch size is a multiple of NEIGHBOURS.
    """
    turn, programs = tl.program_id(0), tl.num_programs(0)
    leaders = tl.minimum(programs, LATE_PROGRAMS) // TEAM
    first_late = programs - leaders * TEAM
    follower = turn - leaders - first_late
    in_order = turn - leaders + tl.where(follower < 0, 0, follower // (TEAM - 1) + 1)
    return tl.where(turn < leaders, programs - (turn + 1) * TEAM, in_order)


@triton.jit
def program_bags(slices, offsets, batch_size, num_offsets, PER_FEATURE: tl.constexpr, TILE: tl.constexpr):
    """A program pools a few bags over one slice of one feature. Returns each thread's example, too.

    Neighbouring programs work on one table, which keeps its hot rows in the cache.
    """
    WIDTH: tl.constexpr = TILE.lanes * TILE.vector * TILE.parts
    program = tl.program_id(0)
    if TILE.by_length:
        program = _late_leaders_first(NEIGHBOURS // TILE.rows)
    elif TILE.from_both_ends:
        # Short bags are bound by the memory and long ones by the cache, so two tables at once can overlap.
        program = tl.where(program % 2 == 0, program // 2, tl.num_programs(0) - 1 - program // 2)
    slice_index = program // tl.cdiv(batch_size, TILE.rows)
    if slices is None:
        feature = slice_index // PER_FEATURE
        first_column = slice_index % PER_FEATURE * WIDTH
    else:
        feature = tl.load(slices + 2 * slice_index)
        first_column = aligned(tl.load(slices + 2 * slice_index + 1), WIDTH)
    first_example = program % tl.cdiv(batch_size, TILE.rows) * TILE.rows
    example = first_example + thread_row(TILE)
    if TILE.by_length:
        # A program runs as long as its longest bag, so neighbours sort their bags by length.
        first = first_example & -NEIGHBOURS
        bags = feature * batch_size + first + tl.arange(0, NEIGHBOURS)
        known = bags + 1 < num_offsets
        lengths = tl.load(offsets + bags + 1, known, 0) - tl.load(offsets + bags, known, 0)
        if (first + NEIGHBOURS <= batch_size) & (tl.min(lengths) != tl.max(lengths)):
            example = first + tl.gather(longest_first(lengths), example - first, 0)
    return feature, first_column, example


@triton.jit
def is_row(row, rows):
    """`0 <= row < rows`, as one unsigned comparison in the id's own width."""
    if row.dtype == tl.int32:
        inside = row.to(tl.uint32) < tl.minimum(rows, 2**31).to(tl.uint32)
    else:
        inside = row.to(tl.uint64) < rows.to(tl.uint64)
    return inside


@triton.jit
def bag_bounds(
    offsets, feature, bag, live, num_offsets, num_bags, num_ids, flag, mailbox, sender, PADDED: tl.constexpr
):
    """Where the ids of each `bag` start and end. A bag with bad offsets comes out empty."""
    if offsets is None:
        size = num_ids // num_bags
        start = bag * size
        end = tl.where(live, start + size, start)
    else:
        start = tl.load(offsets + bag, live, 0)
        end = tl.load(offsets + bag + 1, live & (bag + 1 < num_offsets), num_ids)
        bad = (start < 0) | (start > end) | (end > num_ids) | ((bag == 0) & (start != 0))
        if not PADDED:
            bad |= (bag == num_bags - 1) & (end != num_ids)
        culprit = tl.min(tl.where(live & bad, bag, num_bags))
        if culprit < num_bags:
            following = tl.load(offsets + culprit + 1, culprit + 1 < num_offsets, num_ids)
            where = (feature.to(tl.int64) << 32) | culprit
            report(flag, mailbox, BAD_OFFSETS, sender, where, tl.load(offsets + culprit), following, num_ids)
        start = tl.where(live & ~bad, start, 0).to(tl.int32)
        end = tl.where(live & ~bad, end, 0).to(tl.int32)
    return start, end
