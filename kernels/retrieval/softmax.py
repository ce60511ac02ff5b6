"""The softmax loss over all items, in two sweeps that store no logits and use no atomic adds.

Forward, a program holds some queries and sums the items by their probabilities, as attention would. Backward,
it holds some items and sums the queries. Where too few programs would result, several share a sweep. Each
sums one slice of the columns, and where vectors have several, each slice's program finds the logits anew.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common import tiles
from ..common.arguments import BAD_TARGET_REPORT
from ..common.faults import report
from ..common.launch import Launcher, forms, launch

BAD_TARGET, LOG2_E = tl.constexpr(BAD_TARGET_REPORT), tl.constexpr(math.log2(math.e))
LEAST_SORTED_LOGITS = 2**31  # So many repay sorting the queries.


class Scales(NamedTuple):
    """`exp(logit - x)` is `exp2((logit * before - shift) * after)`, where `shift` is `x * before`."""

    before: float
    after: float
    weights: float  # the factor that keeps small ones within the range of the vectors' type


# The first saves an instruction for each logit. The others stay exact for large logits.
_SCALES = {
    torch.bfloat16: Scales(LOG2_E.value, 1.0, 1.0),
    torch.float16: Scales(1.0, LOG2_E.value, 2.0**14),
    torch.float32: Scales(1.0, LOG2_E.value, 1.0),
}


@triton.jit
def dot(left, right, total):
    return tl.dot(left, right, total, input_precision="tf32x3" if left.dtype == tl.float32 else None)


@triton.jit
def cells(rows, inside, column, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Where `WIDTH` columns of these `rows` lie, and which of them exist."""
    columns = column + tl.arange(0, WIDTH)[None, :]
    return rows.to(tl.int64)[:, None] * DIM + columns, inside[:, None] & (columns < DIM)


@triton.jit
def vectors(matrix, rows, inside, column, DIM: tl.constexpr, WIDTH: tl.constexpr):
    at, exists = cells(rows, inside, column, DIM, WIDTH)
    return tl.load(matrix + at, exists, 0.0)


@triton.jit
def _place(held, swept, share, DIM: tl.constexpr, TILE: tl.constexpr):
    """This program's first row and column, which of the sharers it is, and the rows that it sweeps."""
    blocks, slices = tl.cdiv(held, TILE.rows), (DIM + TILE.depth - 1) // TILE.depth
    rest = tl.program_id(0) // blocks
    start = rest // slices * share
    row, column = tl.program_id(0) % blocks * TILE.rows, rest % slices * TILE.depth
    return row, column, (rest // slices).to(tl.int64), start, start + tl.minimum(share, swept - start)


@triton.jit
def _logits(left, right, held, block, row, first, DIM: tl.constexpr, TILE: tl.constexpr):
    """`held` and `block` are this program's slices of `left` from `row` on and `right` from `first` on."""
    logits = tl.zeros([held.shape[0], block.shape[0]], tl.float32)
    if TILE.depth >= DIM:
        logits = dot(held, block.T, logits)
    else:
        for column in tl.range(0, DIM, TILE.depth, num_stages=1):
            logits = dot(left.load([row, column]), right.load([first, column]).T, logits)
    return logits


@triton.jit(do_not_specialize=["count", "num_items"])
def target_kernel(
    queries, items, targets, bias, checked, chosen, flag, mailbox, count, num_items,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Leaves each target's logit in `chosen`. A bad target is -1 in `checked`."""
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    target = tl.load(targets + rows, rows < count, 0)
    is_bad = (target < 0) | (target >= num_items)
    culprit = tl.min(tl.where(is_bad, rows, count))
    if culprit < count:
        report(flag, mailbox, BAD_TARGET, 0, culprit, tl.load(targets + culprit), num_items, 0)
    used = (rows < count) & ~is_bad
    logits = tl.zeros([16], tl.float32) if bias is None else tl.load(bias + target, used, 0.0)
    for column in range(0, DIM, WIDTH):
        query = vectors(queries, rows, used, column, DIM, WIDTH).to(tl.float32)
        logits += tl.sum(query * vectors(items, target, used, column, DIM, WIDTH).to(tl.float32), 1)
    tl.store(chosen + rows, logits, rows < count)
    tl.store(checked + rows, tl.where(is_bad, -1, target), rows < count)


@triton.jit
def _sum_items(
    queries, items, bias, sums, held, shift, total, summed, row, column, start, end,
    CAREFUL: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """Only a careful sweep raises `shift` to the running maximum, and may end within a block."""
    # Eight sums for each query, as its threads hold them. Joining them in every step would take shuffles.
    parts = tl.zeros([held.shape[0], 8], tl.float32)
    for first in range(start, end, TILE.columns):
        block = items.load([first, column])
        logits = _logits(queries, items, held, block, row, first, DIM, TILE)
        if bias is not None:
            # A plain sum would become the product's start, and hold it up.
            logits = tl.fma(logits, 1.0, bias.load([first])[None, :])
        if CAREFUL:
            logits = tl.where(tl.arange(0, TILE.columns)[None, :] < end - first, logits, -float("inf"))
            higher = tl.maximum(shift, tl.max(logits, 1) * SCALES.before)
            fade = tl.exp2((shift - higher) * SCALES.after)
            shift, total, parts, summed = higher, total * fade, parts * fade[:, None], summed * fade[:, None]
        weights = tl.exp2((logits * SCALES.before - shift[:, None]) * SCALES.after)
        parts += tl.sum(weights.reshape(held.shape[0], block.shape[0] // 8, 8), 1)
        if sums is not None:
            summed = dot((weights * SCALES.weights).to(block.dtype), block, summed)
    return shift, total + tl.sum(parts, 1), summed


@triton.jit(do_not_specialize=["count", "num_items", "share"])
def softmax_kernel(
    chosen, shifts, totals, sums, queries, items, bias, count, num_items, share,
    DIM: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """Logits are shifted by the target's, which saves finding their maximum, unless they overflow."""
    row, column, sharer, start, end = _place(count, num_items, share, DIM, TILE)
    rows, held = row + tl.arange(0, TILE.rows), queries.load([row, column])
    shift = tl.maximum(tl.load(chosen + rows, rows < count, 2.0**27) * SCALES.before, -(2.0**27))
    total, summed = tl.zeros_like(shift), tl.zeros(held.shape, tl.float32)
    if held.dtype != tl.float16:  # which would overflow often
        whole = end // TILE.columns * TILE.columns
        shift, total, summed = _sum_items(
            queries, items, bias, sums, held, shift, total, summed, row, column, start, whole,
            False, DIM, TILE, SCALES,
        )  # fmt: skip
        fits = tl.min(tl.where(total < 2.0**90, 1, 0)) > 0
        start, total, summed = (
            tl.where(fits, whole, start),
            tl.where(fits, total, 0),
            tl.where(fits, summed, 0),
        )
    shift, total, summed = _sum_items(
        queries, items, bias, sums, held, shift, total, summed, row, column, start, end,
        True, DIM, TILE, SCALES,
    )  # fmt: skip
    tl.store(shifts + sharer * count + rows, shift, (rows < count) & (column == 0))
    tl.store(totals + sharer * count + rows, total, (rows < count) & (column == 0))
    if sums is not None:
        at, exists = cells(sharer * count + rows, rows < count, column, DIM, TILE.depth)
        tl.store(sums + at, summed * (1 / SCALES.weights), exists)


@triton.jit(do_not_specialize=["count", "sharers"])
def loss_kernel(
    items, checked, chosen, shifts, totals, sums, losses, log_totals, of_queries, count, sharers,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """Adds up the sharers' parts. Padding, and a query with a bad target, get no loss and no gradient."""
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    target = tl.load(checked + rows, rows < count, -1)
    used, highest, total = target >= 0, tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    for sharer in range(sharers):
        highest = tl.maximum(highest, tl.load(shifts + sharer * count + rows, used, 0.0))
    for sharer in range(sharers):
        fade = tl.exp2((tl.load(shifts + sharer * count + rows, used, 0.0) - highest) * SCALES.after)
        total += tl.load(totals + sharer * count + rows, used, 1.0) * fade
    log_total = tl.log2(total) * (1 / SCALES.after)
    loss = (highest - tl.load(chosen + rows, used, 0.0) * SCALES.before + log_total) * (1 / SCALES.before)
    tl.store(losses + rows, tl.where(~used | (loss < 0), 0.0, loss), rows < count)
    tl.store(log_totals + rows, tl.where(used, highest + log_total, float("inf")))
    if sums is not None:
        for column in range(0, DIM, WIDTH):
            summed = tl.zeros([16, WIDTH], tl.float32)
            for sharer in range(sharers):
                fade = tl.exp2((tl.load(shifts + sharer * count + rows, used, 0.0) - highest) * SCALES.after)
                summed += vectors(sums, sharer * count + rows, used, column, DIM, WIDTH) * fade[:, None]
            at, exists = cells(rows, rows < count, column, DIM, WIDTH)
            gradient = summed / total[:, None] - vectors(items, target, used, column, DIM, WIDTH)
            tl.store(of_queries + at, gradient, exists)


@triton.jit
def _sum_queries(
    items, queries, shifts, checked, gradient, addend, of_bias, held, total, summed, row, column, first,
    DIM: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """Adds one block. Without `checked`, it has none of the held targets, and `shifts` hold its gradient."""
    block = queries.load([first, column])
    logits = _logits(items, queries, held, block, row, first, DIM, TILE)
    if addend is not None:
        logits = tl.fma(logits, 1.0, addend)
    # Together they share one wait, and before the product they would take too many registers.
    shift = shifts.load([first])
    if checked is not None:
        target, factor = checked.load([first]), gradient.load([first])
    weights = tl.exp2((logits * SCALES.before - shift[None, :]) * SCALES.after)
    if checked is not None:
        is_target = target[None, :] == row + tl.arange(0, TILE.rows)[:, None]
        weights = tl.where(is_target, weights - 1, weights) * factor[None, :]
    if of_bias is not None:
        total += tl.sum(weights, 1)
    return total, dot((weights * SCALES.weights).to(block.dtype), block, summed)


@triton.jit(do_not_specialize=["num_items", "count", "share"])
def softmax_backward_kernel(
    of_items, of_bias, spans, bias, items, queries, checked, log_totals, gradient, folded,
    num_items, count, share, DIM: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """`folded` and `spans` are None, or from `_by_target`."""
    row, column, sharer, start, end = _place(num_items, count, share, DIM, TILE)
    rows, held = row + tl.arange(0, TILE.rows), items.load([row, column])
    addend = None if bias is None else tl.load(bias + rows, rows < num_items, 0.0)[:, None]
    total, summed = tl.zeros([held.shape[0]], tl.float32), tl.zeros(held.shape, tl.float32)
    low, high = start, end
    if spans is not None:
        low = tl.minimum(tl.maximum(tl.load(spans + row // TILE.rows * 2), start), end - 1)
        high = tl.minimum(tl.maximum(tl.load(spans + row // TILE.rows * 2 + 1), low + 1), end)
        low -= low % TILE.columns
    tl.assume(low < high)  # For a loop that may not run, ptxas waits after each matrix instruction.
    for first in range(low, high, TILE.columns):
        total, summed = _sum_queries(
            items, queries, log_totals, checked, gradient, addend, of_bias, held, total, summed,
            row, column, first, DIM, TILE, SCALES,
        )  # fmt: skip
    if spans is not None:
        done = tl.cdiv(high - low, TILE.columns) * TILE.columns
        for at in range(start, end - done, TILE.columns):
            total, summed = _sum_queries(
                items, queries, folded, None, None, addend, of_bias, held, total, summed,
                row, column, tl.where(at < low, at, at + done), DIM, TILE, SCALES,
            )  # fmt: skip
    at, exists = cells(sharer * num_items + rows, rows < num_items, column, DIM, TILE.depth)
    tl.store(of_items + at, summed * (1 / SCALES.weights), exists)
    if of_bias is not None:
        tl.store(of_bias + sharer * num_items + rows, total, (rows < num_items) & (column == 0))


@lru_cache(1024)
def _sharing(programs: int, steps: int, resident: int) -> tuple[int, int]:
    """How many share a sweep, and the steps of each. Starting and ending a program costs about eight."""
    slots = tiles.MULTIPROCESSORS * resident

    def cost(sharers: int) -> int:
        return -(-programs * sharers // slots) * (-(-steps // sharers) + 8)

    share = -(-steps // min(range(1, 2 + min(4 * slots // programs, steps // 4)), key=cost))
    return -(-steps // share), share


def _describe(tensor: Tensor, *block: int) -> TensorDescriptor:
    """A descriptor reads zeros past the edges, and needs aligned rows."""
    padding = -tensor.shape[1] % (16 // tensor.itemsize) if tensor.dim() == 2 else 0
    if padding or tensor.data_ptr() % 16:
        tensor = F.pad(tensor, (0, padding))
    return TensorDescriptor(tensor, list(tensor.shape), [*tensor.shape[1:], 1], list(block))


@cache
def _launcher(kernel: Any, tile: tiles.Product, dim: int, dtype: torch.dtype, *_: object) -> Launcher:
    options = tile.warps, tile.registers or 0, tile.stages
    return Launcher(kernel, *options, DIM=dim, TILE=tile, SCALES=_SCALES[dtype])


def _plan(kernel: Any, held: Tensor, swept: Tensor, tile: tiles.Product, resident: int) -> tuple[int, Any]:
    """The number of sharers, and a function that takes the kernel's other arguments."""
    (count, dim), length = held.shape, swept.shape[0]
    programs = -(-count // tile.rows) * -(-dim // tile.depth)
    sharers, steps = _sharing(programs, -(-length // tile.columns), resident)

    def run(tensors: tuple[Tensor | None, ...], *beside_swept: Tensor | None) -> None:
        described = [_describe(held, tile.rows, tile.depth), _describe(swept, tile.columns, tile.depth)]
        described += [None if vector is None else _describe(vector, tile.columns) for vector in beside_swept]
        launcher = _launcher(kernel, tile, dim, held.dtype, held.device, forms(*tensors, *beside_swept))
        launcher.launch(programs * sharers, tensors, *described, count, length, steps * tile.columns)

    return sharers, run


def forward(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    results: list[Tensor],
    faults: tuple[Tensor, Tensor],
) -> None:
    """All tensors are contiguous, and there is a query."""
    (count, dim), (losses, log_totals, of_queries, checked) = queries.shape, results
    blocks, shape = len(log_totals) // 16, {"DIM": dim, "WIDTH": min(tiles.power_of_two(dim), 128)}
    chosen = torch.empty_like(losses)
    tensors = queries, items, targets, bias, checked, chosen, *faults
    launch(target_kernel, 4, blocks, tensors, count, len(items), **shape)
    sharers, run = _plan(softmax_kernel, queries, items, *tiles.for_softmax(dim, items.itemsize))
    sums = losses.new_empty(sharers, count, dim) if len(of_queries) else None
    parts = losses.new_empty(sharers, count), losses.new_empty(sharers, count), sums
    run((chosen, *parts), bias)
    summed = items, checked, chosen, *parts, losses, log_totals, of_queries
    launch(loss_kernel, 4, blocks, summed, count, sharers, **shape, SCALES=_SCALES[items.dtype])


def _by_target(
    queries: Tensor, checked: Tensor, log_totals: Tensor, gradient: Tensor, num_items: int, rows: int
) -> tuple[Tensor, list[Tensor | None], Tensor]:
    """Sort the queries, so that those whose targets are among a program's `rows` items form a short span.

    The others need no comparison, and their gradient is folded into their shift, unless one is negative.
    """
    checked, order = checked.sort(stable=True)
    gradient, log_totals, padding = gradient[order], log_totals[order], (0, len(log_totals) - len(order))
    shifts = (F.pad(shift, padding, value=math.inf) for shift in (log_totals, log_totals - gradient.log2()))
    edges = torch.arange(0, num_items + rows, rows, dtype=checked.dtype, device=checked.device)
    edges, can_fold = torch.searchsorted(checked, edges, out_int32=True), gradient.amin() >= 0
    spans = torch.stack([edges[:-1] * can_fold, edges[1:].where(can_fold, len(order))], 1)
    return queries.index_select(0, order), [checked, next(shifts), gradient, next(shifts)], spans


def backward(
    queries: Tensor,
    items: Tensor,
    bias: Tensor | None,
    kept: tuple[Tensor, Tensor],
    gradient: Tensor,
    to_bias: bool,
) -> list[Tensor]:
    """The gradients of the items and the bias. With fp16 vectors, `gradient` must lie within ±1."""
    is_sorted = len(queries) * len(items) >= LEAST_SORTED_LOGITS and items.dtype == torch.bfloat16
    tile, resident = tiles.for_softmax(items.shape[1], items.itemsize, is_sorted)
    beside, spans = [*kept, gradient, None], None
    if is_sorted:
        queries, beside, spans = _by_target(queries, *kept, gradient, len(items), tile.rows)
    sharers, run = _plan(softmax_backward_kernel, items, queries, tile, resident)
    parts = gradient.new_empty(sharers, *items.shape), gradient.new_empty(sharers, len(items) * to_bias)
    run((parts[0], parts[1] if to_bias else None, spans, bias), *beside)
    return [part.sum(0) if sharers > 1 and part.numel() else part[0] for part in parts]
