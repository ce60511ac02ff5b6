"""What a model is fed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch


@dataclass(frozen=True, eq=False)
class Batch:
    """Encoded examples.

    Attributes:
        dense: `[batch, num_dense]`, float32.
        sparse: Table rows, with the features in the order of `FeatureEncoder.tables`.
        labels: `[batch]`, float32, 0 or 1. None for unlabelled rows.
    """

    dense: Tensor
    sparse: JaggedBatch
    labels: Tensor | None = None

    def __len__(self) -> int:
        return self.dense.shape[0]

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(lambda part: part.pin_memory())

    def _map(self, function: Callable[[Any], Any]) -> Self:
        labels = None if self.labels is None else function(self.labels)
        return type(self)(function(self.dense), function(self.sparse), labels)
