"""The forward pass: look up and pool the bags of all features in one launch."""

from collections.abc import Sequence
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .arguments import Bags, FaultLine
from .bags import bag_bounds, is_row, own_share, slice_features
from .faults import BAD_ID, report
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
    Places,
    aligned,
    dim_of,
    distances,
    field,
    keep_if_captured,
    locate,
    place,
)
from .launch import Forms, Launcher, forms
from .rounding import round_nearest
from .rows import own_columns, spread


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
    HAS_MEAN: tl.constexpr,
    HAS_MAX: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
    REPORT_IDS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
):
    COMPUTE: tl.constexpr = tl.float64 if weights.dtype.element_ty == tl.float64 else tl.float32
    feature, first_column, example = own_share(
        slices, offsets, batch_size, num_offsets, NUM_SLICES // NUM_FEATURES, TILE
    )
    table = weights + aligned(place(places, feature, WEIGHT), ALIGN)
    rows = field(features, feature, ROWS)
    mode = field(features, feature, MODE)
    padding = field(features, feature, PADDING)
    output_column = aligned(field(features, feature, COLUMN), ALIGN)
    dim = dim_of(features, feature, COMMON_DIM, ALIGN)
    live = example < batch_size
    bag = feature * batch_size + example
    start, end = bag_bounds(
        offsets, feature, bag, live, num_offsets, NUM_FEATURES * batch_size, num_ids,
        flag, mailbox, sender, PADDED,
    )  # fmt: skip

    columns = first_column + own_columns(TILE)
    in_row = columns < dim
    pooled = tl.zeros(columns.shape, COMPUTE)
    winner = tl.full(columns.shape, -1, tl.int32)
    count = tl.zeros_like(start)
    bad_position = count - 1
    for step in range(0, tl.max(end - start), TILE.unroll):
        for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
            position = start + step + ahead
            in_bag = step + ahead < end - start  # past its bag, a position may overflow
            row = tl.load(ids + position, in_bag, 0)
            in_table = is_row(row, rows)
            bad_position = tl.where(in_bag & ~in_table, position, bad_position)
            used = in_bag & in_table
            if SKIP_PADDING:
                used &= row != padding
            cells = table + columns + spread(row, TILE).to(tl.int64) * dim
            value = tl.load(cells, spread(used, TILE) & in_row, 0.0).to(COMPUTE)
            if per_sample_weights is not None:
                value *= spread(tl.load(per_sample_weights + position, used, 0.0).to(COMPUTE), TILE)
            if HAS_MAX:
                beats = (value > pooled) | ((value != value) & (pooled == pooled))
                wins = spread(used, TILE) & (beats | spread(count == 0, TILE))
                winner = tl.where(wins, spread(position, TILE), winner)
                pooled = tl.where(mode == MAX, tl.where(wins, value, pooled), pooled + value)
            else:
                pooled += value
            count += used.to(tl.int32)

    if HAS_MEAN:
        pooled /= spread(tl.where(mode == MEAN, tl.maximum(count, 1), 1).to(COMPUTE), TILE)
    target = spread(example, TILE).to(tl.int64) * OUTPUT_DIM + output_column + columns
    tl.store(output + target, round_nearest(pooled, output.dtype.element_ty), spread(live, TILE) & in_row)
    if counts is not None:
        leads = tl.arange(0, TILE.rows * TILE.lanes) % TILE.lanes == 0
        tl.store(counts + bag, count, live & leads & (first_column == 0))
    if winners is not None:
        tl.store(winners + target, tl.where(mode == MAX, winner, EVERY_ID), spread(live, TILE) & in_row)
    if REPORT_IDS:
        culprit = tl.max(bad_position)
        if culprit >= 0:
            report(flag, mailbox, BAD_ID, sender, feature, tl.load(ids + culprit), 0, 0)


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
    places = locate(geometry, geometry.tables, starts)
    ids, offsets, per_sample_weights, batch_size, padded = bags
    num_ids = ids.shape[0]
    launcher, tile, slices, num_slices = _plan(
        geometry,
        places,
        base.element_size(),
        tiles.guess_sizes(num_ids, len(geometry.features), batch_size),
        (skip_padding, report_ids, padded),
        forms(base, ids, offsets, per_sample_weights, output, counts, winners),
    )
    keep_if_captured(places)
    inputs = (base, geometry.matrix, places.matrix, slices, ids, offsets, per_sample_weights)
    launcher.launch(
        num_slices * -(-batch_size // tile.rows),
        (*inputs, output, counts, winners, faults.flag, faults.mailbox),
        faults.sender,
        batch_size,
        0 if offsets is None else offsets.shape[0],
        num_ids,
    )


@lru_cache(maxsize=1024)
def _plan(
    geometry: Geometry,
    places: Places,
    value_bytes: int,
    sizes: tiles.Sizes,
    flags: tuple[bool, ...],
    _: Forms,
) -> tuple[Launcher, tiles.Tile, Tensor | None, int]:
    skip_padding, report_ids, padded = flags
    tile = tiles.for_pooling(geometry.dims, min(places.align, 16 // value_bytes), sizes)
    slices, num_slices = slice_features(geometry, tile.width)
    launcher = Launcher(
        pool_kernel,
        tile.warps,
        NUM_FEATURES=len(geometry.features),
        NUM_SLICES=num_slices,
        OUTPUT_DIM=geometry.output_dim,
        COMMON_DIM=places.common_dim,
        ALIGN=places.align,
        HAS_MEAN=geometry.has_mean,
        HAS_MAX=geometry.has_max,
        SKIP_PADDING=skip_padding and geometry.has_padding,
        REPORT_IDS=report_ids,
        PADDED=padded,
        TILE=tile,
    )
    return launcher, tile, slices, num_slices
