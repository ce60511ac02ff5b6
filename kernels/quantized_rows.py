"""Reading packed rows inside a kernel: codes, then scale and bias, as `recsys.ops.packing` writes them."""

import triton
import triton.language as tl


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
