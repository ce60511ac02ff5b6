"""Scores over all rows, as torchmetrics classes: `update(logits, labels, weights=None)`, `compute()`."""

from torch import Tensor
from torchmetrics import Metric

from recsys.metrics.pooled import Ranking, SquaredErrors, Totals
from recsys.metrics.scores import Scores


class LogLoss(Totals, Metric):
    """The mean binary cross-entropy, in nats."""

    def compute(self) -> Tensor:
        rows, _, _, loss = self._sums()
        return loss / rows


class Calibration(Totals, Metric):
    """Predicted clicks over actual clicks."""

    def compute(self) -> Tensor:
        _, clicks, predicted, _ = self._sums()
        return predicted / clicks


class NormalizedEntropy(Totals, Metric):
    """The log loss over that of always predicting the rows' own click rate."""

    def compute(self) -> Tensor:
        return self._normalized_entropy()


class AUC(Ranking, Metric):
    """The area under the ROC curve. A tie counts half. NaN with one class, or a logit that is NaN."""

    def compute(self) -> Tensor:
        return self._auc()


class PRAUC(Ranking, Metric):
    """Average precision."""

    def compute(self) -> Tensor:
        return self._pr_auc()


class ClickMetrics(Ranking, Metric):
    """All of the above at once, as `Scores`."""

    def compute(self) -> Scores:
        return self._scores()


class RMSE(SquaredErrors, Metric):
    """The root of the mean squared error: `update(predictions, labels, weights=None)`."""

    def compute(self) -> Tensor:
        return (self.totals[2] / self.totals[1]).sqrt()
