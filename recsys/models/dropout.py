"""Dropout whose masks depend on the seed, the step and a row's place in the global batch, and nothing else.

A generator's stream depends on how rows are split over ranks and accumulated batches. A hash does not.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from recsys.ops.hashing import LOW_32_BITS, mix


class KeyedDropout(nn.Dropout):
    """Dropout over `[batch, width]`. Outside `keyed_dropout` it is `nn.Dropout`."""

    def __init__(self, p: float) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {p}")
        super().__init__(p)
        # Not a buffer: DDP would overwrite it with rank 0's.
        self.first_row_key: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.first_row_key is None or not self.training or self.p == 0:
            return super().forward(input)
        rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
        draws = mix(mix(rows + self.first_row_key)[:, None] + columns)
        return input * (draws >= round(self.p * 2**32)) / (1 - self.p)


@contextmanager
def keyed_dropout(module: nn.Module, *, seed: int, step: Tensor, first_row: int | Tensor) -> Iterator[None]:
    """Key the masks of `module` while the block runs.

    Args:
        step: 0-dim int64, on the module's device. The host never reads it, so masks follow it under CUDA
            graph replay.
        first_row: Where this call's first row stands among all the rows of the step, over all ranks.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, KeyedDropout) and layer.p > 0]
    seed_key = mix(mix(seed >> 32) + (seed & LOW_32_BITS))
    for index, layer in enumerate(layers):
        layer.first_row_key = mix(step + mix(seed_key + index)) + first_row
    try:
        yield
    finally:
        for layer in layers:
            layer.first_row_key = None
