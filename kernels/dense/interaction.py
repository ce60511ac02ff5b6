"""DLRM's interaction: the dot product of each pair of an example's vectors, and its gradient.

Vector 0 is a row of `bottom`, and the others lie side by side in a row of `pooled`. A row of `features` holds
the first `kept` vectors, then the products in the order of a lower triangle's rows, then zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.launch import on_grid


class Shape(NamedTuple):
    vectors: int
    dim: int
    kept: int
    width: int  # of `features`
    block: int  # vectors that a program holds
    columns: int  # of those, at a time


@triton.jit
def _cells(bottom, pooled, vectors, columns, SHAPE: tl.constexpr):
    """Where these `vectors` of this program's example lie, and which of those cells exist."""
    example = tl.program_id(0).to(tl.int64)
    others = pooled + (example * (SHAPE.vectors - 1) + vectors[:, None] - 1) * SHAPE.dim
    starts = tl.where(vectors[:, None] == 0, bottom + example * SHAPE.dim, others)
    return starts + columns[None, :], (vectors[:, None] < SHAPE.vectors) & (columns[None, :] < SHAPE.dim)


@triton.jit
def _pair(high, low, SHAPE: tl.constexpr):
    return SHAPE.kept * SHAPE.dim + high * (high - 1) // 2 + low


@triton.jit
def interact_kernel(bottom, pooled, features, SHAPE: tl.constexpr):
    """A program pairs one block of an example's vectors with those before them."""
    row = features + tl.program_id(0).to(tl.int64) * SHAPE.width
    block = tl.program_id(1) if SHAPE.vectors > SHAPE.block else 0
    vectors = block * SHAPE.block + tl.arange(0, SHAPE.block)
    for earlier in range(block + 1):
        others = earlier * SHAPE.block + tl.arange(0, SHAPE.block)
        dots = tl.zeros([vectors.shape[0], vectors.shape[0]], tl.float32)
        for first in range(0, SHAPE.dim, SHAPE.columns):
            columns = first + tl.arange(0, SHAPE.columns)
            cells, inside = _cells(bottom, pooled, vectors, columns, SHAPE)
            values = tl.load(cells, inside, 0.0)
            partners = values
            kept = inside & (vectors[:, None] < SHAPE.kept) & (earlier == 0)
            tl.store(row + vectors[:, None] * SHAPE.dim + columns[None, :], values, kept)
            if SHAPE.vectors > SHAPE.block:
                cells, inside = _cells(bottom, pooled, others, columns, SHAPE)
                partners = tl.load(cells, inside, 0.0)
            dots = tl.dot(values, partners.T, dots)
        below = (others[None, :] < vectors[:, None]) & (vectors[:, None] < SHAPE.vectors)
        tl.store(row + _pair(vectors[:, None], others[None, :], SHAPE), dots, below)
    spare = _pair(SHAPE.vectors, 0, SHAPE) + tl.arange(0, 16)
    tl.store(row + spare, 0.0, (spare < SHAPE.width) & (block == 0))


@triton.jit
def interact_backward_kernel(bottom, pooled, of_features, of_bottom, of_pooled, SHAPE: tl.constexpr):
    """A program finds the gradient of one block of an example's vectors."""
    row = of_features + tl.program_id(0).to(tl.int64) * SHAPE.width
    block = tl.program_id(1) if SHAPE.vectors > SHAPE.block else 0
    vectors = block * SHAPE.block + tl.arange(0, SHAPE.block)
    for first in range(0, SHAPE.dim, SHAPE.columns):
        columns = first + tl.arange(0, SHAPE.columns)
        total = tl.zeros([vectors.shape[0], columns.shape[0]], tl.float32)
        for partner in range(0, SHAPE.vectors, SHAPE.block):
            others = partner + tl.arange(0, SHAPE.block)
            high, low = (
                tl.maximum(vectors[:, None], others[None, :]),
                tl.minimum(vectors[:, None], others[None, :]),
            )
            of_dots = tl.load(row + _pair(high, low, SHAPE), (low < high) & (high < SHAPE.vectors), 0.0)
            cells, inside = _cells(bottom, pooled, others, columns, SHAPE)
            total = tl.dot(of_dots, tl.load(cells, inside, 0.0), total)
        targets, exists = _cells(of_bottom, of_pooled, vectors, columns, SHAPE)
        kept = tl.load(
            row + vectors[:, None] * SHAPE.dim + columns[None, :],
            exists & (vectors[:, None] < SHAPE.kept),
            0.0,
        )
        tl.store(targets, total.to(kept.dtype) + kept, exists)


def interact(
    kernel: triton.JITFunction,
    bottom: Tensor,
    pooled: Tensor,
    features: Tensor,
    *gradients: Tensor,
    kept: int,
) -> None:
    """Launch one of these kernels. All tensors are contiguous, and `features` has under 16 spare columns."""
    batch, dim = bottom.shape
    vectors = 1 + pooled.shape[1] // dim
    block, columns, warps = tiles.for_interaction(vectors, dim, backward=bool(gradients))
    shape = Shape(vectors, dim, kept, features.shape[1], block, columns)
    on_grid(kernel, batch, -(-vectors // block))(
        bottom, pooled, features, *gradients, shape, num_warps=warps, num_stages=1
    )
