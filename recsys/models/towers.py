"""The built-in towers. In each, dense features first become one more vector beside the pooled ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from recsys.models.mlp import LogitHead, mlp
from recsys.ops.dense.towers import interact


class Tower(nn.Module):
    """The bottom MLP, which towers share. With no dense feature, a learned vector takes its place."""

    # For the present call: the bottom's output, if the caller has computed it beside the lookup, and the
    # result of `embed`, if the lookup has written into that.
    ready_bottom: Tensor | None = None
    ready_joined: Tensor | None = None

    def __init__(
        self, num_dense: int, num_sparse: int, embedding_dim: int, bottom_mlp: Sequence[int]
    ) -> None:
        super().__init__()
        self.num_dense, self.num_sparse, self.embedding_dim = num_dense, num_sparse, embedding_dim
        self.bottom = (
            mlp([num_dense, *bottom_mlp, embedding_dim]) if num_dense else _LearnedVector(embedding_dim)
        )

    def embed(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """The bottom vector joined to the pooled ones: `[batch, (1 + num_sparse) * dim]`."""
        if self.ready_joined is not None:
            return self.ready_joined
        bottom = self.bottom_vector(dense, pooled)
        return torch.cat([bottom, pooled.to(bottom.dtype)], dim=1)

    def bottom_vector(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, dim]`, once both inputs have been checked."""
        pooled_width = self.num_sparse * self.embedding_dim
        if dense.shape[1:] != (self.num_dense,) or pooled.shape[1:] != (pooled_width,):
            raise ValueError(
                f"expected {self.num_dense} dense features and {self.num_sparse} pooled vectors of width "
                f"{self.embedding_dim} per example, got shapes {tuple(dense.shape)} and {tuple(pooled.shape)}"
            )
        return self.bottom(dense) if self.ready_bottom is None else self.ready_bottom


class _LearnedVector(nn.Module):
    """Its dot product with a pooled vector gives that feature an effect of its own, apart from any pair."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.full((width,), width**-0.5))

    def forward(self, dense: Tensor) -> Tensor:
        return self.vector.expand(dense.shape[0], -1)


class DLRM(Tower):
    """Bottom MLP, dot interaction and top MLP (Naumov et al., 2019).

    Args:
        num_dense: Dense features. With none, a learned vector stands in for the bottom MLP's output.
        num_sparse: Pooled vectors per example.
        embedding_dim: The width of every pooled vector, and of the bottom MLP's output.
        bottom_mlp: Hidden widths of the bottom MLP.
        top_mlp: Hidden widths of the top MLP.
        dropout: Applied after each hidden layer of the top MLP.
        concat_vectors: Give the top MLP the pooled vectors too, and not only their dot products.
        num_labels: Give an output for each, `[batch, num_labels]`. They share all but the last layer.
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
        num_labels: int | None = None,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        vectors = num_sparse + 1
        # In NumPy, because on the meta device torch would import Dynamo for it.
        rows, columns = np.tril_indices(vectors, -1)
        self.register_buffer("pairs", torch.tensor(rows * vectors + columns), persistent=False)
        self.concat_vectors = concat_vectors
        widths = [embedding_dim * (vectors if concat_vectors else 1) + len(rows), *top_mlp]
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1], num_labels)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        bottom = self.bottom_vector(dense, pooled)
        if self.top.copies:
            kept = self.num_sparse + 1 if self.concat_vectors else 1
            return self.head(self.top(interact(bottom, pooled, kept, self.top.copies[0])))
        joined = torch.cat([bottom, pooled.to(bottom.dtype)], dim=1)
        vectors = joined.unflatten(1, (self.num_sparse + 1, self.embedding_dim))
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.head(self.top(torch.cat([joined if self.concat_vectors else bottom, dots], dim=1)))


class DCNv2(Tower):
    """Bottom MLP, cross layers and top MLP (Wang et al., 2021), stacked as in MLPerf.

    Args, besides those of `DLRM`:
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
        num_labels: int | None = None,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        widths = [(1 + num_sparse) * embedding_dim, *top_mlp]
        self.cross = nn.ModuleList(_projection(widths[0], cross_rank) for _ in range(cross_layers))
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1], num_labels)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        joined = self.embed(dense, pooled)
        if self.top.copies:
            return self.head(self.top.run_fused(joined, list(self.cross)))
        crossed = joined
        for projection in self.cross:
            crossed = joined * projection(crossed) + crossed
        return self.head(self.top(crossed))


def _projection(width: int, rank: int | None) -> nn.Module:
    if rank is None:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))


class DeepFM(Tower):
    """The sum of a factorization machine and a top MLP over the same vectors (Guo et al., 2017).

    An id's first-order weight is a learned projection of its vector, so there is no second set of tables.
    The sum over pairs is divided by the number of vectors, or with many features it would swamp the rest.
    The arguments are as in `DLRM`.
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
        num_labels: int | None = None,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        widths = [(1 + num_sparse) * embedding_dim, *top_mlp]
        self.first_order = LogitHead(widths[0], num_labels)
        # Labels may move together or against each other, so each weighs the pairs for itself.
        self.pair_weights = None if num_labels is None else nn.Parameter(torch.ones(num_labels))
        self.top = mlp(widths, dropout=dropout)
        self.head = LogitHead(widths[-1], num_labels)

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        joined = self.embed(dense, pooled)
        # The sum over pairs is a difference of squares, which would cancel in bf16.
        vectors = joined.to(self.head.weight.dtype).unflatten(1, (self.num_sparse + 1, self.embedding_dim))
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        pairs = pairs / (self.num_sparse + 1)
        if self.pair_weights is not None:
            pairs = pairs[:, None] * self.pair_weights
        return self.first_order(joined) + pairs + self.head(self.top(joined))


class PLE(Tower):
    """Experts that each label mixes by a gate of its own, under a top MLP of its own (Tang et al., 2020).

    With one level and no `task_experts` it is MMoE (Ma et al., 2018).

    Args, besides those of `DLRM`:
        expert_mlp: The widths of every expert.
        experts: How many of them, in each level, all labels share.
        task_experts: How many more each label has to itself.
        levels: Each but the last also mixes all its experts into the input of the next one's shared experts.
    """

    def __init__(
        self,
        *,
        num_dense: int,
        num_sparse: int,
        embedding_dim: int,
        bottom_mlp: Sequence[int],
        top_mlp: Sequence[int],
        expert_mlp: Sequence[int],
        experts: int,
        task_experts: int = 0,
        levels: int = 1,
        dropout: float = 0.0,
        num_labels: int | None = None,
    ) -> None:
        super().__init__(num_dense, num_sparse, embedding_dim, bottom_mlp)
        self.num_labels, count = num_labels, num_labels or 1
        inputs = [(1 + num_sparse) * embedding_dim] + [expert_mlp[-1]] * (levels - 1)
        self.levels = nn.ModuleList(
            _Experts([width, *expert_mlp], experts, task_experts, count, dropout, is_last=at == levels)
            for at, width in enumerate(inputs, 1)
        )
        widths = [expert_mlp[-1], *top_mlp]
        self.tops = nn.ModuleList(
            nn.Sequential(mlp(widths, dropout=dropout), LogitHead(widths[-1])) for _ in range(count)
        )

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """`[batch, num_dense]` and `[batch, num_sparse * embedding_dim]` to logits `[batch]`."""
        streams = [self.embed(dense, pooled)] * (len(self.tops) + 1)
        for level in self.levels:
            streams = level(streams)
        outputs = [top(stream) for top, stream in zip(self.tops, streams, strict=True)]
        return outputs[0] if self.num_labels is None else torch.stack(outputs, dim=1)


class _Experts(nn.Module):
    """One level. It takes a stream for each label and a shared one, which the last does not pass on."""

    def __init__(
        self,
        widths: Sequence[int],
        shared: int,
        per_label: int,
        labels: int,
        dropout: float,
        *,
        is_last: bool,
    ) -> None:
        super().__init__()
        self._streams = [label for label in range(labels) for _ in range(per_label)] + [labels] * shared
        self._mixed = [
            [at for at, stream in enumerate(self._streams) if gate in (stream, labels) or stream == labels]
            for gate in range(labels + (not is_last))
        ]
        self.experts = nn.ModuleList(mlp(widths, dropout=dropout) for _ in self._streams)
        self.gates = nn.ModuleList(nn.Linear(widths[0], len(mixed)) for mixed in self._mixed)

    def forward(self, streams: Sequence[Tensor]) -> list[Tensor]:
        outputs = [expert(streams[at]) for expert, at in zip(self.experts, self._streams, strict=True)]
        return [
            (gate(stream).softmax(1)[:, :, None] * torch.stack([outputs[at] for at in mixed], dim=1)).sum(1)
            for gate, stream, mixed in zip(self.gates, streams, self._mixed, strict=False)
        ]


ARCHITECTURES: dict[str, type[Tower]] = {
    "dlrm": DLRM,
    "dcn_v2": DCNv2,
    "deepfm": DeepFM,
    "mmoe": PLE,
    "ple": PLE,
}
