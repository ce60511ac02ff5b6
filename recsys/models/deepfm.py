"""The dense tower of DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor

from recsys.models.mlp import LogitHead, mlp
from recsys.models.tower import Tower


class DeepFM(Tower):
    """The sum of a factorization machine and a top MLP over the same vectors. The arguments are as in `DLRM`.

    An id's first-order weight is a learned projection of its vector, so there is no second set of tables.
    The sum over pairs is divided by the number of vectors, or with many features it would swamp the rest.
    """

    def __init__(
        self,
        *,
        num_dense: int,
        num_sparse: int,
        embedding_dim: int,
        bottom_mlp: Sequence[int],
        top_mlp: Sequence[int],
        dropout: float = 0.0,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        widths = [(1 + num_sparse) * embedding_dim, *top_mlp]
        self.first_order = LogitHead(widths[0])
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1])

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        _, joined = self.embed(dense, pooled)
        # The sum over pairs is a difference of squares, which would cancel in bf16.
        vectors = joined.to(self.head.weight.dtype).unflatten(1, (self.num_sparse + 1, self.embedding_dim))
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return self.first_order(joined) + pairs / (self.num_sparse + 1) + self.head(self.top(joined))
