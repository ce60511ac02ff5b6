"""The dense tower of DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recsys.models.mlp import LogitHead, mlp
from recsys.models.tower import Tower


class DLRM(Tower):
    """Bottom MLP, dot interaction and top MLP.

    Args:
        num_dense: Dense features. With none, a learned vector stands in for the bottom MLP's output.
        num_sparse: Pooled vectors per example.
        embedding_dim: The width of every pooled vector, and of the bottom MLP's output.
        bottom_mlp: Hidden widths of the bottom MLP.
        top_mlp: Hidden widths of the top MLP.
        dropout: Applied after each hidden layer of the top MLP.
        concat_vectors: Give the top MLP the pooled vectors too, and not only their dot products.
    """

    pairs: Tensor

    def __init__(
        self,
        *,
        num_dense: int,
        num_sparse: int,
        embedding_dim: int,
        bottom_mlp: Sequence[int],
        top_mlp: Sequence[int],
        dropout: float = 0.0,
        concat_vectors: bool = False,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        vectors = num_sparse + 1
        rows, columns = torch.tril_indices(vectors, vectors, offset=-1)
        self.register_buffer("pairs", rows * vectors + columns, persistent=False)
        self.concat_vectors = concat_vectors
        widths = [embedding_dim * (vectors if concat_vectors else 1) + len(rows), *top_mlp]
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1])

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        bottom, joined = self.embed(dense, pooled)
        vectors = joined.unflatten(1, (self.num_sparse + 1, self.embedding_dim))
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.head(self.top(torch.cat([joined if self.concat_vectors else bottom, dots], dim=1)))
