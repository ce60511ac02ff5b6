"""What a model is fed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch


@dataclass(frozen=True, eq=False)
class Batch:
    """Encoded examples.

    Attributes:
        dense: `[batch, num_dense]`, float32.
        sparse: Table rows, with the features in the order of `FeatureEncoder.tables`, named by its `keys`.
        labels: `[batch]`, float32, or with `dataset.labels` `[batch, labels]`, NaN where a label is empty.
            None for unlabelled rows.
        dense_keys: The names of the columns of `dense`, optional.
        label_keys: The names of the labels, optional.
        weights: `[batch]`, float32, for labelled rows with a `dataset.weight`.
        groups: `[batch]`, int64, for labelled rows with a `dataset.group`: the hash of each row's id, or
            -2**63 where it has none.
    """

    dense: Tensor
    sparse: JaggedBatch
    labels: Tensor | None = None
    dense_keys: tuple[str, ...] | None = None
    label_keys: tuple[str, ...] | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None

    def __len__(self) -> int:
        return self.dense.shape[0]

    @property
    def more_inputs(self) -> tuple[Tensor, ...]:
        """What a tower takes after the dense features and the pooled vectors."""
        return ()

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda part: part.pin_memory())

    def with_capacity(self, capacity: int, feature_capacity: int | None = None) -> Self:
        """A copy with room for `capacity` ids, whose shapes stay fixed under `copy_`, for CUDA graphs."""
        return self._map(
            lambda part: (
                part.with_capacity(capacity, feature_capacity) if part is self.sparse else part.clone()
            )
        )

    def copy_(self, source: "Batch", *, non_blocking: bool = False) -> Self:
        """Overwrite this batch with `source`, which has the same parts and batch size."""
        for name, part in self._parts().items():
            part.copy_(getattr(source, name), non_blocking=non_blocking)
        return self

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor | JaggedBatch)}

    def _map(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, **{name: function(part) for name, part in self._parts().items()})
