"""Matrix products that finish a layer's elementwise work while the result is still in registers.

All matrices are contiguous and `[batch, width]`, or `[outputs, inputs]` for weights, and all widths are
multiples of 16. Forward kernels take `left @ weight.T`, and backward ones `left @ weight`. Those leave each
tile's column sums in `sums`, which add up to a bias's gradient in a fixed order. Matrices come as tensor
descriptors, which read zeros and write nothing past the edges.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common import tiles
from ..common.launch import on_grid
from ..common.rounding import mix


@triton.jit
def _place(width, TILE: tl.constexpr, FROM_THE_END: tl.constexpr = False):
    """The first row and column of this program's tile, and its columns.

    A kernel between two that go forward finds the last rows in the cache, and leaves the first there.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0) if FROM_THE_END else tl.program_id(0)
    # Neighbouring programs share their rows of `left`, and the weight stays in the cache anyway.
    across = tl.cdiv(width, TILE.columns)
    row, column = tile // across * TILE.rows, tile % across * TILE.columns
    return row, column, column + tl.arange(0, TILE.columns)[None, :]


@triton.jit
def _product(left, weight, row, column, depth, BACKWARD: tl.constexpr, TILE: tl.constexpr):
    product = tl.zeros([tl.constexpr(TILE.rows), tl.constexpr(TILE.columns)], tl.float32)
    for first in range(0, depth, TILE.depth):
        right = weight.load([first, column]) if BACKWARD else weight.load([column, first]).T
        product = tl.dot(left.load([row, first]), right, product)
    return product


@triton.jit
def _store_sums(sums, stride, values, row, columns, width):
    at = (row // values.shape[0]).to(tl.int64) * stride + columns
    tl.store(sums + at, tl.sum(values.to(tl.float32), 0, keep_dims=True), columns < width)


@triton.jit
def linear_kernel(
    left, weight, output, bias, outputs, key, threshold, scale, width, depth, TILE: tl.constexpr
):
    """Linear, ReLU and, given the `key` of the first row, dropout."""
    row, column, columns = _place(width, TILE)
    values = _product(left, weight, row, column, depth, False, TILE)
    values = tl.maximum(values + tl.load(bias + columns, columns < outputs, 0.0), 0.0, tl.PropagateNan.ALL)
    if key is not None:
        row_keys = tl.load(key) + row + tl.arange(0, TILE.rows)[:, None]
        draws = mix(mix(row_keys.to(tl.uint32)) + columns.to(tl.uint32))
        values *= tl.where(draws.to(tl.int64) >= threshold, scale, 0.0)
    output.store([row, column], values.to(output.dtype))


@triton.jit
def linear_backward_kernel(
    left, weight, output, activation, sums, stride, scale, width, depth, TILE: tl.constexpr
):
    """Back through the dropout and ReLU that gave `activation`: it is positive where both let a value pass.

    With no `weight`, `left` is the gradient of `activation` itself.
    """
    row, column, columns = _place(width, TILE)
    if weight is None:
        gradient = left.load([row, column])
    else:
        gradient = _product(left, weight, row, column, depth, True, TILE)
    gradient = (gradient * scale).to(output.dtype)
    gradient = tl.where(activation.load([row, column]) > 0, gradient, tl.zeros_like(gradient))
    output.store([row, column], gradient)
    _store_sums(sums, stride, gradient, row, columns, width)


@triton.jit
def cross_kernel(
    left, weight, output, projected, first, previous, bias, outputs, width, depth, TILE: tl.constexpr
):
    """`output = first * projected + previous`. In the first layer, `previous` is None."""
    row, column, columns = _place(width, TILE, True)
    factor = _product(left, weight, row, column, depth, False, TILE)
    factor = (factor + tl.load(bias + columns, columns < outputs, 0.0)).to(output.dtype)
    origin = first.load([row, column])
    addend = origin if previous is None else previous.load([row, column])
    projected.store([row, column], factor)
    output.store([row, column], tl.fma(origin, factor, addend))


@triton.jit
def cross_backward_kernel(
    left, weight, of_output, of_projected, first, later, sums, stride, width, depth, TILE: tl.constexpr
):
    """The gradients of a cross layer's output and projection. `later` is that of the next layer's output."""
    row, column, columns = _place(width, TILE, True)
    gradient = _product(left, weight, row, column, depth, True, TILE).to(left.dtype)
    origin = first.load([row, column])
    if later is not None:
        gradient += later.load([row, column])
    of_output.store([row, column], gradient)
    gradient *= origin
    of_projected.store([row, column], gradient)
    _store_sums(sums, stride, gradient, row, columns, width)


@triton.jit(do_not_specialize=["batch"])
def cross_input_kernel(
    left, weight, output, of_outputs, projections, batch, width, depth, TILE: tl.constexpr
):
    """The gradient of the first layer's input, which every layer multiplies by its projection."""
    row, column, columns = _place(width, TILE, True)
    # By pointers: Triton 3.6 cannot launch with a tuple of descriptors.
    rows = tl.arange(0, TILE.rows)[:, None]
    start, cells, inside = (
        row.to(tl.int64) * width,
        rows * width + columns,
        (rows < batch - row) & (columns < width),
    )
    for layer in tl.static_range(len(projections)):
        gradient = tl.load(of_outputs[layer] + start + cells, inside, 0.0)
        if layer == 0:
            total = gradient
        total = tl.fma(gradient, tl.load(projections[layer] + start + cells, inside, 0.0), total)
    output.store(
        [row, column], total + _product(left, weight, row, column, depth, True, TILE).to(total.dtype)
    )


def multiply(kernel: Any, left: Tensor, weight: Tensor | None, matrices: Sequence[Any], *others: Any) -> None:
    """Launch one of these kernels. Its `matrices` are as large as the product, or None."""
    (batch, width), depth = matrices[0].shape, left.shape[1]
    kind = kernel.__name__.removesuffix("_kernel")
    tile = tiles.for_product(kind, batch, width, 0 if weight is None else depth)
    block, describe = [tile.rows, tile.columns], TensorDescriptor.from_tensor
    if weight is None:
        factors = [describe(left, block), None]
    else:
        of_weight = [tile.columns, tile.depth] if kind in ("linear", "cross") else [tile.depth, tile.columns]
        factors = [describe(left, [tile.rows, tile.depth]), describe(weight, of_weight)]
    described = [None if matrix is None else describe(matrix, block) for matrix in matrices]
    on_grid(kernel, -(-batch // tile.rows) * -(-width // tile.columns))(
        *factors, *described, *others, width, depth, tile,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
