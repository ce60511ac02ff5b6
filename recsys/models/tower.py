"""The first stage of every tower: dense features become one more vector beside the pooled ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.models.mlp import mlp


class Tower(nn.Module):
    """The bottom MLP, which towers share. With no dense feature, a learned vector takes its place."""

    def __init__(
        self, num_dense: int, num_sparse: int, embedding_dim: int, bottom_mlp: Sequence[int]
    ) -> None:
        super().__init__()
        self.num_dense, self.num_sparse, self.embedding_dim = num_dense, num_sparse, embedding_dim
        self.bottom = (
            mlp([num_dense, *bottom_mlp, embedding_dim]) if num_dense else _LearnedVector(embedding_dim)
        )

    def embed(self, dense: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The bottom vector, and that joined to the pooled ones: `[batch, (1 + num_sparse) * dim]`."""
        pooled_width = self.num_sparse * self.embedding_dim
        if dense.shape[1:] != (self.num_dense,) or pooled.shape[1:] != (pooled_width,):
            raise ValueError(
                f"expected {self.num_dense} dense features and {self.num_sparse} pooled vectors of width "
                f"{self.embedding_dim} per example, got shapes {tuple(dense.shape)} and {tuple(pooled.shape)}"
            )
        bottom = self.bottom(dense)
        return bottom, torch.cat([bottom, pooled.to(bottom.dtype)], dim=1)


class _LearnedVector(nn.Module):
    """Its dot product with a pooled vector gives that feature an effect of its own, apart from any pair."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.full((width,), width**-0.5))

    def forward(self, dense: Tensor) -> Tensor:
        return self.vector.expand(dense.shape[0], -1)
