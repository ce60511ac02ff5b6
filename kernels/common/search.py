"""Searching a sorted array with a whole program."""

import triton
import triton.language as tl


@triton.jit
def first_greater(array, low, high, value, PROBES: tl.constexpr, SPACING: tl.constexpr = 1):
    """The first index in `[low, high)` whose entry exceeds the scalar `value`, else `high`.

    Entries lie `SPACING` apart.
    Many probes per round keep the chain of dependent loads short. Stays in range on unsorted input.
    """
    low = low.to(tl.int64)
    high = high.to(tl.int64)
    while low < high:
        stride = (high - low + PROBES - 1) // PROBES
        probe = low + (tl.arange(0, PROBES) + 1) * stride - 1
        inside = probe < high
        passed = tl.sum((inside & (tl.load(array + probe * SPACING, inside, 0) <= value)).to(tl.int32))
        low += passed * stride
        high = tl.minimum(high, low + stride - 1)
    return low.to(tl.int32)
