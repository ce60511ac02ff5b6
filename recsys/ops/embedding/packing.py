"""Row-wise quantization, byte for byte as `torch.ops.quantized.embedding_bag_*_prepack` does it.

A packed row is its codes, the first in the lowest bits, then a scale and a bias: fp32 at 8 bits, and fp16
at 4 and 2. A value is `code * scale + bias`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BIT_WIDTHS = (8, 4, 2)
# The share of a row's range that each start of the range search cuts off either end.
_SEARCH_STARTS = {8: (0.0,), 4: (0.0, 0.03, 0.07, 0.12), 2: (0.0, 0.1, 0.2, 0.3)}
_SEARCH_STEPS = 3


class _Coded(NamedTuple):
    """All in fp32, holding exactly what will be stored."""

    codes: Tensor  # [rows, dim]
    scale: Tensor  # [rows, 1]
    bias: Tensor


def check_bits(name: str, bits: int) -> None:
    if not isinstance(bits, int) or bits not in BIT_WIDTHS:
        raise ValueError(f"table {name!r}: bits must be 8, 4 or 2, got {bits!r}")


def code_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8)


def row_bytes(dim: int, bits: int) -> int:
    return code_bytes(dim, bits) + 2 * _scale_dtype(bits).itemsize


def row_chunks(weight: Tensor) -> Iterator[slice]:
    """Runs of rows that fit a CPU's cache, or that keep a GPU busy."""
    step = max((2**24 if weight.is_cuda else 2**18) // weight.shape[1], 1)
    return (slice(first, first + step) for first in range(0, len(weight), step))


@torch.no_grad()
def pack(
    name: str, weight: Tensor, bits: int, *, search_range: bool = False, keep: Tensor | None = None
) -> Tensor:
    """The rows of the table `name`, or those that the mask `keep` marks, as uint8 `[rows, row_bytes]`."""
    check_bits(name, bits)
    rows, dim = weight.shape
    kept = rows if keep is None else int(keep.sum())
    packed = weight.new_empty((kept, row_bytes(dim, bits)), dtype=torch.uint8)
    done = 0
    for chunk in row_chunks(weight):
        values = (weight[chunk] if keep is None else weight[chunk][keep[chunk]]).float()
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        coded = _encode(values, low, high, bits)
        unfit = ~(coded.scale.isfinite() & coded.bias.isfinite())
        if unfit.any():
            at = int(unfit.nonzero()[0, 0])
            row = chunk.start + (at if keep is None else int(keep[chunk].nonzero()[at]))
            raise _unfit_row(name, row, values[at], bits)
        if search_range:
            coded = _search(values, low, high, coded, bits)
        packed[done : done + len(values)] = _to_bytes(coded, bits)
        done += len(values)
    return packed


def unpack(packed: Tensor, dim: int, bits: int) -> Tensor:
    """The fp32 `[rows, dim]` values of packed rows. It uses only ops that `torch.export` can save."""
    size = code_bytes(dim, bits)
    codes = packed[:, :size]
    if bits < 8:
        parts = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        codes = torch.stack(parts, dim=2).flatten(1)[:, :dim]
    # A copy, since a view as floats needs aligned memory.
    pair = packed[:, size:].clone(memory_format=torch.contiguous_format).view(_scale_dtype(bits)).float()
    return codes.float() * pair[:, :1] + pair[:, 1:]


def index_map_of(keep: Tensor) -> Tensor:
    """For each id its row among the kept ones, or -1."""
    return keep.cumsum(0, dtype=torch.int32).sub_(1).masked_fill_(~keep, -1)


def _scale_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


def _encode(values: Tensor, low: Tensor, high: Tensor, bits: int) -> _Coded:
    # A tensor: with a Python number on either side, torch may divide through a reciprocal.
    levels = torch.full_like(low, 2**bits - 1)
    if bits == 8:
        bias, scale, inverse = low, (high - low) / levels, levels / (high - low + 1e-8)
    else:
        bias = low.half().float()
        scale = ((high - bias) / levels).half().float()
        scale = scale.masked_fill(scale == 0, 1)
        inverse = torch.ones_like(scale) / scale
    return _Coded((values - bias).mul_(inverse).round_().clamp_(0, 2**bits - 1), scale, bias)


def _search(values: Tensor, low: Tensor, high: Tensor, best: _Coded, bits: int) -> _Coded:
    """From a few clipped ranges, alternate rounding and a least-squares fit; each row keeps its best."""

    def error_of(coded: _Coded) -> Tensor:
        return (coded.codes * coded.scale).add_(coded.bias).sub_(values).square_().sum(1, keepdim=True)

    least, mean = error_of(best), values.mean(1, keepdim=True)
    for cut in _SEARCH_STARTS[bits]:
        coded = _encode(values, low + cut * (high - low), high - cut * (high - low), bits)
        for _ in range(_SEARCH_STEPS):
            middle = coded.codes.mean(1, keepdim=True)
            spread = coded.codes - middle
            slope = (spread * (values - mean)).sum(1, keepdim=True) / spread.square().sum(1, keepdim=True)
            coded = _encode(values, mean - slope * middle, mean + slope * (2**bits - 1 - middle), bits)
            error = error_of(coded)
            better = error < least  # never so for the NaN of a constant row
            least = error.where(better, least)
            best = _Coded(*(new.where(better, old) for new, old in zip(coded, best, strict=True)))
    return best


def _to_bytes(coded: _Coded, bits: int) -> Tensor:
    codes, per_byte = coded.codes.to(torch.uint8), 8 // bits
    if per_byte > 1:
        parts = F.pad(codes, (0, -codes.shape[1] % per_byte))
        codes = parts[:, ::per_byte].clone()
        for part in range(1, per_byte):
            codes |= parts[:, part::per_byte] << (part * bits)
    pair = torch.cat([coded.scale, coded.bias], dim=1).to(_scale_dtype(bits))
    return torch.cat([codes, pair.view(torch.uint8)], dim=1)


def _unfit_row(name: str, row: int, values: Tensor, bits: int) -> ValueError:
    if not values.isfinite().all():
        cause = f"holds {values[~values.isfinite()][0].item()}, which cannot be quantized"
    else:
        cause = f"spans {values.min().item():g} to {values.max().item():g}, too much for "
        cause += "an fp32 scale" if bits == 8 else f"the fp16 scale and bias of {bits} bits; use 8 bits"
    return ValueError(f"table {name!r}: row {row} {cause}")
