"""The integer hash behind random numbers that are keyed on a position instead of drawn from a stream."""

from typing import TypeVar

from torch import Tensor

LOW_32_BITS = 2**32 - 1
_Integers = TypeVar("_Integers", int, Tensor)


def mix(x: _Integers) -> _Integers:
    """Mix the low 32 bits. The multipliers, from Hash Prospector, are below 2**31: int64 never overflows."""
    x = x & LOW_32_BITS
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_32_BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & LOW_32_BITS
    return x ^ (x >> 15)
