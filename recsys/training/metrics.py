"""How well logits predict clicks, in memory that does not grow past a fixed number of rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics import Metric

from recsys.training.ranking import Curves, Ranking, histogram
from recsys.training.world import ALONE, World

# Up to this many rows, over all ranks, every logit is kept. More are counted in a histogram.
EXACT_ROWS = 5_000_000


@dataclass  # Not frozen: torchmetrics refuses a frozen result.
class Scores:
    """The metrics of one split. Checkpoints store these fields by name, so a new one needs a default.

    Attributes:
        auc_undefined: Why `auc` and the fields below are None, where they are.
        normalized_entropy: The log loss over that of always predicting these rows' click rate.
        calibration: Predicted clicks over actual clicks.
        pr_auc: Average precision.
    """

    auc: float | None
    logloss: float
    rows: int
    auc_undefined: str | None = None
    normalized_entropy: float | None = None
    calibration: float | None = None
    pr_auc: float | None = None

    @property
    def merit(self) -> float:
        """Orders models scored on the same rows, the best highest: by AUC, or without one by log loss."""
        return -self.logloss if self.auc is None else self.auc

    def __str__(self) -> str:
        auc = f"undefined ({self.auc_undefined})" if self.auc is None else f"{self.auc:.4f}"
        return f"AUC {auc}, log loss {self.logloss:.4f}, {self.rows:,} rows"

    def details(self) -> str:
        """What `str` leaves out. Empty where it is undefined."""
        if self.pr_auc is None:
            return ""
        return (
            f"normalised entropy {self.normalized_entropy:.4f}, calibration {self.calibration:.3f}, "
            f"PR-AUC {self.pr_auc:.4f}"
        )


class ClickMetrics(Metric):
    """Scores all the rows given to `update`, on all ranks of `world`. Every rank makes the same calls."""

    full_state_update = False
    logits: list[Tensor]
    labels: list[Tensor]
    counts: Tensor
    sums: Tensor

    def __init__(self, world: World = ALONE) -> None:
        # The ranks first agree on whether there are few enough rows to exchange.
        super().__init__(sync_on_compute=False)
        self._world = world
        self._kept_rows = 0
        self.add_state("logits", default=[])
        self.add_state("labels", default=[])
        self.add_state("counts", default=torch.zeros((), dtype=torch.int64))
        self.add_state("sums", default=torch.zeros(4, dtype=torch.float64))

    def update(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels = logits.detach().double(), labels.double()
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        terms = torch.stack([torch.ones_like(labels), labels, logits.sigmoid(), losses])
        self.sums = self.sums.to(logits.device) + terms.sum(1)
        self.logits.append(logits.float())
        self.labels.append(labels.to(torch.uint8))
        self._kept_rows += len(labels)
        if self._kept_rows > EXACT_ROWS:
            self._bin_kept_rows()

    def compute(self) -> Scores:
        rows, clicks, predicted, loss = self._totals()
        logloss = loss / rows if rows else math.nan
        if not math.isfinite(logloss):
            cause = "some predictions are not finite" if rows else "there are no rows"
            return Scores(None, logloss, int(rows), cause)
        if clicks in (0, rows):
            return Scores(None, logloss, int(rows), f"every label is {'positive' if clicks else 'negative'}")
        rate, ranking = clicks / rows, self._ranking()
        return Scores(
            ranking.roc_auc(),
            logloss,
            int(rows),
            normalized_entropy=-logloss / (rate * math.log(rate) + (1 - rate) * math.log1p(-rate)),
            calibration=predicted / clicks,
            pr_auc=ranking.average_precision(),
        )

    def curves(self) -> Curves:
        return self._ranking().curves()

    def _totals(self) -> list[float]:
        return self._world.total(self.sums.cpu()).tolist()

    def _ranking(self) -> Ranking:
        if self._totals()[0] <= EXACT_ROWS:
            logits, labels = zip(*self._world.gather(self._kept()), strict=True)
            return Ranking.of_rows(torch.cat(logits), torch.cat(labels))
        self._bin_kept_rows()
        return Ranking.of_histogram(self._world.total(self.counts))

    def _kept(self) -> tuple[Tensor, Tensor]:
        if not self.logits:
            return torch.zeros(0), torch.zeros(0, dtype=torch.uint8)
        return torch.cat(self.logits).cpu(), torch.cat(self.labels).cpu()

    def _bin_kept_rows(self) -> None:
        self.counts = self.counts + histogram(*self._kept())
        self.logits, self.labels, self._kept_rows = [], [], 0
