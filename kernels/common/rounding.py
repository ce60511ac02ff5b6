"""Explicit rounding to a table's type. `recsys.ops.hashing` gives the same bits in PyTorch."""

import triton
import triton.language as tl


@triton.jit
def round_nearest(value, DTYPE: tl.constexpr):
    if tl.bfloat16 == DTYPE:
        # By hand, because the interpreter's conversion truncates.
        value = value.to(tl.float32)
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = value.to(DTYPE)
    return rounded


@triton.jit
def mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def uniform_noise(seed, step, row, column):
    """A number in [0, 1) that depends on nothing but the arguments."""
    bits = mix(mix(seed.to(tl.uint32)) ^ step.to(tl.uint32))
    bits = mix(mix(bits ^ row.to(tl.uint32)) ^ column.to(tl.uint32))
    return (bits >> 8).to(tl.float32) * (1.0 / 16777216)


@triton.jit
def round_stochastic(value, noise, DTYPE: tl.constexpr):
    """Round fp32 to one of its two 16-bit neighbours, so that the expected result is `value`."""
    MANTISSA: tl.constexpr = 7 if tl.bfloat16 == DTYPE else 10
    # Biased fp32 exponent below which the spacing stops shrinking.
    LOWEST: tl.constexpr = 8 if tl.bfloat16 == DTYPE else 113
    exponent = tl.maximum((value.to(tl.int32, bitcast=True) >> 23) & 0xFF, LOWEST) - MANTISSA
    spacing = (exponent << 23).to(tl.float32, bitcast=True)
    steps = value * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    below = tl.floor(steps)
    return (tl.where(noise < steps - below, below + 1, below) * spacing).to(DTYPE)
