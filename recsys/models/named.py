"""Towers that ask for their inputs by name.

A sequence of N ids is looked up as N features of one table, each with one id or none. So the tower is still
called as `tower(dense, pooled)`, and sharding, quantizing, exporting and CUDA graphs know nothing of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from recsys.jagged import JaggedBatch
from recsys.tables import TableSpec


@dataclass(frozen=True)
class Features:
    """The names of the dense features, and the width of each sparse one's vectors, in a batch's order."""

    dense: Sequence[str]
    widths: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch as a `NamedTower` sees it.

    Attributes:
        dense: `[batch]` for each dense feature.
        pooled: `[batch, width]` for each sparse feature that is not a sequence.
        sequences: `[batch, length, width]`, a list's last ids in order. A short list has zeros in front.
    """

    dense: Mapping[str, Tensor]
    pooled: Mapping[str, Tensor]
    sequences: Mapping[str, Tensor]

    def mask(self, sequence: str) -> Tensor:
        """`[batch, length]`: where there is a vector. Padding and pruned ids have none."""
        return self.sequences[sequence].ne(0).any(2)


class NamedTower(nn.Module):
    """Subclass it and write `score`. `sequences` gives the features not to pool, and how many ids to keep."""

    def __init__(self, features: Features, sequences: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self._features, self._lengths = features, dict(sequences or {})
        for name, length in self._lengths.items():
            if name not in features.widths or length < 1:
                raise ValueError(
                    f"a sequence is one of the features {list(features.widths)} and a length of at least 1, "
                    f"got {name!r} and {length}"
                )
        # For each feature that is looked up: the one it comes from, and its distance from that list's end.
        slots = [
            (index, back)
            for index, name in enumerate(features.widths)
            for back in (range(self._lengths[name], 0, -1) if name in self._lengths else [0])
        ]
        self._slots: Tensor
        self.register_buffer("_slots", torch.tensor(slots).T, persistent=False)

    def score(self, inputs: Inputs) -> Tensor:
        """Logits, `[batch]`."""
        raise NotImplementedError(f"{type(self).__name__} must define score(inputs)")

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        widths, lengths = self._features.widths, self._lengths
        parts = pooled.split([width * lengths.get(name, 1) for name, width in widths.items()], dim=1)
        vectors = dict(zip(widths, parts, strict=True))
        sequences = {name: vectors.pop(name).unflatten(1, (length, -1)) for name, length in lengths.items()}
        return self.score(
            Inputs(dict(zip(self._features.dense, dense.unbind(1), strict=True)), vectors, sequences)
        )

    def table_specs(self, specs: Sequence[TableSpec]) -> tuple[TableSpec, ...]:
        """The tables to build for this tower: `specs`, with a feature for each place in a sequence."""
        return tuple(replace(spec, features=self._places(spec.features)) for spec in specs)

    def spread(self, sparse: JaggedBatch) -> JaggedBatch:
        """`sparse` for the tables of `table_specs`. The shapes are fixed, so the host does not wait."""
        if not self._lengths:
            return sparse
        source, back = self._slots.to(sparse.device)
        by_feature = (sparse.num_features, sparse.batch_size)
        starts, ends = (edge.view(by_feature)[source] for edge in (sparse.offsets[:-1], sparse.offsets[1:]))
        whole, place = back[:, None] == 0, ends - back[:, None]
        lengths = torch.where(whole, ends - starts, place >= starts).flatten()
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        # Each new position's bag, and from that its old position. Unused room reads any id.
        positions = torch.arange(len(sparse.values), device=sparse.device)
        bags = torch.searchsorted(offsets[1:-1], positions, right=True)
        old = positions + (torch.where(whole, starts, place).flatten() - offsets[:-1])[bags]
        old = old.clamp(0, len(positions) - 1)
        weights = None if sparse.weights is None else sparse.weights[old]
        keys = self._places(sparse.keys or list(self._features.widths))
        return JaggedBatch(
            sparse.values[old], offsets, num_features=len(keys), weights=weights, keys=keys, padded=True
        )

    def _places(self, features: Sequence[str]) -> list[str]:
        return [
            name if length is None else f"{name}[{place}]"
            for name in features
            for length in [self._lengths.get(name)]
            for place in range(length or 1)
        ]
