"""A retriever's training step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from recsys.models.dropout import keyed_dropout
from recsys.models.retrieval import retrieval_losses, unit
from recsys.ops.streams import sorting_ahead
from recsys.training.step import TrainStep


class RetrievalStep(TrainStep):
    """It takes an `EventBatch`. One lookup serves as both the histories' items and the softmax's."""

    def set_table_rule(self, lr: float, weight_decay: float) -> None:
        """Averaged epochs keep the usual rule: a softmax touches every row, which decay would then erase."""

    def _backward(self, batch: Any, first_row: int, rows: float, loss_of: Callable[..., Tensor]) -> Tensor:
        with sorting_ahead(self.device), self._looked_up(batch) as pooled:
            loss = loss_of(
                batch.dense, pooled, (batch.sequences, batch.targets), batch.draws, first_row, rows
            )
        loss.backward()
        return loss.detach()

    def _loss(
        self, dense: Tensor, pooled: Any, labels: Any, weights: Tensor | None, first_row: int, rows: float
    ) -> Tensor:
        tower: Any = self.model.tower
        sequences, targets = labels
        with keyed_dropout(tower, seed=self.seed, step=self.count, first_row=first_row), self._autocast():
            vectors, users = tower(dense, pooled), None
            if tower.has_users:
                vectors, users = vectors.split([len(vectors) - sequences[0].numel(), sequences[0].numel()])
            items = unit(vectors)
            queries = tower.query(items, sequences, users)[: len(targets)]
            return retrieval_losses(queries, items, targets, weights).sum() / rows
