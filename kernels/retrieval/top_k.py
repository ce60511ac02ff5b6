"""The exact top k, from the maxima of runs of items.

A group is 32 neighbouring items, a span is 32 groups, and so on. The best k of each level lie within the best
k of the level above, also if ties go to the lower index. So one product leaves only the maxima of groups and
spans, selection descends through them, and the items of k groups are scored again.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.launch import launch
from ..embedding.quantized_pool import load_scale_and_bias
from .softmax import dot, vectors

# The product rounds otherwise than the final scores do, so a few more groups than k are scored again.
SPARE = 2
# One program holds all that a selection chooses from.
MOST_K, WIDEST_TOP = 1024 - SPARE, 2**14
# For all queries that run together.
MOST_MAXIMA = 2**26


@triton.jit
def _items(
    items, rows, column, DIM: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, ALIGN: tl.constexpr
):
    """All `rows` must exist. `BITS` is 0 for floats."""
    exist = tl.full(rows.shape, True, tl.int1)
    if BITS:
        CODES: tl.constexpr = (DIM * BITS + 7) // 8
        ROW: tl.constexpr = CODES + (8 if BITS == 8 else 4)
        codes = vectors(items, rows, exist, column * BITS // 8, ROW, WIDTH * BITS // 8)
        if BITS < 8:
            codes = tl.interleave(codes & 15, codes >> 4)
        if BITS < 4:
            codes = tl.interleave(codes & 3, codes >> 2)
        # Past the codes come finite numbers, which meet zeros in the query.
        scale, bias = load_scale_and_bias(items + rows.to(tl.int64) * ROW + CODES, exist, BITS, ALIGN)
        values = codes.to(tl.float32) * scale[:, None] + bias[:, None]
    else:
        values = vectors(items, rows, exist, column, DIM, WIDTH)
    return values


@triton.jit
def _highest(values, HALVINGS: tl.constexpr):
    """Over the last axis. `tl.max` would pass over a NaN."""
    for _ in tl.static_range(HALVINGS):
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2))
        values = tl.maximum(even, odd, tl.PropagateNan.ALL)
    return values.reshape(values.shape[0], values.shape[1])


@triton.jit(do_not_specialize=["num_values", "num_items", "spans"])
def exclude_kernel(values, offsets, masks, num_values: tl.int64, num_items, spans):
    """Sets a bit for each excluded item. The last one also stands for the rest of its group."""
    query = tl.program_id(0).to(tl.int64)
    start = tl.maximum(tl.load(offsets + query).to(tl.int64), 0)
    end = tl.minimum(tl.load(offsets + query + 1).to(tl.int64), num_values)
    for first in range(start, end, 128):
        at = first + tl.arange(0, 128).to(tl.int64)
        item = tl.load(values + at, at < end, -1)
        bits = tl.where(item == num_items - 1, -1, 1) << (item & 31).to(tl.int32)
        tl.atomic_or(
            masks + query * spans * 32 + (item >> 5), bits, (item >= 0) & (item < num_items), "relaxed"
        )


@triton.jit(do_not_specialize=["count", "num_items", "spans"])
def maxima_kernel(
    queries, items, masks, of_groups, of_spans, count, num_items, spans,
    DIM: tl.constexpr, BITS: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one span for some queries, four groups at a time."""
    DEPTH: tl.constexpr = TILE.depth
    blocks = tl.cdiv(count, TILE.rows)
    span, rows = tl.program_id(0) // blocks, tl.program_id(0) % blocks * TILE.rows + tl.arange(0, TILE.rows)
    # A thread gets the product's columns 8i + 2t and 8i + 2t + 1. In this order those are one whole group.
    columns = tl.arange(0, 128)
    order = columns // 2 % 4 * 32 + columns // 8 * 2 + columns % 2
    inside, starts = rows < count, rows.to(tl.int64) * spans
    held = vectors(queries, rows, inside, 0, DIM, DEPTH)
    highest = tl.full([rows.shape[0], 4], -float("inf"), tl.float32)
    for first in range(span * 32, span * 32 + 32, 4):
        chosen = tl.minimum(first * 32 + order, num_items - 1)
        scores = tl.zeros([rows.shape[0], 128], tl.float32)
        if DEPTH >= DIM:
            scores = dot(held, _items(items, chosen, 0, DIM, DEPTH, BITS, ALIGN).to(held.dtype).T, scores)
        else:
            for column in range(0, DIM, DEPTH):
                block = _items(items, chosen, column, DIM, DEPTH, BITS, ALIGN).to(held.dtype)
                scores = dot(vectors(queries, rows, inside, column, DIM, DEPTH), block.T, scores)
        scores = scores.reshape(rows.shape[0], 16, 4, 2).permute(0, 2, 1, 3).reshape(rows.shape[0], 4, 32)
        groups = first + tl.arange(0, 4)[None, :]
        at = starts[:, None] * 32 + groups
        if masks is not None:
            is_out = (
                tl.load(masks + at, inside[:, None], 0)[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
            )
            scores = tl.where(is_out != 0, -float("inf"), scores)
        maxima = tl.where(groups * 32 < num_items, _highest(scores, 5), -float("inf"))
        tl.store(of_groups + at, maxima, inside[:, None])
        highest = tl.maximum(highest, maxima, tl.PropagateNan.ALL)
    tl.store(of_spans + starts[:, None] + span, _highest(highest[:, None, :], 2), inside[:, None])


@triton.jit(do_not_specialize=["stride", "width", "num_parents", "k"])
def select_kernel(values, parents, indices, scores, stride, width, num_parents, k, BLOCK: tl.constexpr):
    """The `k` highest of the children of `parents`, or of all `width` values, in the order of their indices.

    With `scores`, which gets their values, `values` holds those children only.
    """
    query, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index, exists = at, at < width
    if parents is not None:
        index = tl.load(parents + query * num_parents + at // 32, at // 32 < num_parents, 0) * 32 + at % 32
        exists = (at // 32 < num_parents) & (index < width)
    value = tl.load(values + query * stride + (index if scores is None else at), exists, 0.0)
    # Unsigned keys in the order of the values. Both zeros are equal, and NaN is the highest.
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    key = tl.where(value != value, -1, bits ^ ((bits >> 31) | -(2**31)))
    key = tl.where(exists, key, 0).to(tl.uint32, bitcast=True)
    kth, bit = tl.full([], 0, tl.uint32), tl.full([], 2**31, tl.uint32)
    for _ in range(32):
        kth = tl.where(tl.sum((key >= (kth | bit)).to(tl.int32)) >= k, kth | bit, kth)
        bit >>= 1
    is_above, is_tied = (key > kth).to(tl.int32), (key == kth).to(tl.int32)
    room, counts = k - tl.sum(is_above), tl.cumsum(is_above << 16 | is_tied, 0)
    above, tied = counts >> 16, counts & 0xFFFF
    place, is_kept = (
        query * k + above + tl.minimum(tied, room) - 1,
        (key > kth) | ((key == kth) & (tied <= room)),
    )
    tl.store(indices + place, index, is_kept)
    if scores is not None:
        tl.store(scores + place, value, is_kept)


@triton.jit(do_not_specialize=["count", "num_items", "spans", "num_groups"])
def score_kernel(
    queries, items, masks, groups, scores, count, num_items, spans, num_groups,
    DIM: tl.constexpr, BITS: tl.constexpr, ALIGN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program scores one group in fp32. The queries pass through the items together, to share the cache."""
    query, members = (tl.program_id(0) % count).to(tl.int64), tl.arange(0, 32)
    at = query * num_groups + tl.program_id(0) // count
    group = tl.load(groups + at)
    rows, total = tl.minimum(group * 32 + members, num_items - 1), tl.zeros([32], tl.float32)
    for column in range(0, DIM, WIDTH):
        columns = column + tl.arange(0, WIDTH)[None, :]
        factors = tl.load(queries + query * DIM + columns, columns < DIM, 0.0).to(tl.float32)
        total += tl.sum(_items(items, rows, column, DIM, WIDTH, BITS, ALIGN).to(tl.float32) * factors, 1)
    if masks is not None:
        total = tl.where(
            (tl.load(masks + query * spans * 32 + group) >> members) & 1 != 0, -float("inf"), total
        )
    tl.store(scores + at * 32 + members, total)


def _select(
    values: Tensor, width: int, parents: Tensor | None, indices: Tensor, scores: Tensor | None
) -> None:
    num_parents = 0 if parents is None else parents.shape[1]
    block = max(tiles.power_of_two(32 * num_parents or width), 512)
    sizes = values.shape[1], width, num_parents, indices.shape[1]
    launch(
        select_kernel,
        min(block // 512, 32),
        len(values),
        (values, parents, indices, scores),
        *sizes,
        BLOCK=block,
    )


def _search(
    queries: Tensor,
    items: Tensor,
    bits: int,
    excluded: tuple[Tensor, Tensor] | None,
    scores: Tensor,
    indices: Tensor,
) -> None:
    (count, dim), num_items, spans = queries.shape, len(items), -(-len(items) // 1024)
    masks, sizes = None, (count, num_items, spans)
    if excluded is not None:
        masks = scores.new_zeros(count, spans * 32, dtype=torch.int32)
        launch(exclude_kernel, 4, count, (*excluded, masks), len(excluded[0]), num_items, spans)
    # Of a packed row's scale and bias.
    align = math.gcd(items.shape[1], items.data_ptr(), 8 if bits == 8 else 4) if bits else 0
    form, tile = {"DIM": dim, "BITS": bits, "ALIGN": align}, tiles.for_maxima(count, dim, queries.itemsize)
    levels = [scores.new_empty(count, spans * 32), scores.new_empty(count, spans)]
    maxima_kernel[(-(-count // tile.rows) * spans,)](
        queries, items, masks, *levels, *sizes, **form, TILE=tile,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
    while levels[-1].shape[1] > WIDEST_TOP:
        levels.append(F.max_pool1d(levels[-1], 32, ceil_mode=True))
    best = None
    for level in range(len(levels), 0, -1):
        parents, width = best, -(-num_items // 32**level)
        best = scores.new_empty(count, min(scores.shape[1] + SPARE, width), dtype=torch.int32)
        _select(levels.pop(), width, parents, best, None)
    assert best is not None
    again, columns = scores.new_empty(count, best.shape[1] * 32), min(max(tiles.power_of_two(dim), 16), 128)
    tensors = queries, items, masks, best, again
    launch(score_kernel, 2, best.numel(), tensors, *sizes, best.shape[1], **form, WIDTH=columns)
    _select(again, num_items, best, indices, scores)


def top_k(
    queries: Tensor, items: Tensor, bits: int, k: int, excluded: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """All tensors are contiguous. The queries are fp32, or have the type of the items."""
    scores, indices = (
        queries.new_empty(len(queries), k, dtype=dtype) for dtype in (torch.float32, torch.int64)
    )
    step = max(MOST_MAXIMA // tiles.power_of_two(max(len(items) // 32, 32 * k)), 1)
    for first in range(0, len(queries), step):
        rows, lists = slice(first, first + step), excluded and (excluded[0], excluded[1][first:])
        _search(queries[rows], items, bits, lists, scores[rows], indices[rows])
    return scores, indices
