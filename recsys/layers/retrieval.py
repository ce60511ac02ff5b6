"""Each query's best items, from the forms in which users hold items and exclusions."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.jagged import JaggedBatch, OffsetsError, check_indices
from recsys.layers.adapters.quantized import QuantizedEmbeddingBag, QuantizedEmbeddingBagCollection
from recsys.ops.backends import retrieval_for
from recsys.ops.retrieval.softmax import check_beside, check_floats
from recsys.torch_private import never_compiled

Items = Tensor | QuantizedEmbeddingBag | QuantizedEmbeddingBagCollection
Exclusions = JaggedBatch | Tensor | Sequence[Sequence[int]] | Sequence[Tensor]


def _rows_of(items: Items) -> tuple[Tensor, int, int]:
    """And their dim and bits, which are 0 for floats."""
    if isinstance(items, QuantizedEmbeddingBag):
        rows, index_map, dim, bits = items.weight, items.index_map, items.embedding_dim, items.bits
    elif isinstance(items, QuantizedEmbeddingBagCollection):
        if len(items.specs) != 1:
            raise ValueError(f"items must be one table, but the collection has {list(items.bits)}")
        name, dim = items.specs[0].name, items.specs[0].embedding_dim
        rows, index_map, bits = items.table(name), items.index_map(name), items.bits[name]
    else:
        check_floats("items", items, 2)
        return items.detach(), items.shape[1], 0
    if index_map is not None:
        raise ValueError("items is a pruned table, which lacks some vectors; quantize it without keep")
    return rows, dim, bits


def _as_jagged(exclude: Exclusions, device: torch.device) -> JaggedBatch:
    if isinstance(exclude, Tensor):
        check_indices("exclude", exclude, dims=2)
        offsets = torch.arange(len(exclude) + 1, device=exclude.device) * exclude.shape[1]
        exclude = JaggedBatch(exclude.flatten(), offsets, num_features=1)
    elif not isinstance(exclude, JaggedBatch):
        try:
            lists = [row.tolist() if hasattr(row, "tolist") else row for row in exclude]
            # The type is inferred so that floats and masks are refused instead of converted.
            flat = list(chain.from_iterable(lists))
            check_indices(
                "each index", values := torch.tensor(flat, dtype=None if flat else torch.int64), dims=1
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"exclude must hold a list of item indices for each query: {error}") from None
        exclude = JaggedBatch(values, torch.tensor([0, *accumulate(map(len, lists))]), num_features=1)
    return exclude.to(device)


def _check_exclusions(exclude: JaggedBatch, num_items: int) -> None:
    values, offsets = exclude.values, exclude.offsets.cpu()
    end = int(offsets[-1])
    if (
        offsets[0]
        or (offsets.diff() < 0).any()
        or end > len(values)
        or (end < len(values) and not exclude.padded)
    ):
        raise OffsetsError(f"the offsets of exclude must rise from 0 to the {len(values)} indices given")
    if len(outside := values[:end][(values[:end] < -1) | (values[:end] >= num_items)]):
        raise IndexError(f"exclude: index {int(outside[0])} is outside the valid range [0, {num_items})")


@never_compiled
def top_k(queries: Tensor, items: Items, k: int, exclude: Exclusions | None = None) -> tuple[Tensor, Tensor]:
    """The `k` highest of each row of `queries @ items.T`, without storing that matrix. It has no gradient.

    Args:
        queries: `[Q, D]`.
        items: `[N, D]`, or a quantized layer with one such table.
        exclude: The indices that each query must not get: a list of lists, a `JaggedBatch` of one feature,
            or a `[Q, any]` tensor. An entry of -1 is padding.

    Returns:
        fp32 scores and int64 indices, both `[Q, k]`: best first, and the lower index first among equals.
        Where fewer than `k` items remain, the rest are `-inf` and -1.
    """
    check_floats("queries", queries, 2)
    rows, dim, bits = _rows_of(items)
    check_beside(queries, dim, items=rows)
    if isinstance(k, bool) or not hasattr(k, "__index__") or (k := operator.index(k)) < 1:
        raise ValueError(f"k must be a whole number of at least 1, got {k!r}")
    # A graph cannot wait for the checks. The kernels pass over bad exclusions, and put NaN scores first.
    may_wait = not (queries.is_cuda and torch.cuda.is_current_stream_capturing())
    excluded = None
    if exclude is not None:
        exclude = _as_jagged(exclude, queries.device)
        if (count := len(exclude.offsets) - 1) != len(queries) or exclude.num_features != 1:
            raise ValueError(
                f"exclude must be one list for each of the {len(queries)} queries, got {count} lists"
            )
        if may_wait:
            _check_exclusions(exclude, len(rows))
        excluded = exclude.values.contiguous(), exclude.offsets.contiguous()
    if len(queries) and len(rows):
        queries = queries.detach().to(torch.float64 if rows.dtype == torch.float64 else queries.dtype)
        with torch.autocast(queries.device.type, enabled=False):
            scores, indices = retrieval_for(queries).top_k(queries, rows, bits, min(k, len(rows)), excluded)
    else:
        scores = torch.empty(len(queries), 0, dtype=torch.float32, device=queries.device)
        indices = scores.long()
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    indices = indices.gather(1, order).masked_fill_(scores == -math.inf, -1)
    if may_wait and scores.isnan().any():
        query, place = scores.isnan().nonzero()[0].tolist()
        raise ValueError(
            f"the score of query {query} and item {int(indices[query, place])} is NaN; "
            "one of their vectors is not finite, or their product overflows"
        )
    if missing := k - scores.shape[1]:
        return F.pad(scores, (0, missing), value=-math.inf), F.pad(indices, (0, missing), value=-1)
    return scores, indices
