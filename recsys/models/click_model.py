"""The parts of a model and what passes between them: tables, a tower, and the tasks of its outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from recsys.jagged import JaggedBatch
from recsys.layers.collection import TrainableCollection
from recsys.models.tasks import Tasks
from recsys.tables import TableSpec


@dataclass(frozen=True)
class Features:
    """In a batch's order: the dense features, each sparse one's width, and `dataset.labels`."""

    dense: Sequence[str]
    widths: Mapping[str, int]
    labels: Sequence[str] = ()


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
    """Subclass it and write `score`. `sequences` gives the features not to pool, and how many ids to keep.

    A sequence of N ids is looked up as N features of one table, each with one id or none. So the tower is
    still called as `tower(dense, pooled)`, and sharding, exporting and CUDA graphs know nothing of it.
    """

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
            (at, back) for at, name in enumerate(features.widths) for back in self._places(name).values()
        ]
        self._slots: Tensor
        self.register_buffer("_slots", torch.tensor(slots).T.contiguous(), persistent=False)

    def score(self, inputs: Inputs) -> Tensor:
        """Logits, `[batch]`, or with `dataset.labels` an output for each, `[batch, labels]`."""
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
        return tuple(replace(spec, features=self.spread_names(spec.features)) for spec in specs)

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
        keys = self.spread_names(sparse.keys or self._features.widths)
        return JaggedBatch(
            sparse.values[old], offsets, num_features=len(keys), weights=weights, keys=keys, padded=True
        )

    def _places(self, name: str) -> dict[str, int]:
        """The features that stand for `name`, and how far from its end each lies. A whole bag has 0."""
        length = self._lengths.get(name, 0)
        return {f"{name}[{place}]": length - place for place in range(length)} or {name: 0}

    def spread_names(self, features: Iterable[str]) -> list[str]:
        return [place for name in features for place in self._places(name)]


class ClickModel(nn.Module):
    """Joins two halves that stay usable apart.

    Args:
        tables: A collection of any kind: it maps a `JaggedBatch` to pooled vectors `[batch, sum of dims]`.
        tower: Maps dense features and pooled vectors to logits. It holds no table, so it can be compiled,
            exported or wrapped in DDP by itself.
    """

    def __init__(self, tables: TrainableCollection, tower: nn.Module, tasks: Tasks | None = None) -> None:
        super().__init__()
        self.tables = tables
        self.tower = tower
        self.tasks = tasks or Tasks()

    def forward(self, dense: Tensor, sparse: JaggedBatch) -> Tensor:
        """`dense` is `[batch, num_dense]`. Returns logits `[batch]`, or outputs `[batch, labels]`."""
        return self.tower(dense, self.tables(self.bags(sparse)))

    def bags(self, sparse: JaggedBatch) -> JaggedBatch:
        """What the tables look up: `sparse` itself, unless the tower reads some features as sequences."""
        return self.tower.spread(sparse) if isinstance(self.tower, NamedTower) else sparse
