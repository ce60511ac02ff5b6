"""DLRM for rows that share a context, with the context's part of the top MLP's first layer worked out once.

That layer is linear in the vectors and in their dot products. The shared vectors, and the products of two of
them, add a constant. The product of a shared vector and one that varies is linear in the latter, so it folds
into that one's weights. Each row is left with the varying vectors and the products among them.

The small steps are NumPy's, whose calls cost a fraction of torch's.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from recsys.models import DLRM

FEWEST_ROWS = 48  # That repay the folding.


class _Parts(NamedTuple):
    """The first layer's weights, sorted by whether what they multiply is shared."""

    shared: np.ndarray  # places among all vectors
    varying_features: np.ndarray  # places among the pooled ones
    of_shared: np.ndarray  # [shared * dim + shared * shared, hidden]
    of_varying: np.ndarray  # [varying, dim, hidden]
    of_mixed: np.ndarray  # [varying, shared, hidden]
    of_varying_pairs: np.ndarray  # [pairs, hidden]


class FoldedDLRM:
    """For a tower on the CPU and in evaluation mode, whose top MLP has a layer."""

    def __init__(self, tower: DLRM) -> None:
        first, _, _, *rest = tower.top  # Past its ReLU and its dropout.
        weights, self._bias = (weight.detach().numpy().T for weight in first.parameters())
        self._tower, self._rest = tower, nn.Sequential(*rest)
        count, dim, pairs = tower.num_sparse + 1, tower.embedding_dim, tower.pairs.numpy()
        of_vectors, of_pairs = (np.zeros((count * width, len(self._bias)), "f4") for width in (dim, count))
        of_vectors[: len(weights) - len(pairs)], of_pairs[pairs] = np.split(weights, [-len(pairs)])
        by_vector, lower = of_vectors.reshape(count, dim, -1), of_pairs.reshape(count, count, -1)
        self._parts_for = lru_cache(maxsize=8)(partial(_parts, by_vector, lower + lower.swapaxes(0, 1)))

    @np.errstate(all="ignore")  # As in torch, an overflow shows in the result alone.
    def __call__(self, dense: Tensor, pooled: Tensor, is_shared: Sequence[bool]) -> Tensor:
        """`[rows, outputs]`. A feature that `is_shared` is read from the first row of `pooled` alone."""
        tower, rows, numbers = self._tower, len(dense), dense.numpy()
        same_bottom = bool((numbers == numbers[0]).all())
        bottom = tower.bottom(dense[:1] if same_bottom else dense).detach().numpy()
        vectors = pooled.numpy().reshape(rows, tower.num_sparse, -1)
        parts = self._parts_for((same_bottom, *is_shared))
        varying = vectors.take(parts.varying_features, axis=1)
        varying = varying if same_bottom else np.concatenate([bottom[:, None], varying], 1)
        shared = np.concatenate([bottom[:1], vectors[0]])[parts.shared]
        constant = (
            np.concatenate([shared.ravel(), (shared @ shared.T).ravel()]) @ parts.of_shared + self._bias
        )
        folded = (parts.of_varying + shared.T @ parts.of_mixed).reshape(-1, len(constant))
        dots = [np.einsum("rod,rd->ro", varying[:, :at], varying[:, at]) for at in range(1, varying.shape[1])]
        # The constant is the weight of one more input, which spares a pass over the hidden layer.
        inputs = np.concatenate([varying.reshape(rows, -1), *dots, np.ones((rows, 1), "f4")], 1)
        weights = np.concatenate([folded, parts.of_varying_pairs, constant[None]])
        hidden = torch.mm(torch.from_numpy(inputs), torch.from_numpy(weights)).relu_()
        return linear(self._rest(hidden), tower.head.weight, tower.head.bias)


def _parts(of_vectors: np.ndarray, of_pairs: np.ndarray, is_shared: tuple[bool, ...]) -> _Parts:
    """The bottom's vector comes first. `of_pairs` is symmetric, with zeros on its diagonal."""
    shared, varying = np.flatnonzero(is_shared), np.flatnonzero(~np.array(is_shared))
    hidden = of_pairs.shape[2]
    later, earlier = (varying[places] for places in np.tril_indices(len(varying), -1))
    of_shared = np.concatenate(
        [part.reshape(-1, hidden) for part in (of_vectors[shared], of_pairs[np.ix_(shared, shared)] / 2)]
    )
    of_mixed = of_pairs[np.ix_(varying, shared)]
    return _Parts(
        shared, varying[varying > 0] - 1, of_shared, of_vectors[varying], of_mixed, of_pairs[later, earlier]
    )
