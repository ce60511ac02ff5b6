"""The forward pass: look up and pool the bags of all features in one launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.arguments import Bags, FaultChannel, Packing
from ..common.caches import cached_with_first
from ..common.faults import BAD_ID, report
from ..common.geometry import (
    COLUMN,
    EVERY_ID,
    MAX,
    MEAN,
    MODE,
    PADDING,
    RESIDENT_ROWS,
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
    slot_at,
)
from ..common.launch import Forms, Launcher, forms
from ..common.rounding import round_nearest
from ..common.rows import spread, thread_columns
from .bags import bag_bounds, is_row, program_bags, slice_features
from .quantized_pool import pool_packed, row_alignments


class Options(NamedTuple):
    """What the kernel is compiled for."""

    num_features: int
    num_slices: int
    row_stride: int  # of the output
    common_dim: int
    align: int
    has_mean: bool
    has_max: bool
    skip_padding: bool
    report_ids: bool
    padded: bool
    all_bits: int  # the sum of the distinct bit widths; 0 for float tables
    row_aligns: tuple[int, ...]


@triton.jit
def _pool_floats(
    table, share, bag, counts, winners, slots, resident_rows, OPTIONS: tl.constexpr, TILE: tl.constexpr
):
    """Pool a program's `share` of the bags. Returns the position of a bad id, or -1."""
    COMPUTE: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    rows, dim, mode, padding, first_column, ids, per_sample_weights, start, end, target, live = share
    output, example, output_column = target
    columns = first_column + thread_columns(TILE)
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
            if OPTIONS.skip_padding:
                used &= row != padding
            if slots is not None:
                row, used = slot_at(slots, position, resident_rows, used)
            cells = table + columns + spread(row, TILE).to(tl.int64) * dim
            value = tl.load(cells, spread(used, TILE) & in_row, 0.0).to(COMPUTE)
            if per_sample_weights is not None:
                value *= spread(tl.load(per_sample_weights + position, used, 0.0).to(COMPUTE), TILE)
            if OPTIONS.has_max:
                beats = (value > pooled) | ((value != value) & (pooled == pooled))
                wins = spread(used, TILE) & (beats | spread(count == 0, TILE))
                winner = tl.where(wins, spread(position, TILE), winner)
                pooled = tl.where(mode == MAX, tl.where(wins, value, pooled), pooled + value)
            else:
                pooled += value
            count += used.to(tl.int32)

    if OPTIONS.has_mean:
        pooled /= spread(tl.where(mode == MEAN, tl.maximum(count, 1), 1).to(COMPUTE), TILE)
    at = spread(example, TILE).to(tl.int64) * OPTIONS.row_stride + output_column + columns
    tl.store(output + at, round_nearest(pooled, output.dtype.element_ty), spread(live, TILE) & in_row)
    if counts is not None:
        leads = tl.arange(0, TILE.rows * TILE.lanes) % TILE.lanes == 0
        tl.store(counts + bag, count, live & leads & (first_column == 0))
    if winners is not None:
        tl.store(winners + at, tl.where(mode == MAX, winner, EVERY_ID), spread(live, TILE) & in_row)
    return tl.max(bad_position)


@triton.jit(do_not_specialize=["batch_size", "num_offsets", "num_ids", "sender"])
def pool_kernel(
    weights,
    index_maps,  # None if no table is pruned
    features,
    places,
    slices,  # [num_slices, 2]: feature and first column; None if all dims are equal
    ids,
    offsets,
    per_sample_weights,
    slots,  # like ids: where each one's row lies; None without a cache
    output,  # [batch_size, output_dim]
    counts,  # [num_features * batch_size]: ids pooled in each bag
    winners,  # like output: the position of the id that won max pooling
    flag,
    mailbox,
    sender,
    batch_size,
    num_offsets,
    num_ids,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
):
    feature, first_column, example = program_bags(
        slices, offsets, batch_size, num_offsets, OPTIONS.num_slices // OPTIONS.num_features, TILE
    )
    table = weights + aligned(place(places, feature, WEIGHT), 1 if OPTIONS.all_bits else OPTIONS.align)
    rows = field(features, feature, ROWS)
    mode = field(features, feature, MODE)
    padding = field(features, feature, PADDING)
    target = (output, example, aligned(field(features, feature, COLUMN), OPTIONS.align))
    dim = dim_of(features, feature, OPTIONS.common_dim, OPTIONS.align)
    live = example < batch_size
    bag = feature * batch_size + example
    start, end = bag_bounds(
        offsets, feature, bag, live, num_offsets, OPTIONS.num_features * batch_size, num_ids,
        flag, mailbox, sender, OPTIONS.padded,
    )  # fmt: skip
    share = (rows, dim, mode, padding, first_column, ids, per_sample_weights, start, end, target, live)
    if OPTIONS.all_bits:
        culprit = pool_packed(table, index_maps, places, feature, share, OPTIONS, TILE)
    else:
        resident_rows = field(features, feature, RESIDENT_ROWS)
        culprit = _pool_floats(table, share, bag, counts, winners, slots, resident_rows, OPTIONS, TILE)
    if OPTIONS.report_ids and culprit >= 0:
        report(flag, mailbox, BAD_ID, sender, feature, tl.load(ids + culprit), 0, 0)


def pool(
    geometry: Geometry,
    weights: Sequence[Tensor],
    packing: Packing | None,
    bags: Bags,
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    faults: FaultChannel,
    slots: Tensor | None,
) -> None:
    """Fill the output, and the counts and winners if given. The batch is not empty.

    Rows of the output may lie further apart by a multiple of the dims' common factor, as must the winners'.
    """
    (base, starts), map_base = distances(weights), None
    bits, index_maps = packing or ((), {})
    map_starts: tuple[int, ...] = ()
    kept_rows = map_starts
    if index_maps:
        some_map = next(iter(index_maps.values()))
        map_base, map_starts = distances([index_maps.get(at, some_map) for at in geometry.tables])
        kept_rows = tuple(len(weights[at]) if at in index_maps else -1 for at in geometry.tables)
    ids, offsets, per_sample_weights, batch_size, padded = bags
    num_ids = ids.shape[0]
    launcher, places, slices, num_slices, rows = _plan(
        geometry,
        (starts, map_starts, kept_rows, bits),
        (base.element_size(), base.data_ptr() % 8),
        tiles.guess_sizes(num_ids, len(geometry.features), batch_size),
        (faults.report_ids, padded),
        outputs[0].stride(0),
        forms(base, map_base, ids, offsets, per_sample_weights, slots, *outputs),
    )
    keep_if_captured(geometry, places)
    inputs = (base, map_base, geometry.matrix, places.matrix, slices, ids, offsets, per_sample_weights, slots)
    launcher.launch(
        num_slices * -(-batch_size // rows),
        (*inputs, *outputs, faults.flag, faults.mailbox),
        faults.sender,
        batch_size,
        0 if offsets is None else offsets.shape[0],
        num_ids,
    )


@cached_with_first
def _plan(
    geometry: Geometry,
    kinds: tuple[tuple[int, ...], ...],
    base: tuple[int, int],
    sizes: tiles.Sizes,
    flags: tuple[bool, bool],
    row_stride: int,
    _: Forms,
) -> tuple[Launcher, Places, Tensor | None, int, int]:
    (starts, *_maps, bits), (value_bytes, origin) = kinds, base
    places = locate(geometry, geometry.tables, *kinds)
    if bits:
        align, tile = math.gcd(8, *geometry.dims), tiles.for_decoding(geometry.dims, sizes)
    else:
        align, tile = (
            places.align,
            tiles.for_pooling(geometry.dims, min(places.align, 16 // value_bytes), sizes),
        )
    slices, num_slices = slice_features(geometry, tile.width)
    options = Options(
        len(geometry.features), num_slices, row_stride, places.common_dim, align,
        geometry.has_mean, geometry.has_max, geometry.skips_padding, *flags,
        sum(set(bits)), bits and row_alignments(geometry, bits, origin, starts),
    )  # fmt: skip
    return (
        Launcher(pool_kernel, tile.warps, OPTIONS=options, TILE=tile),
        places,
        slices,
        num_slices,
        tile.rows,
    )
