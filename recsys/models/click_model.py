"""A click model: embedding tables followed by a dense tower."""

from torch import Tensor, nn

from recsys.jagged import JaggedBatch
from recsys.layers import EmbeddingBagCollection


class ClickModel(nn.Module):
    """Joins two halves that stay usable apart.

    Args:
        tables: A collection of any kind: it maps a `JaggedBatch` to pooled vectors `[batch, sum of dims]`.
        tower: Maps dense features and pooled vectors to logits. It holds no table, so it can be compiled,
            exported or wrapped in DDP by itself.
    """

    def __init__(self, tables: EmbeddingBagCollection, tower: nn.Module) -> None:
        super().__init__()
        self.tables = tables
        self.tower = tower

    def forward(self, dense: Tensor, sparse: JaggedBatch) -> Tensor:
        """`dense` is `[batch, num_dense]`. Returns logits, `[batch]`."""
        return self.tower(dense, self.tables(sparse))
