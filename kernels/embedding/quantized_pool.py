"""The part of the forward pass that decodes and pools tables of 8, 4 and 2 bits.

A packed row is its codes, then scale and bias, as `recsys.ops.embedding.packing` writes them.
"""

import math

import triton
import triton.language as tl

from ..common.geometry import MAX, MEAN, WEIGHT, Geometry, place
from .bags import is_row

# The fields of a place that follow the table's own. KEPT_ROWS is -1 for a table with no index map.
INDEX_MAP, KEPT_ROWS, TABLE_BITS = (tl.constexpr(WEIGHT.value + index) for index in (1, 2, 3))


@triton.jit
def load_unsigned(address, at, mask, BYTES: tl.constexpr):
    """The `at`-th unsigned integer of `BYTES` bytes after the byte pointer `address`."""
    if BYTES == 8:
        value = tl.load(address.to(tl.pointer_type(tl.uint64)) + at, mask, 0)
    elif BYTES == 4:
        value = tl.load(address.to(tl.pointer_type(tl.uint32)) + at, mask, 0)
    elif BYTES == 2:
        value = tl.load(address.to(tl.pointer_type(tl.uint16)) + at, mask, 0).to(tl.uint32)
    else:
        value = tl.load(address + at, mask, 0).to(tl.uint32)
    return value


@triton.jit
def load_unit(address, at, mask, BYTES: tl.constexpr, ALIGN: tl.constexpr):
    """Like `load_unsigned`, in several pieces if `address` is only a multiple of `ALIGN`."""
    if ALIGN >= BYTES:
        value = load_unsigned(address, at, mask, BYTES)
    else:
        value = load_unsigned(address, at * (BYTES // ALIGN), mask, ALIGN)
        if BYTES == 8:
            value = value.to(tl.uint64)
        for piece in tl.static_range(1, BYTES // ALIGN):
            part = load_unsigned(address, at * (BYTES // ALIGN) + piece, mask, ALIGN)
            value |= part.to(value.dtype) << (8 * ALIGN * piece)
    return value


@triton.jit
def load_scale_and_bias(address, mask, BITS: tl.constexpr, ALIGN: tl.constexpr):
    """Both are 0 where `mask` is off, which makes the row read as zeros."""
    if BITS == 8:
        pair = load_unit(address, 0, mask, 8, ALIGN)
        scale = pair.to(tl.uint32).to(tl.float32, bitcast=True)
        bias = (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    else:
        pair = load_unit(address, 0, mask, 4, ALIGN)
        scale = pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        bias = (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return scale, bias


@triton.jit
def unpack(unit, zero, FIRST: tl.constexpr, STRIDE: tl.constexpr, COUNT: tl.constexpr, BITS: tl.constexpr):
    """`COUNT` codes of each integer, from the `FIRST` on and `STRIDE` apart, as floats side by side.

    `zero` must be unknown to the compiler: one instruction can mask and merge, but with one constant only.
    """
    if COUNT > 1:
        codes = tl.interleave(
            unpack(unit, zero, FIRST, 2 * STRIDE, COUNT // 2, BITS),
            unpack(unit, zero, FIRST + STRIDE, 2 * STRIDE, COUNT // 2, BITS),
        )
    else:
        # Converting an integer is slow. Instead the code stays where it is, in the mantissa of the
        # float whose exponent gives its lowest bit the value 1; the leading 1 is then taken off.
        SHIFT: tl.constexpr = FIRST * BITS % 16
        half = (unit >> (FIRST * BITS - SHIFT)).to(tl.uint32)
        pattern = (half & (((1 << BITS) - 1) << SHIFT)) | (zero + ((127 + 23 - SHIFT) << 23))
        codes = pattern.to(tl.float32, bitcast=True) - (1 << (23 - SHIFT))
    return codes


@triton.jit
def for_each_code(per_lane, CODES: tl.constexpr):
    """Repeat each value `CODES` times, within its thread."""
    for _ in tl.static_range(2 if CODES == 4 else 3):
        per_lane = tl.interleave(per_lane, per_lane)
    return per_lane


@triton.jit
def _pool_rows(
    table, index_map, kept_rows, share, BITS: tl.constexpr, OPTIONS: tl.constexpr, TILE: tl.constexpr
):
    rows, dim, mode, padding, first_column, ids, per_sample_weights, start, end, target, live = share
    output, example, output_column = target
    first = output + example.to(tl.int64) * OPTIONS.row_stride + output_column
    ALIGN: tl.constexpr = OPTIONS.row_aligns[BITS // 4]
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
            if OPTIONS.skip_padding:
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
                if OPTIONS.has_max:
                    value += for_each_code(bias, CODES)
                    beats = (value > pooled[part]) | (value != value) | for_each_code(count == 0, CODES)
                    largest = tl.where(for_each_code(used, CODES) & beats, value, pooled[part])
                    updated += (tl.where(mode == MAX, largest, pooled[part] + value),)
                else:
                    updated += (pooled[part] + value,)
            pooled = updated
            if not OPTIONS.has_max:
                biases += bias
            count += used.to(tl.int32)

    for part in tl.static_range(tl.constexpr(TILE.parts)):
        total = pooled[part] + for_each_code(biases, CODES)
        if OPTIONS.has_mean:
            total /= for_each_code(tl.where(mode == MEAN, tl.maximum(count, 1), 1).to(tl.float32), CODES)
        columns = (units + part * LANES)[:, None] * CODES + tl.arange(0, CODES)[None, :]
        tl.store(first[:, None] + columns, total.reshape(THREADS, CODES), live[:, None] & (columns < dim))
    return tl.max(bad_position)


@triton.jit
def pool_packed(table, index_maps, places, feature, share, OPTIONS: tl.constexpr, TILE: tl.constexpr):
    """Pool a program's `share` of the bags. Returns the position of a bad id, or -1."""
    index_map = None if index_maps is None else index_maps + place(places, feature, INDEX_MAP)
    kept_rows = place(places, feature, KEPT_ROWS)
    bits = place(places, feature, TABLE_BITS)
    culprit = -1
    # Each bit width in use gets a loop of its own, in which shifts and masks are constants.
    for kind in tl.static_range(3):
        if OPTIONS.all_bits & (2 << kind):  # noqa: SIM102 - this one is decided at compile time
            if (2 << kind) == OPTIONS.all_bits or bits == (2 << kind):
                culprit = _pool_rows(table, index_map, kept_rows, share, 2 << kind, OPTIONS, TILE)
    return culprit


def row_alignments(
    geometry: Geometry, bits: tuple[int, ...], origin: int, starts: tuple[int, ...]
) -> tuple[int, ...]:
    """The widest access, in bytes, that suits every row and its scale: at 2, 4 and 8 bits."""
    alignments = {2: 4, 4: 4, 8: 8}
    for feature in geometry.features:
        table_bits = bits[feature.table]
        code_bytes = -(-feature.dim * table_bits // 8)
        alignments[table_bits] = math.gcd(alignments[table_bits], code_bytes, origin + starts[feature.table])
    return tuple(alignments.values())
