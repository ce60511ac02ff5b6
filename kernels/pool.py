"""The forward pass: look up and pool the bags of all features in one launch."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import Bags, FaultLine
from .faults import BAD_ID, BAD_OFFSETS, report
from .geometry import (
    COLUMN,
    EVERY_ID,
    MAX,
    MEAN,
    MODE,
    PADDING,
    ROWS,
    WEIGHT,
    Geometry,
    aligned,
    compute_type,
    dim_of,
    distances,
    field,
    locate,
    place,
)
from .launch import launch
from .rounding import round_nearest


@triton.jit
def own_share(slices, batch_size, PER_FEATURE: tl.constexpr, BAGS: tl.constexpr, WIDTH: tl.constexpr):
    """A program pools BAGS bags over one slice: WIDTH columns of one feature.

    Neighbouring programs work on one table, which keeps its hot rows in the cache.
    """
    slice_index = tl.program_id(0) // tl.cdiv(batch_size, BAGS)
    if slices is None:
        feature = slice_index // PER_FEATURE
        first_column = slice_index % PER_FEATURE * WIDTH
    else:
        feature = tl.load(slices + 2 * slice_index)
        first_column = aligned(tl.load(slices + 2 * slice_index + 1), WIDTH)
    return feature, first_column, tl.program_id(0) % tl.cdiv(batch_size, BAGS) * BAGS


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
    """Where the ids of the `[BAGS, 1]` bags start and end. A bag with bad offsets comes out empty."""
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


@triton.jit(do_not_specialize=["batch_size", "num_offsets", "num_ids", "sender"])
def pool_kernel(
    weights,
    features,
    places,
    slices,  # [NUM_SLICES, 2]: feature and first column; None if all dims are equal
    ids,
    offsets,
    per_sample_weights,
    output,  # [batch_size, OUTPUT_DIM]
    counts,  # [NUM_FEATURES * batch_size]: ids pooled in each bag
    winners,  # like output: the position of the id that won max pooling
    flag,
    mailbox,
    sender,
    batch_size,
    num_offsets,
    num_ids,
    NUM_FEATURES: tl.constexpr,
    NUM_SLICES: tl.constexpr,
    OUTPUT_DIM: tl.constexpr,
    COMMON_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    COMPUTE: tl.constexpr,
    HAS_MEAN: tl.constexpr,
    HAS_MAX: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
    REPORT_IDS: tl.constexpr,
    PADDED: tl.constexpr,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
):
    feature, first_column, first_example = own_share(
        slices, batch_size, NUM_SLICES // NUM_FEATURES, BAGS, WIDTH
    )
    table = weights + aligned(place(places, feature, WEIGHT), ALIGN)
    rows = field(features, feature, ROWS)
    mode = field(features, feature, MODE)
    padding = field(features, feature, PADDING)
    output_column = aligned(field(features, feature, COLUMN), ALIGN)
    dim = dim_of(features, feature, COMMON_DIM, ALIGN)
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    in_row = columns < dim

    # Per-bag values stay [BAGS, 1], which lets them share the layout of the rows.
    example = first_example + tl.arange(0, BAGS)[:, None]
    live = example < batch_size
    bag = feature * batch_size + example
    start, end = bag_bounds(
        offsets, feature, bag, live, num_offsets, NUM_FEATURES * batch_size, num_ids,
        flag, mailbox, sender, PADDED,
    )  # fmt: skip

    pooled = tl.zeros([BAGS, WIDTH], COMPUTE)
    winner = tl.full([BAGS, WIDTH], -1, tl.int32)
    count = tl.zeros([BAGS, 1], tl.int32)
    bad_position = tl.full([BAGS, 1], -1, tl.int32)
    for step in range(0, tl.max(end - start), UNROLL):
        for ahead in tl.static_range(UNROLL):
            position = start + step + ahead
            in_bag = position < end
            row = tl.load(ids + position, in_bag, 0)
            in_table = is_row(row, rows)
            bad_position = tl.where(in_bag & ~in_table, position, bad_position)
            used = in_bag & in_table
            if SKIP_PADDING:
                used &= row != padding
            value = tl.load(table + row.to(tl.int64) * dim + columns, used & in_row, 0.0).to(COMPUTE)
            if per_sample_weights is not None:
                value *= tl.load(per_sample_weights + position, used, 0.0).to(COMPUTE)
            if HAS_MAX:
                beats = (value > pooled) | ((value != value) & (pooled == pooled))
                wins = used & (beats | (count == 0))
                winner = tl.where(wins, position, winner)
                pooled = tl.where(mode == MAX, tl.where(wins, value, pooled), pooled + value)
            else:
                pooled += value
            count += used.to(tl.int32)

    if HAS_MEAN:
        pooled /= tl.where(mode == MEAN, tl.maximum(count, 1), 1).to(COMPUTE)
    target = example.to(tl.int64) * OUTPUT_DIM + output_column + columns
    tl.store(output + target, round_nearest(pooled, output.dtype.element_ty), live & in_row)
    if counts is not None:
        tl.store(counts + bag, count, live & (first_column == 0))
    if winners is not None:
        tl.store(winners + target, tl.where(mode == MAX, winner, EVERY_ID), live & in_row)
    if REPORT_IDS:
        culprit = tl.max(bad_position)
        if culprit >= 0:
            report(flag, mailbox, BAD_ID, sender, feature, tl.load(ids + culprit), 0, 0)


@cache
def slice_features(geometry: Geometry, width: int) -> tuple[Tensor | None, int]:
    """Cut each feature into slices of `width` columns. One with no columns still has its ids checked."""
    slices = [(at, first) for at, dim in enumerate(geometry.dims) for first in range(0, max(dim, 1), width)]
    if len(set(geometry.dims)) == 1:
        return None, len(slices)
    return torch.tensor(slices, dtype=torch.int32, device=geometry.device), len(slices)


def pool(
    geometry: Geometry,
    weights: Sequence[Tensor],
    bags: Bags,
    output: Tensor,
    counts: Tensor | None,
    winners: Tensor | None,
    faults: FaultLine,
    *,
    skip_padding: bool,
    report_ids: bool,
) -> None:
    """Fill `output`, and `counts` and `winners` if given. All are contiguous; the batch is not empty."""
    base, starts = distances(weights)
    places = locate(geometry, tuple(range(len(weights))), starts)
    num_features, num_ids = len(geometry.features), bags.ids.shape[0]
    tile = tiles.for_pooling(geometry.dims, num_ids, num_features * bags.batch_size)
    slices, num_slices = slice_features(geometry, tile.width)
    values = (
        base,
        geometry.matrix,
        places.matrix,
        slices,
        bags.ids,
        bags.offsets,
        bags.per_sample_weights,
        output,
        counts,
        winners,
        *faults,
        bags.batch_size,
        0 if bags.offsets is None else bags.offsets.shape[0],
        num_ids,
    )
    constants = {
        "NUM_FEATURES": num_features,
        "NUM_SLICES": num_slices,
        "OUTPUT_DIM": geometry.output_dim,
        "COMMON_DIM": places.common_dim,
        "ALIGN": places.align,
        "COMPUTE": compute_type(base.dtype),
        "HAS_MEAN": geometry.has_mean,
        "HAS_MAX": geometry.has_max,
        "SKIP_PADDING": skip_padding and geometry.has_padding,
        "REPORT_IDS": report_ids,
        "PADDED": bags.padded,
        "BAGS": tile.rows,
        "WIDTH": tile.width,
        "UNROLL": tile.unroll,
    }
    launch(
        pool_kernel,
        num_slices * -(-bags.batch_size // tile.rows),
        geometry.device.index,
        values,
        constants,
        tile.warps,
    )
