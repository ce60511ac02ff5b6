"""Target attention over jagged lists, and its gradient. `ops/dense/attention.py` gives the formula.

All keys of a list share its query, so that is folded into the weights: one product scores a block of keys.
A program holds one slice of the columns. Where vectors have several, each slice's program scores them anew.
Backward scores the keys again, rather than storing a hidden layer for each.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import launch
from ..common.tiles import power_of_two

# Each sums the weights' gradients over every so many lists, which fixes the order of all sums.
MOST_BACKWARD_PROGRAMS = 1024
_OPERANDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Shape(NamedTuple):
    dim: int
    hidden: int
    keys: int  # that a program holds at a time
    columns: int  # of those
    slices: int  # of so many columns
    units: int  # `hidden`, padded


@triton.jit
def _dot(left, right, total, OPERAND: tl.constexpr):
    if tl.float32 == OPERAND:
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left.to(OPERAND), right.to(OPERAND), total)


@triton.jit
def _place(SHAPE: tl.constexpr):
    """This program's number among those of its slice, its columns, and whether the slice is the first."""
    slice_index = tl.program_id(0) % SHAPE.slices
    columns = slice_index * SHAPE.columns + tl.arange(0, SHAPE.columns)
    return (tl.program_id(0) // SHAPE.slices).to(tl.int64), columns, slice_index == 0


@triton.jit
def _row(matrix, row, columns, WIDTH: tl.constexpr):
    return tl.load(matrix + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _cells(rows, end, columns, SHAPE: tl.constexpr):
    """Where these cells of a matrix of vectors lie, and which of them exist."""
    return rows[:, None] * SHAPE.dim + columns[None, :], (rows[:, None] < end) & (
        columns[None, :] < SHAPE.dim
    )


@triton.jit
def _block(matrix, rows, end, columns, SHAPE: tl.constexpr):
    cells, inside = _cells(rows, end, columns, SHAPE)
    return tl.load(matrix + cells, inside, 0.0).to(tl.float32)


@triton.jit
def _weights(weights, which, columns, SHAPE: tl.constexpr):
    return _block(
        weights + which * SHAPE.hidden * SHAPE.dim, tl.arange(0, SHAPE.units), SHAPE.hidden, columns, SHAPE
    )


@triton.jit
def _folded(weights, query, example, columns, SHAPE: tl.constexpr):
    query_row = _row(query, example, columns, SHAPE.dim)
    return _weights(weights, 0, columns, SHAPE) + _weights(weights, 1, columns, SHAPE) * query_row[None, :]


@triton.jit
def _span(offsets, first, last, num_keys):
    """Bad offsets never lead outside the keys."""
    start, end = tl.load(offsets + first).to(tl.int64), tl.load(offsets + last).to(tl.int64)
    return tl.maximum(start, 0), tl.minimum(end, num_keys)


@triton.jit
def _hidden(
    key_tile,
    folded,
    shift,
    keys,
    rows,
    end,
    weights,
    query,
    example,
    SHAPE: tl.constexpr,
    OPERAND: tl.constexpr,
):
    """The hidden layer of these `rows` of keys. `key_tile` and `folded` are this program's slices."""
    total = tl.zeros([rows.shape[0], shift.shape[0]], tl.float32)
    if SHAPE.slices == 1:
        total = _dot(key_tile, folded.T, total, OPERAND)
    else:
        for first in tl.range(0, SHAPE.dim, SHAPE.columns, num_stages=1):
            columns = first + tl.arange(0, SHAPE.columns)
            block = _block(keys, rows, end, columns, SHAPE)
            total = _dot(block, _folded(weights, query, example, columns, SHAPE).T, total, OPERAND)
    return tl.maximum(total + shift[None, :], 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["num_keys", "batch"])
def attend_kernel(
    query,
    keys,
    offsets,
    bias,
    weights,
    head,
    output,
    log_totals,
    num_keys: tl.int64,
    batch: tl.int64,
    SHAPE: tl.constexpr,
    OPERAND: tl.constexpr,
):
    """A program takes one list, and rescales its sums whenever it meets a higher score."""
    example, columns, leads = _place(SHAPE)
    units = tl.arange(0, SHAPE.units)
    start, end = _span(offsets, example, example + 1, num_keys)
    folded = _folded(weights, query, example, columns, SHAPE)
    shift, scorer = _row(bias, example, units, SHAPE.hidden), _row(head, 0, units, SHAPE.hidden)
    highest, total, summed = -float("inf"), 0.0, tl.zeros([columns.shape[0]], tl.float32)
    for first in tl.range(start, end, SHAPE.keys, num_stages=1):
        rows = first + tl.arange(0, SHAPE.keys).to(tl.int64)
        key_tile = _block(keys, rows, end, columns, SHAPE)
        hidden = _hidden(key_tile, folded, shift, keys, rows, end, weights, query, example, SHAPE, OPERAND)
        scores = tl.where(rows < end, tl.sum(hidden * scorer[None, :], 1), -float("inf"))
        higher = tl.maximum(highest, tl.max(scores))
        shares, fade = tl.exp(scores - higher), tl.exp(highest - higher)
        highest, total = higher, total * fade + tl.sum(shares)
        summed = summed * fade + tl.sum(shares[:, None] * key_tile, 0)
    total = tl.where(start < end, total, 1.0)
    tl.store(output + example * SHAPE.dim + columns, summed / total, columns < SHAPE.dim)
    tl.store(log_totals + example, highest + tl.log(total), leads)


@triton.jit(do_not_specialize=["num_keys", "batch"])
def attend_backward_kernel(
    query,
    keys,
    offsets,
    bias,
    weights,
    head,
    output,
    log_totals,
    of_output,
    of_query,
    of_keys,
    of_bias,
    sums,
    num_keys: tl.int64,
    batch: tl.int64,
    SHAPE: tl.constexpr,
    OPERAND: tl.constexpr,
):
    """A program takes every so many lists. Its row of `sums` is its part of the parameters' gradients."""
    program, columns, leads = _place(SHAPE)
    programs, units = tl.num_programs(0) // SHAPE.slices, tl.arange(0, SHAPE.units)
    scorer = _row(head, 0, units, SHAPE.hidden)
    of_key_weights = tl.zeros([units.shape[0], columns.shape[0]], tl.float32)
    of_product_weights, of_head = tl.zeros_like(of_key_weights), tl.zeros_like(scorer)
    for at in range(program, batch, programs):
        example = tl.cast(at, tl.int64)
        start, end = _span(offsets, example, example + 1, num_keys)
        folded = _folded(weights, query, example, columns, SHAPE)
        shift, log_total = _row(bias, example, units, SHAPE.hidden), tl.load(log_totals + example)
        gradient, result = (
            _row(of_output, example, columns, SHAPE.dim),
            _row(output, example, columns, SHAPE.dim),
        )
        of_folded, of_shift = tl.zeros_like(folded), tl.zeros_like(shift)
        for first in tl.range(start, end, SHAPE.keys, num_stages=1):
            rows = first + tl.arange(0, SHAPE.keys).to(tl.int64)
            key_tile = _block(keys, rows, end, columns, SHAPE)
            hidden = _hidden(
                key_tile, folded, shift, keys, rows, end, weights, query, example, SHAPE, OPERAND
            )
            shares = tl.exp(
                tl.where(rows < end, tl.sum(hidden * scorer[None, :], 1) - log_total, -float("inf"))
            )
            # A higher score pulls the output towards that key.
            if SHAPE.slices == 1:
                pulls = tl.sum((key_tile - result[None, :]) * gradient[None, :], 1)
            else:
                pulls = tl.zeros_like(shares)
                for column in tl.range(0, SHAPE.dim, SHAPE.columns, num_stages=1):
                    others = column + tl.arange(0, SHAPE.columns)
                    away = (
                        _block(keys, rows, end, others, SHAPE)
                        - _row(output, example, others, SHAPE.dim)[None, :]
                    )
                    pulls += tl.sum(away * _row(of_output, example, others, SHAPE.dim)[None, :], 1)
            of_scores = (shares * pulls)[:, None]
            of_hidden = tl.where(hidden > 0, of_scores * scorer[None, :], 0.0)
            of_head += tl.sum(of_scores * hidden, 0)
            of_shift += tl.sum(of_hidden, 0)
            of_folded = _dot(of_hidden.T, key_tile, of_folded, OPERAND)
            cells, inside = _cells(rows, end, columns, SHAPE)
            tl.store(
                of_keys + cells, _dot(of_hidden, folded, shares[:, None] * gradient[None, :], OPERAND), inside
            )
        of_key_weights += of_folded
        of_product_weights += of_folded * _row(query, example, columns, SHAPE.dim)[None, :]
        through_product = tl.sum(of_folded * _weights(weights, 1, columns, SHAPE), 0)
        tl.store(of_query + example * SHAPE.dim + columns, through_product, columns < SHAPE.dim)
        tl.store(of_bias + example * SHAPE.hidden + units, of_shift, (units < SHAPE.hidden) & leads)

    size = SHAPE.hidden * SHAPE.dim
    row = sums + program * (2 * size + SHAPE.hidden)
    weight_cells, exists = _cells(units, SHAPE.hidden, columns, SHAPE)
    tl.store(row + weight_cells, of_key_weights, exists)
    tl.store(row + size + weight_cells, of_product_weights, exists)
    tl.store(row + 2 * size + units, of_head, (units < SHAPE.hidden) & leads)

    used_from, used_to = _span(offsets, 0, batch, num_keys)
    for spare in range(program * SHAPE.keys, num_keys, programs * SHAPE.keys):
        places = spare + tl.arange(0, SHAPE.keys).to(tl.int64)
        room, within = _cells(places, num_keys, columns, SHAPE)
        tl.store(of_keys + room, 0.0, within & ((places < used_from) | (places >= used_to))[:, None])


@cache
def _tile(dim: int, hidden: int, backward: bool) -> tuple[Shape, int]:
    """And the warps."""
    units = max(power_of_two(hidden), 16)
    columns = min(max(power_of_two(dim), 16), 128, 4096 // units)
    shape = Shape(dim, hidden, 32, columns, -(-dim // columns), units)
    return shape, max(columns * units // (512 if backward else 1024), 1)


def _launch(kernel: Any, programs: int, operand: torch.dtype, *tensors: Tensor) -> None:
    query, keys, _, bias = tensors[:4]
    shape, warps = _tile(query.shape[1], bias.shape[1], kernel is attend_backward_kernel)
    sizes = keys.shape[0], query.shape[0]
    launch(kernel, warps, programs * shape.slices, tensors, *sizes, SHAPE=shape, OPERAND=_OPERANDS[operand])


def forward(operand: torch.dtype, *tensors: Tensor) -> None:
    """`tensors` are the kernel's, all contiguous. Products round their factors to `operand`."""
    _launch(attend_kernel, len(tensors[0]), operand, *tensors)


def backward(operand: torch.dtype, *tensors: Tensor) -> None:
    """Likewise, but the last tensor gets the sum of the rows of `sums`."""
    programs = min(max(len(tensors[0]), 1), MOST_BACKWARD_PROGRAMS)
    sums = tensors[-1].new_empty(programs, len(tensors[-1]))
    _launch(attend_backward_kernel, programs, operand, *tensors[:-1], sums)
    torch.sum(sums, 0, out=tensors[-1])
