"""Decode and pool the bags of all features in one launch, from tables of 8, 4 and 2 bits."""

import math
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
from .quantized_rows import load_scale_and_bias, load_unit, unpack

# The fields of a place that follow the table's own. KEPT_ROWS is -1 for a table with no index map.
INDEX_MAP, KEPT_ROWS, TABLE_BITS = (tl.constexpr(WEIGHT.value + index) for index in (1, 2, 3))


@triton.jit
def for_each_code(per_lane, CODES: tl.constexpr):
    """Repeat each value `CODES` times, within its thread."""
    for _ in tl.static_range(2 if CODES == 4 else 3):
        per_lane = tl.interleave(per_lane, per_lane)
    return per_lane


@triton.jit
def pool_rows(
    table, index_map, kept_rows, rows, dim, mode, padding, first_column,
    ids, per_sample_weights, start, end, target, live,
    BITS: tl.constexpr,
    ALIGN: tl.constexpr,
    HAS_MEAN: tl.constexpr,
    HAS_MAX: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Pool bags of one table into the rows at `target`. Returns the position of a bad id, or -1."""
    THREADS: tl.constexpr = TILE.rows * TILE.lanes
    LANES: tl.constexpr = TILE.lanes
    CODES: tl.constexpr = TILE.vector
    code_bytes = (dim * BITS + 7) // 8
    row_bytes = code_bytes + (8 if BITS == 8 else 4)
    # A unit is CODES codes. The last one may reach into the scale and bias, but never past the row.
    units = first_column // CODES + tl.arange(0, THREADS) % LANES
    zero = (rows >> 63).to(tl.uint32)

    pooled = ()  # type: tuple
    for _ in tl.static_range(tl.constexpr(TILE.parts)):
        pooled += (tl.zeros([THREADS * CODES], tl.float32),)
    biases = tl.zeros([THREADS], tl.float32)
    count = tl.zeros([THREADS], tl.int32)
    bad_position = tl.full([THREADS], -1, tl.int32)
    for step in range(0, tl.max(end - start), TILE.unroll):
        for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
            position = start + step + ahead
            in_bag = step + ahead < end - start  # past its bag, a position may overflow
            row = tl.load(ids + position, in_bag, 0)
            in_table = is_row(row, rows)
            row = row.to(tl.int64)
            bad_position = tl.where(in_bag & ~in_table, position, bad_position)
            used = in_bag & in_table
            if SKIP_PADDING:
                used &= row != padding
            stored = used
            if index_map is not None:
                row = tl.where(kept_rows < 0, row, tl.load(index_map + row, used & (kept_rows >= 0), 0))
                stored &= row.to(tl.uint64) < kept_rows.to(tl.uint64)
            address = table + row * row_bytes
            scale, bias = load_scale_and_bias(address + code_bytes, stored, BITS, ALIGN)
            if per_sample_weights is not None:
                factor = tl.load(per_sample_weights + position, used, 0.0).to(tl.float32)
                scale *= factor
                bias *= factor
            updated = ()  # type: tuple
            for part in tl.static_range(tl.constexpr(TILE.parts)):
                at = units + part * LANES
                unit = load_unit(address, at, stored & (at * CODES < dim), CODES * BITS // 8, ALIGN)
                value = unpack(unit, zero, 0, 1, CODES, BITS) * for_each_code(scale, CODES)
                if HAS_MAX:
                    value += for_each_code(bias, CODES)
                    beats = (value > pooled[part]) | (value != value) | for_each_code(count == 0, CODES)
                    largest = tl.where(for_each_code(used, CODES) & beats, value, pooled[part])
                    updated += (tl.where(mode == MAX, largest, pooled[part] + value),)
                else:
                    updated += (pooled[part] + value,)
            pooled = updated
            if not HAS_MAX:
                biases += bias
            count += used.to(tl.int32)

    for part in tl.static_range(tl.constexpr(TILE.parts)):
        total = pooled[part] + for_each_code(biases, CODES)
        if HAS_MEAN:
            total /= for_each_code(tl.where(mode == MEAN, tl.maximum(count, 1), 1).to(tl.float32), CODES)
        columns = (units + part * LANES)[:, None] * CODES + tl.arange(0, CODES)[None, :]
        tl.store(target[:, None] + columns, total.reshape(THREADS, CODES), live[:, None] & (columns < dim))
    return tl.max(bad_position)


@triton.jit(do_not_specialize=["batch_size", "num_offsets", "num_ids", "sender"])
def quantized_pool_kernel(
    tables,
    index_maps,  # None if no table is pruned
    features,
    places,
    slices,  # [NUM_SLICES, 2]: feature and first column; None if all dims are equal
    ids,
    offsets,
    per_sample_weights,
    output,  # [batch_size, OUTPUT_DIM], fp32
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
    DIM_ALIGN: tl.constexpr,
    ALL_BITS: tl.constexpr,  # the sum of the distinct bit widths
    ROW_ALIGNS: tl.constexpr,  # in bytes, at 2, 4 and 8 bits
    HAS_MEAN: tl.constexpr,
    HAS_MAX: tl.constexpr,
    SKIP_PADDING: tl.constexpr,
    REPORT_IDS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
):
    feature, first_column, example = own_share(
        slices, offsets, batch_size, num_offsets, NUM_SLICES // NUM_FEATURES, TILE
    )
    table = tables + place(places, feature, WEIGHT)
    index_map = None if index_maps is None else index_maps + place(places, feature, INDEX_MAP)
    kept_rows = place(places, feature, KEPT_ROWS)
    bits = place(places, feature, TABLE_BITS)
    rows = field(features, feature, ROWS)
    mode = field(features, feature, MODE)
    padding = field(features, feature, PADDING)
    output_column = aligned(field(features, feature, COLUMN), DIM_ALIGN)
    dim = dim_of(features, feature, COMMON_DIM, DIM_ALIGN)
    start, end = bag_bounds(
        offsets, feature, feature * batch_size + example, example < batch_size, num_offsets,
        NUM_FEATURES * batch_size, num_ids, flag, mailbox, sender, PADDED,
    )  # fmt: skip

    target = output + example.to(tl.int64) * OUTPUT_DIM + output_column
    culprit = -1
    # Each bit width in use gets a loop of its own, in which shifts and masks are constants.
    for kind in tl.static_range(3):
        if ALL_BITS & (2 << kind):  # noqa: SIM102 - this one is decided at compile time
            if (2 << kind) == ALL_BITS or bits == (2 << kind):
                culprit = pool_rows(
                    table, index_map, kept_rows, rows, dim, mode, padding, first_column,
                    ids, per_sample_weights, start, end, target, example < batch_size,
                    2 << kind, ROW_ALIGNS[kind], HAS_MEAN, HAS_MAX, SKIP_PADDING, TILE,
                )  # fmt: skip
    if REPORT_IDS and culprit >= 0:
        report(flag, mailbox, BAD_ID, sender, feature, tl.load(ids + culprit), 0, 0)


@lru_cache(maxsize=1024)
def _row_alignments(
    geometry: Geometry, bits: tuple[int, ...], origin: int, starts: tuple[int, ...]
) -> tuple[int, ...]:
    """The widest access, in bytes, that suits every row and its scale: at 2, 4 and 8 bits."""
    alignments = {2: 4, 4: 4, 8: 8}
    for feature in geometry.features:
        own = bits[feature.table]
        code_bytes = -(-feature.dim * own // 8)
        alignments[own] = math.gcd(alignments[own], code_bytes, origin + starts[feature.table])
    return tuple(alignments.values())


def quantized_pool(
    geometry: Geometry,
    tables: Sequence[Tensor],
    bits: tuple[int, ...],
    index_maps: Sequence[Tensor | None],
    bags: Bags,
    output: Tensor,
    faults: FaultLine,
    *,
    report_ids: bool,
) -> None:
    """Fill `output`. All tensors are contiguous, and the batch is not empty."""
    base, starts = distances(tables)
    map_base, map_starts, kept_rows = None, tuple[int, ...](), tuple[int, ...]()
    if maps := [index_map for index_map in index_maps if index_map is not None]:
        map_base, map_starts = distances([maps[0] if own is None else own for own in index_maps])
        kept_rows = tuple(
            -1 if own is None else len(table) for table, own in zip(tables, index_maps, strict=True)
        )
    places = locate(geometry, geometry.tables, starts, map_starts, kept_rows, bits)
    ids, offsets, per_sample_weights, batch_size, padded = bags
    num_ids = ids.shape[0]
    launcher, tile, slices, num_slices = _plan(
        geometry,
        places,
        bits,
        _row_alignments(geometry, bits, base.data_ptr() % 8, starts),
        tiles.guess_sizes(num_ids, len(geometry.features), batch_size),
        (report_ids, padded),
        forms(base, map_base, ids, offsets, per_sample_weights, output),
    )
    keep_if_captured(places)
    inputs = (base, map_base, geometry.matrix, places.matrix, slices, ids, offsets, per_sample_weights)
    launcher.launch(
        num_slices * -(-batch_size // tile.rows),
        (*inputs, output, faults.flag, faults.mailbox),
        faults.sender,
        batch_size,
        0 if offsets is None else offsets.shape[0],
        num_ids,
    )


@lru_cache(maxsize=1024)
def _plan(
    geometry: Geometry,
    places: Places,
    bits: tuple[int, ...],
    row_alignments: tuple[int, ...],
    sizes: tiles.Sizes,
    flags: tuple[bool, ...],
    _: Forms,
) -> tuple[Launcher, tiles.Tile, Tensor | None, int]:
    report_ids, padded = flags
    tile = tiles.for_decoding(geometry.dims, sizes)
    slices, num_slices = slice_features(geometry, tile.width)
    launcher = Launcher(
        quantized_pool_kernel,
        tile.warps,
        NUM_FEATURES=len(geometry.features),
        NUM_SLICES=num_slices,
        OUTPUT_DIM=geometry.output_dim,
        COMMON_DIM=places.common_dim,
        DIM_ALIGN=math.gcd(8, *geometry.dims),
        ALL_BITS=sum(set(bits)),
        ROW_ALIGNS=row_alignments,
        HAS_MEAN=geometry.has_mean,
        HAS_MAX=geometry.has_max,
        SKIP_PADDING=geometry.has_padding,
        REPORT_IDS=report_ids,
        PADDED=padded,
        TILE=tile,
    )
    return launcher, tile, slices, num_slices
