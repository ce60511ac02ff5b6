"""DLRM for rows that share a context, with the context's part of the top MLP's first layer worked out once.

That layer is linear in the vectors and in their dot products. The shared vectors, and the products of two of
them, add a constant. The product of a shared vector and a row's own is linear in the latter, so it folds into
that one's weights. Each row is left with its own vectors and the products among them.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from recsys.models import DLRM

FEWEST_ROWS = 48  # That repay the folding.


class FoldedDLRM:
    """For a tower in evaluation mode, whose top MLP has a layer."""

    @torch.no_grad()
    def __init__(self, tower: DLRM) -> None:
        first, *rest = tower.top
        self._tower, self._bias, self._rest = tower, cast(Tensor, first.bias), nn.Sequential(*rest)
        count, dim, pairs = tower.num_sparse + 1, tower.embedding_dim, len(tower.pairs)
        weights = cast(Tensor, first.weight).T
        of_vectors, of_pairs = (weights.new_zeros(count * width, weights.shape[1]) for width in (dim, count))
        of_vectors[: len(weights) - pairs], of_pairs[tower.pairs] = weights[:-pairs], weights[-pairs:]
        self._of_vectors = of_vectors.view(count, dim, -1)
        # [vectors, vectors, hidden], symmetric and with zeros on the diagonal.
        self._of_pairs = (lower := of_pairs.view(count, count, -1)) + lower.transpose(0, 1)

    def __call__(self, dense: Tensor, pooled: Tensor, is_shared: Sequence[bool]) -> Tensor:
        """`[rows, outputs]`. `is_shared` tells, for each feature, if all rows have the same vector."""
        tower, rows = self._tower, len(dense)
        same_bottom = bool((dense.numpy() == dense.numpy()[0]).all())
        bottom, vectors = (
            tower.bottom(dense[:1] if same_bottom else dense),
            pooled.view(rows, tower.num_sparse, -1),
        )
        mask = torch.tensor([same_bottom, *is_shared])
        places = (~mask).nonzero()[:, 0]
        own = (
            vectors[:, places - 1]
            if same_bottom
            else torch.cat([bottom[:, None], vectors[:, places[1:] - 1]], 1)
        )
        shared = torch.cat([bottom[:1], vectors[0]]) * mask[:, None]
        bias = self._bias + shared.flatten() @ self._of_vectors.flatten(0, 1)
        bias += (shared @ shared.T).flatten() @ self._of_pairs.flatten(0, 1) / 2
        of_pairs, (first, second) = self._of_pairs[places], torch.tril_indices(len(places), len(places), -1)
        folded = self._of_vectors[places] + shared.T @ of_pairs
        dots = (own @ own.mT).flatten(1).index_select(1, first * len(places) + second)
        weights = torch.cat([folded.flatten(0, 1), of_pairs[first, places[second]]])
        hidden = self._rest(torch.addmm(bias, torch.cat([own.flatten(1), dots], 1), weights))
        return linear(hidden, tower.head.weight, tower.head.bias)
