"""Rows grouped by score, from which AUC, PR-AUC and the curves follow."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torchmetrics.utilities.compute import auc

HISTOGRAM_BINS = 2**20
# Bins are even in asinh(logit): narrow near zero, yet reaching logits of ±1,490.
_HISTOGRAM_REACH = 8.0
_ROC_POINTS = 512
_CALIBRATION_GROUPS = 10


@dataclass(frozen=True)
class Curves:
    """The ROC curve, and for about equally large groups of rows their mean prediction and mean label."""

    false_positive_rates: list[float]
    true_positive_rates: list[float]
    predicted: list[float]
    observed: list[float]


def histogram(logits: Tensor, labels: Tensor) -> Tensor:
    """int64 `[bins, 2]`: the negatives and positives of each bin, by rising logit."""
    position = (logits.double().nan_to_num().asinh() / _HISTOGRAM_REACH + 1) / 2
    bins = (position * HISTOGRAM_BINS).clamp(0, HISTOGRAM_BINS - 1).long()
    return _count(bins, labels, HISTOGRAM_BINS)


def _count(groups: Tensor, labels: Tensor, size: int) -> Tensor:
    return torch.bincount(2 * groups + labels, minlength=2 * size).view(size, 2)


class Ranking:
    """Groups of tied rows, the highest logit first. It works on logits, since a sigmoid ties large ones.

    The areas need a positive and a negative row.
    """

    def __init__(self, rising_logits: Tensor, counts: Tensor) -> None:
        self._logits = rising_logits.flip(0)
        self._negatives, self._positives = counts.flip(0).double().unbind(1)

    @classmethod
    def of_rows(cls, logits: Tensor, labels: Tensor) -> Self:
        distinct, groups = logits.unique(return_inverse=True)
        return cls(distinct, _count(groups, labels, len(distinct)))

    @classmethod
    def of_histogram(cls, counts: Tensor) -> Self:
        (bins,) = counts.any(1).nonzero(as_tuple=True)
        centres = ((bins.double() + 0.5) / HISTOGRAM_BINS * 2 - 1) * _HISTOGRAM_REACH
        return cls(centres.sinh(), counts[bins])

    def roc_auc(self) -> float:
        return auc(*self._roc()).item()

    def average_precision(self) -> float:
        found, wrong = self._positives.cumsum(0), self._negatives.cumsum(0)
        return ((self._positives * found / (found + wrong)).sum() / found[-1]).item()

    def curves(self) -> Curves:
        """With one class only, the ROC curve has no points."""
        false_rates, true_rates = self._roc()
        # Points evenly spaced along the curve, so that its steep start is drawn as well as its flat end.
        travelled = false_rates + true_rates
        marks = torch.linspace(0, 2, _ROC_POINTS if travelled.isfinite().all() else 0, dtype=torch.float64)
        kept = torch.searchsorted(travelled, marks).unique()

        rows = self._negatives + self._positives
        groups = ((rows.cumsum(0) - rows / 2) / rows.sum() * _CALIBRATION_GROUPS).long()
        sizes, predicted, observed = (
            groups.bincount(weights) for weights in (rows, rows * self._logits.sigmoid(), self._positives)
        )
        return Curves(
            false_rates[kept].tolist(),
            true_rates[kept].tolist(),
            (predicted / sizes)[sizes > 0].tolist(),
            (observed / sizes)[sizes > 0].tolist(),
        )

    def _roc(self) -> tuple[Tensor, Tensor]:
        false_rates, true_rates = (
            torch.cat([counts.new_zeros(1), counts.cumsum(0) / counts.sum()])
            for counts in (self._negatives, self._positives)
        )
        return false_rates, true_rates
