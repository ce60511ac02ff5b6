"""A click model: embedding tables, a dense tower, and the task that its output is for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.jagged import JaggedBatch
from recsys.layers import EmbeddingBagCollection
from recsys.models.named import NamedTower

if TYPE_CHECKING:
    from recsys.metrics import ClickMetrics


@dataclass(frozen=True)
class Task:
    """What a tower's output means: the logit of a label of 0 or 1. Nothing else knows the kind of label.

    Attributes:
        label: Its name in a `Batch`. None stands for the only one.
    """

    label: str | None = None

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Summed over the rows."""
        return binary_cross_entropy_with_logits(outputs.float(), labels, reduction="sum")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def metrics(self, **options: Any) -> "ClickMetrics":
        from recsys.metrics import ClickMetrics  # torchmetrics is slow to import, and serving needs none.

        return ClickMetrics(**options)


class ClickModel(nn.Module):
    """Joins two halves that stay usable apart.

    Args:
        tables: A collection of any kind: it maps a `JaggedBatch` to pooled vectors `[batch, sum of dims]`.
        tower: Maps dense features and pooled vectors to logits. It holds no table, so it can be compiled,
            exported or wrapped in DDP by itself.
    """

    def __init__(self, tables: EmbeddingBagCollection, tower: nn.Module, task: Task | None = None) -> None:
        super().__init__()
        self.tables = tables
        self.tower = tower
        self.task = task or Task()

    def forward(self, dense: Tensor, sparse: JaggedBatch) -> Tensor:
        """`dense` is `[batch, num_dense]`. Returns logits, `[batch]`."""
        return self.tower(dense, self.tables(self.bags(sparse)))

    def bags(self, sparse: JaggedBatch) -> JaggedBatch:
        """What the tables look up: `sparse` itself, unless the tower reads some features as sequences."""
        return self.tower.spread(sparse) if isinstance(self.tower, NamedTower) else sparse
