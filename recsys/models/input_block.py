"""The input block of a tower that takes vectors of one width: attention over lists, and projections."""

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
        for history in lists:
            for name in (history.query, *history.extras):
                if self._widths[name] != self._widths[history.name]:
                    raise ValueError(
                        f"{name} goes with the list {history.name}, so its embedding_dim must be "
                        f"{self._widths[history.name]} too, not {self._widths[name]}"
                    )
        extras = {name for history in lists for name in history.extras}
        self._core_inputs = [name for name in self._widths if name not in extras]
        self.attention = nn.ModuleList(TargetAttention(self._widths[history.name]) for history in lists)
        # A table's features share its projection, so that their dot products still compare like with like.
        others = [spec for spec in specs if spec.embedding_dim != dim and {*spec.features} - extras]
        self._projected = [spec.features for spec in others]
        self.projections = nn.ModuleList(nn.Linear(spec.embedding_dim, dim, bias=False) for spec in others)

    def forward(self, dense: Tensor, looked_up: Tensor | Embeddings) -> Tensor:
        pooled, unpooled = (looked_up, {}) if isinstance(looked_up, Tensor) else looked_up
        vectors = dict(zip(self._pooled, pooled.split(list(self._pooled.values()), 1), strict=True))
        for history, attention in zip(self._lists, self.attention, strict=True):
            keys, offsets = unpooled[history.name]
            for name in history.extras:
                keys = keys + unpooled[name].values
            vectors[history.name] = attention(vectors[history.query], keys, offsets)
        for names, projection in zip(self._projected, self.projections, strict=True):
            vectors |= {name: projection(vectors[name]) for name in names}
        return self.core(dense, torch.cat([vectors[name] for name in self._core_inputs], dim=1))

    def with_lists(self, pooled: Tensor) -> Embeddings:
        """A stand-in for a lookup, with one vector of zeros in every list."""
        offsets = torch.arange(len(pooled) + 1, device=pooled.device)
        zeros = {name: pooled.new_zeros(len(pooled), self._widths[name]) for name in self._unpooled}
        return Embeddings(pooled, {name: JaggedVectors(values, offsets) for name, values in zeros.items()})


def core_of(tower: nn.Module) -> nn.Module:
    return tower.core if isinstance(tower, WithInputBlock) else tower


def is_built_in(tower: nn.Module) -> bool:
    return type(core_of(tower)) in ARCHITECTURES.values()
