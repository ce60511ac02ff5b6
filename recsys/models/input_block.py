"""What lies between the tables and a tower that takes vectors of one width: attention, and projections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recsys.layers import Embeddings, JaggedVectors
from recsys.models.attention import TargetAttention
from recsys.models.towers import ARCHITECTURES
from recsys.tables import Attended, TableSpec


class WithInputBlock(nn.Module):
    """Called as `core` is, which gets one vector of width `dim` for each feature but the extras, in order."""

    def __init__(
        self, core: nn.Module, specs: Sequence[TableSpec], lists: Sequence[Attended], dim: int
    ) -> None:
        super().__init__()
        self.core, self._lists = core, tuple(lists)
        self._widths = {feature: spec.embedding_dim for spec in specs for feature in spec.features}
        self._unpooled = {feature for spec in specs for feature in spec.unpooled}
        self._pooled = {name: width for name, width in self._widths.items() if name not in self._unpooled}
        for own in lists:
            for name in (own.query, *own.extras):
                if self._widths[name] != self._widths[own.name]:
                    raise ValueError(
                        f"{name} goes with the list {own.name}, so its embedding_dim must be "
                        f"{self._widths[own.name]} too, not {self._widths[name]}"
                    )
        extras = {name for own in lists for name in own.extras}
        self._given = [name for name in self._widths if name not in extras]
        self.attention = nn.ModuleList(TargetAttention(self._widths[own.name]) for own in lists)
        # A table's features share its projection, so that their dot products still compare like with like.
        others = [spec for spec in specs if spec.embedding_dim != dim and {*spec.features} - extras]
        self._projected = [spec.features for spec in others]
        self.projections = nn.ModuleList(nn.Linear(spec.embedding_dim, dim, bias=False) for spec in others)

    def forward(self, dense: Tensor, looked_up: Tensor | Embeddings) -> Tensor:
        pooled, unpooled = (looked_up, {}) if isinstance(looked_up, Tensor) else looked_up
        vectors = dict(zip(self._pooled, pooled.split(list(self._pooled.values()), 1), strict=True))
        for own, attention in zip(self._lists, self.attention, strict=True):
            keys, offsets = unpooled[own.name]
            for name in own.extras:
                keys = keys + unpooled[name].values
            vectors[own.name] = attention(vectors[own.query], keys, offsets)
        for names, projection in zip(self._projected, self.projections, strict=True):
            vectors |= {name: projection(vectors[name]) for name in names}
        return self.core(dense, torch.cat([vectors[name] for name in self._given], dim=1))

    def with_lists(self, pooled: Tensor) -> Embeddings:
        """A stand-in for a lookup, with one vector of zeros in every list."""
        offsets = torch.arange(len(pooled) + 1, device=pooled.device)
        zeros = {name: pooled.new_zeros(len(pooled), self._widths[name]) for name in self._unpooled}
        return Embeddings(pooled, {name: JaggedVectors(own, offsets) for name, own in zeros.items()})


def core_of(tower: nn.Module) -> nn.Module:
    return tower.core if isinstance(tower, WithInputBlock) else tower


def is_built_in(tower: nn.Module) -> bool:
    return type(core_of(tower)) in ARCHITECTURES.values()
