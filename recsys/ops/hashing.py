"""Random numbers keyed on a position, and stochastic rounding with them: bit for bit as in the kernels."""

from typing import TypeVar

import torch
from torch import Tensor

LOW_32_BITS = 2**32 - 1
_Integers = TypeVar("_Integers", int, Tensor)


def mix(x: _Integers) -> _Integers:
    """Mix the low 32 bits. The multipliers, from Hash Prospector, are below 2**31: int64 never overflows."""
    x = x & LOW_32_BITS
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_32_BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & LOW_32_BITS
    return x ^ (x >> 15)


def uniform_noise(seed: int, step: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Numbers in [0, 1) that depend on nothing but the int64 arguments, which broadcast."""
    bits = mix(mix(seed) ^ step)
    bits = mix(mix(bits ^ rows) ^ columns)
    return (bits >> 8).float() / 2**24


def round_stochastic(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 to one of its two 16-bit neighbours, so that the expected result is `values`."""
    # `lowest` is the biased fp32 exponent below which the spacing stops shrinking.
    mantissa, lowest = (7, 8) if dtype == torch.bfloat16 else (10, 113)
    exponent = ((values.view(torch.int32) >> 23) & 0xFF).clamp_(min=lowest) - mantissa
    spacing = (exponent << 23).view(torch.float32)
    steps = values / spacing
    below = steps.floor()
    return ((below + (noise < steps - below)) * spacing).to(dtype)
