"""Retrieval in plain PyTorch, on a few queries at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from recsys.kernels.common.arguments import compute_dtype
from recsys.ops.embedding.packing import unpack
from recsys.ops.faults import bad_target

# With fewer, a product spends its time on reading the items.
_LEAST_QUERIES = 32
_MOST_RANKED_ITEMS = 2**15


def _chunks(queries: Tensor, items: Tensor, bias: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Runs of queries and their scores, which fit a CPU's cache or keep a GPU busy. All share one buffer."""
    step = max((2**25 if items.is_cuda else 2**20) // len(items), _LEAST_QUERIES)
    buffer = queries.new_empty(min(step, len(queries)), len(items))
    for first in range(0, len(queries), step):
        rows = slice(first, first + step)
        scores = torch.mm(queries[rows], items.T, out=buffer[: len(queries[rows])])
        yield rows, scores if bias is None else scores.add_(bias)


def _exp_(values: Tensor) -> Tensor:
    """On a CPU this takes two thirds of the time of `exp_`."""
    return values.mul_(math.log2(math.e)).exp2_()


def _add_gradient(sums: Tensor, errors: Tensor, factors: Tensor, queries: Tensor) -> None:
    """The items' gradient is in the first columns of `sums`, and the bias's in the last."""
    sums[:, :-1].addmm_(errors.T, queries * factors[:, None])
    sums[:, -1].addmv_(errors.T, factors)


def softmax_results(queries: Tensor, items: Tensor, to_queries: bool, to_items: bool) -> list[Tensor]:
    """Room for the losses, the logs of the denominators, and the gradients of the losses' sum."""
    count, dim = queries.shape
    shapes = (count,), (count,), (count * to_queries, dim), (items.shape[0] * to_items, dim + 1)
    return [queries.new_empty(shape, dtype=compute_dtype(queries.dtype)) for shape in shapes]


def softmax_forward(
    queries: Tensor, items: Tensor, targets: Tensor, bias: Tensor | None, to_queries: bool, to_items: bool
) -> list[Tensor]:
    if (outside := (targets < 0) | (targets >= len(items))).any():
        first = int(outside.nonzero()[0])
        raise bad_target(first, int(targets[first]), len(items))
    losses, log_totals, of_queries, sums = results = softmax_results(queries, items, to_queries, to_items)
    queries, items, targets = queries.to(losses.dtype), items.to(losses.dtype), targets.long()[:, None]
    sums.zero_()
    for rows, logits in _chunks(queries, items, bias):
        highest = logits.amax(1, keepdim=True)
        chosen = logits.sub_(highest).gather(1, targets[rows])
        totals = _exp_(logits).sum(1, keepdim=True)
        losses[rows, None], log_totals[rows, None] = totals.log() - chosen, totals.log() + highest
        errors = logits.scatter_add_(1, targets[rows], -totals)  # still to be divided by `totals`
        if to_queries:
            torch.mm(errors, items, out=of_queries[rows]).div_(totals)  # Autocast leaves `out=` alone.
        if to_items:
            _add_gradient(sums, errors, 1 / totals[:, 0], queries[rows])
    return results


def softmax_backward(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    log_totals: Tensor,
    sums: Tensor,
    gradient: Tensor,
    to_bias: bool,
) -> list[Tensor]:
    """The gradients of the items and the bias. After a sum or a mean, forward has already found them."""
    factor = gradient[0] if len(gradient) else 0
    if (gradient != factor).any():
        queries, items, targets = queries.to(sums.dtype), items.to(sums.dtype), targets.long()[:, None]
        sums, factor = torch.zeros_like(sums), 1
        for rows, logits in _chunks(queries, items, bias):
            shares = _exp_(logits.sub_(log_totals[rows, None]))
            errors = shares.scatter_add_(1, targets[rows], torch.full_like(shares[:, :1], -1))
            _add_gradient(sums, errors, gradient[rows], queries[rows])
    return [sums[:, :-1] * factor, sums[: len(sums) * to_bias, -1] * factor]


def _best(scores: Tensor, k: int) -> Tensor:
    """The places of each row's `k` highest scores, in rising order. `topk` alone would break ties anyhow."""
    values, places = scores.topk(min(k + 1, scores.shape[1]))
    if scores.shape[1] > k:
        tied = (values[:, k - 1] == values[:, k]) & (values[:, k] > -math.inf)
        places[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return places[:, :k].sort().values


def top_k(
    queries: Tensor, items: Tensor, bits: int, k: int, excluded: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """At most `k` scores and indices for each query, in the order of the indices. NaN counts as highest."""
    queries = queries.to(compute_dtype(queries.dtype))
    scores, indices = queries[:, :0], queries[:, :0].long()
    if excluded is not None:
        values, offsets = excluded
        bounds = offsets.tolist()
        owners = torch.repeat_interleave(offsets.diff())
    for first in range(0, len(items), _MOST_RANKED_ITEMS):
        block = items[first : first + _MOST_RANKED_ITEMS]
        block = (unpack(block, queries.shape[1], bits) if bits else block).to(queries.dtype)
        found = []
        for rows, chunk in _chunks(queries, block):
            if excluded is not None:
                span = slice(bounds[rows.start], bounds[rows.start + len(chunk)])
                columns = values[span] - first
                inside = (columns >= 0) & (columns < len(block))
                chunk[owners[span][inside] - rows.start, columns[inside]] = -math.inf
            places = _best(chunk, k)
            merged = torch.cat([scores[rows], chunk.gather(1, places)], 1)
            kept = _best(merged, k)
            found.append(
                (merged.gather(1, kept), torch.cat([indices[rows], places + first], 1).gather(1, kept))
            )
        scores, indices = map(torch.cat, zip(*found, strict=True))
    return scores.float(), indices
