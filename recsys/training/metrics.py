"""How well logits predict clicks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

from recsys.training.world import ALONE, World


@dataclass  # Not frozen: torchmetrics refuses a frozen result.
class Scores:
    """The metrics of one split. Where `auc` is None, `auc_undefined` says why."""

    auc: float | None
    logloss: float
    rows: int
    auc_undefined: str | None = None

    @property
    def merit(self) -> float:
        """Orders models scored on the same rows, the best highest: by AUC, or without one by log loss."""
        return -self.logloss if self.auc is None else self.auc

    def __str__(self) -> str:
        auc = f"undefined ({self.auc_undefined})" if self.auc is None else f"{self.auc:.4f}"
        return f"AUC {auc}, log loss {self.logloss:.4f}, {self.rows:,} rows"


class ClickMetrics(Metric):
    """Exact AUC and log loss over all the rows given to `update`, on all ranks of `world`."""

    full_state_update = False
    logits: list[Tensor]
    labels: list[Tensor]

    def __init__(self, world: World = ALONE) -> None:
        super().__init__(
            sync_on_compute=world.size > 1, dist_sync_fn=lambda tensor, group: world.gather(tensor.cpu())
        )
        self.add_state("logits", default=[], dist_reduce_fx="cat")
        self.add_state("labels", default=[], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.logits.append(logits.detach().float())
        self.labels.append(labels.to(torch.uint8))

    def compute(self) -> Scores:
        logits, labels = dim_zero_cat(self.logits).cpu().double(), dim_zero_cat(self.labels).cpu().long()
        rows, positives = len(labels), int(labels.sum())
        logloss = binary_cross_entropy_with_logits(logits, labels.double()).item()
        if not math.isfinite(logloss):
            return Scores(None, logloss, rows, "some predictions are not finite")
        if positives in (0, rows):
            return Scores(None, logloss, rows, f"every label is {'positive' if positives else 'negative'}")
        # Given logits, torchmetrics takes their sigmoid, which ties the large ones. Ranks keep the order.
        ranks = logits.unique(return_inverse=True)[1].double() / rows
        return Scores(binary_auroc(ranks, labels).item(), logloss, rows)
