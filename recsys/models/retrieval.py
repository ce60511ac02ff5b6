"""Retrievers: an item's vector is the sum of its features', and a query tower gives a history's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from recsys.models.description import ModelDescription
from recsys.models.dropout import KeyedDropout
from recsys.tables import TableSpec

_GAPS = 32
_MASKED = -1e4
_INITIAL_BOUND = 0.1
# Not cuDNN's, which plans anew for every shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Unit(torch.autograd.Function):
    """`F.normalize`, whose backward takes five times as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        scales = vectors.norm(dim=1, keepdim=True).clamp(min=1e-6).reciprocal()
        ctx.save_for_backward(units := vectors * scales, scales)
        return units

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        units, scales = ctx.saved_tensors
        return gradient.addcmul(units, (gradient * units).sum(1, keepdim=True), value=-1).mul_(scales)


def unit(vectors: Tensor) -> Tensor:
    """Zeros stay zeros."""
    return _Unit.apply(vectors.float())


class _FeedForward(nn.Sequential):
    def __init__(self, dim: int, dropout: float) -> None:
        layers = nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, dim)
        super().__init__(nn.LayerNorm(dim), *layers, KeyedDropout(dropout))


class _SelfAttention(nn.Module):
    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.inputs = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.outputs = nn.Sequential(nn.Linear(dim, dim), KeyedDropout(dropout))

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        rows, heads, length, _ = bias.shape
        queries, keys, values = self.inputs(states).view(rows, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(_ATTENTION):
            attended = F.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype))
        return self.outputs(attended.transpose(1, 2).reshape(states.shape))


class QueryTower(nn.Module):
    """For each place of a history, the vector whose products with the items are the next event's logits.

    A row may hold several users. A place sees the earlier ones of its own user, and knows their positions
    only by a penalty on distance, which is steep in the first head and slight in the last (ALiBi). On an
    H100, torch's jagged attention with that penalty took 1.2 to 3.2 times as long as these packed rows.

    Args:
        name: `sasrec` has self-attention in each layer. `two_tower` takes one weighted mean of the items.
        history: The most places that a query is made from.
        is_ordered: Without an order, distance means nothing.
    """

    def __init__(
        self,
        name: str,
        *,
        embedding_dim: int,
        layers: int,
        history: int,
        temperature: float,
        dropout: float,
        is_ordered: bool,
        heads: int = 4,
    ) -> None:
        super().__init__()
        dim, attends = embedding_dim, name == "sasrec"
        self.history, self.temperature = history, temperature
        self.start = nn.Parameter(torch.randn(dim))
        self.gaps = nn.Parameter(torch.zeros(_GAPS, dim))
        self.dropout = KeyedDropout(dropout)
        self.mixture = None if attends else nn.Parameter(torch.zeros(heads))
        self.attention = nn.ModuleList(_SelfAttention(dim, dropout) for _ in range(layers * attends))
        self.feed_forward = nn.ModuleList(_FeedForward(dim, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        self._slopes: Tensor
        slopes = 2 ** -torch.linspace(1, 7, heads) * is_ordered
        self.register_buffer("_slopes", slopes, persistent=False)

    def forward(self, items: Tensor, sequences: Tensor, users: Tensor | None = None) -> Tensor:
        """`[rows * length, dim]`.

        Args:
            items: Unit vectors, which `sequences` refers to as that of an `EventBatch` does.
            users: The vector of each place's user's features.
        """
        (inputs, _, gaps), owners, scale = sequences.flatten(1), sequences[1], math.sqrt(items.shape[1])
        states = torch.where(inputs[:, None] < 0, self.start, F.embedding(inputs.clamp(min=0), items) * scale)
        states = states + F.embedding(gaps.clamp(min=0), self.gaps)
        states = self.dropout(states if users is None else states + users)
        places = torch.arange(owners.shape[1], device=owners.device)
        distances = places[:, None] - places
        is_seen = (owners[:, None, :, None] == owners[:, None, None, :]) & (distances >= 0)
        bias = (-self._slopes[:, None, None] * distances).masked_fill(~is_seen, _MASKED)
        if self.mixture is not None:
            shares = (bias.softmax(3) * self.mixture.softmax(0)[:, None, None]).sum(1)
            states = (shares @ states.view(*owners.shape, -1)).flatten(0, 1).float()
        for at, feed_forward in enumerate(self.feed_forward):
            if self.mixture is None:
                states = states + self.attention[at](states, bias)
            states = states + feed_forward(states)
        return unit(self.norm(states)) / self.temperature


class TwoTowers(nn.Module):
    """It takes an `EventBatch`, whose one lookup serves as both the histories' items and the softmax's."""

    def __init__(self, query: QueryTower, num_dense: int, *, has_users: bool) -> None:
        super().__init__()
        self.query, self.has_users, self._dim = query, has_users, len(query.start)
        self.dense = nn.Parameter(torch.zeros(num_dense, self._dim)) if num_dense else None

    def forward(self, dense: Tensor, pooled: Tensor, sequences: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors of each place's query, and of the candidates, in the step's precision."""
        vectors, users, places = self.vectors(dense, pooled), None, sequences[0].numel()
        if self.has_users:
            vectors, users = vectors.split([len(vectors) - places, places])
        items = unit(vectors)
        return self.query(items, sequences, users).to(pooled.dtype), items.to(pooled.dtype)

    def vectors(self, dense: Tensor, pooled: Tensor) -> Tensor:
        """Of items' or users' features."""
        vectors = pooled.unflatten(1, (-1, self._dim)).sum(1, dtype=torch.float32)
        return vectors if self.dense is None else vectors + dense @ self.dense


@dataclass(frozen=True)
class RetrieverDescription(ModelDescription):
    """`options` are those of `QueryTower`, and `has_users` says whether users have features."""

    has_users: bool = False

    def __post_init__(self) -> None:
        pass  # The settings have been checked, and it is not read from a file.

    def build_tower(self) -> TwoTowers:
        return TwoTowers(
            QueryTower(self.architecture, **self.options), self.num_dense, has_users=self.has_users
        )

    @staticmethod
    def initialize(block: Tensor, spec: TableSpec) -> None:
        # Only directions count, so the length just sets how far a step turns a vector.
        block.uniform_(-_INITIAL_BOUND, _INITIAL_BOUND)
