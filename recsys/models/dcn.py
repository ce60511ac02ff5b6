"""The dense tower of DCN-v2 (Wang et al., 2021), stacked as in MLPerf."""

from collections.abc import Sequence

from torch import Tensor, nn

from recsys.models.mlp import LogitHead, mlp
from recsys.models.tower import Tower


class DCNv2(Tower):
    """Bottom MLP, cross layers and top MLP. Other arguments are as in `DLRM`.

    Args:
        cross_layers: Each computes `x0 * (W x + b) + x`, where `x0` is all the vectors joined.
        cross_rank: The rank of each `W`. With None it is a full matrix.
    """

    def __init__(
        self,
        *,
        num_dense: int,
        num_sparse: int,
        embedding_dim: int,
        bottom_mlp: Sequence[int],
        top_mlp: Sequence[int],
        cross_layers: int,
        cross_rank: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        widths = [(1 + num_sparse) * embedding_dim, *top_mlp]
        self.cross = nn.ModuleList(_projection(widths[0], cross_rank) for _ in range(cross_layers))
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1])

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        _, joined = self.embed(dense, pooled)
        crossed = joined
        for projection in self.cross:
            crossed = joined * projection(crossed) + crossed
        return self.head(self.top(crossed))


def _projection(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
