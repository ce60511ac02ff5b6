"""Scores over all rows, as mixins for a class that holds their state: torchmetrics' `Metric`, or `States`.

torchmetrics has no log loss, calibration or normalised entropy, and weighs no rows. Its AUROC and average
precision pass logits through a sigmoid, which ties large ones, but only in batches where some lie outside
[0, 1]. Ours rank the logits themselves, in memory that does not grow past a fixed number of rows.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from recsys.metrics.scores import Scores

# Up to this many rows, over all ranks, every logit is kept. More are counted in a histogram.
EXACT_ROWS = 5_000_000
HISTOGRAM_BINS = 2**20
# Bins are even in asinh(logit): narrow near zero, yet reaching logits of ±1,490.
_HISTOGRAM_REACH = 8.0
_ROC_POINTS = 512
_CALIBRATION_GROUPS = 10


class Curves(NamedTuple):
    """The ROC curve, and for about equally large groups of rows their mean prediction and mean label."""

    false_positive_rates: list[float]
    true_positive_rates: list[float]
    predicted: list[float]
    observed: list[float]


class _Mixin:
    full_state_update: bool | None = False
    # The class that holds the state provides these.
    add_state: Any
    distributed_available_fn: Any
    process_group: Any
    sync_context: Any
    sync_on_compute: bool


class Totals(_Mixin):
    """Sums the rows, then by weight the rows, the clicks, the predicted clicks and the loss, then bad labels.

    Args:
        soft: Take labels from 0 to 1. A row is then that much of a positive, and the rest of a negative.
    """

    totals: Tensor

    def __init__(self, *, soft: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.soft = soft
        self.add_state("totals", torch.zeros(6, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """All are `[rows]`, and the labels are 0 or 1."""
        logits, labels, weights = _checked(logits, labels, weights)
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        bad = labels != labels.clamp(0, 1) if self.soft else (labels != 0) & (labels != 1)
        weighted = (weights * term for term in (labels, logits.sigmoid(), losses))
        # Not in place: the module around this one may have been cast to 16 bits, or reset in inference mode.
        self.totals = self.totals + torch.stack([torch.ones_like(labels), weights, *weighted, bad]).sum(1)

    def _sums(self) -> Tensor:
        """The labels are checked only now, so that `update` need not wait for the device."""
        if bad := int(self.totals[5]):
            raise ValueError(f"labels must be {'from 0 to' if self.soft else '0 or'} 1, and {bad:,} are not")
        return self.totals[1:5]

    def _normalized_entropy(self) -> Tensor:
        rows, clicks, _, loss = self._sums()
        return -loss / (clicks * (clicks / rows).log() + (rows - clicks) * (-clicks / rows).log1p())


def _checked(outputs: Tensor, labels: Tensor, weights: Tensor | None) -> list[Tensor]:
    parts = [outputs.detach(), labels, torch.ones_like(labels) if weights is None else weights]
    if outputs.dim() != 1 or any(part.shape != outputs.shape for part in parts):
        shapes = ", ".join(str(list(part.shape)) for part in (outputs, labels, weights) if part is not None)
        raise ValueError(f"outputs, labels and any weights must be [rows], got {shapes}")
    return [part.double() for part in parts]


class SquaredErrors(_Mixin):
    """Sums the rows, their weights and their weighted squared errors."""

    totals: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("totals", torch.zeros(3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        predictions, labels, weights = _checked(predictions, labels, weights)
        terms = [torch.ones_like(labels), weights, weights * (predictions - labels).square()]
        self.totals = self.totals + torch.stack(terms).sum(1)


class Ranking(Totals):
    """Also keeps logits, each with its numbers of negative and positive rows."""

    # Otherwise `forward` would add rows without `update` ever seeing them all.
    full_state_update: bool | None = True
    logits: list[Tensor]
    negatives: list[Tensor]
    positives: list[Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._uncounted = 0
        for name in ("logits", "negatives", "positives"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        super().update(logits, labels, weights)
        self.logits.append(logits.detach().to(torch.float32, copy=True))
        shares, factors = labels.float(), 1 if weights is None else weights.float()
        self.positives.append(shares * factors)
        self.negatives.append((1 - shares) * factors)
        self._uncounted += len(labels)
        if self._uncounted > EXACT_ROWS // 8:  # Counting takes a pass over the batches.
            self._uncounted = 0
            if sum(map(len, self.logits)) > EXACT_ROWS:
                self._bin()

    def sync(self, *arguments: Any, **options: Any) -> None:
        # The ranks first agree on whether there are few enough rows to exchange.
        if options.get("should_sync", True) and self.distributed_available_fn():
            rows = self.totals[:1].clone()
            torch.distributed.all_reduce(rows, group=options.get("process_group") or self.process_group)
            if rows > EXACT_ROWS and self.logits:
                self._bin()
        super().sync(*arguments, **options)  # type: ignore[misc]

    def _bin(self) -> None:
        self.logits, self.negatives, self.positives = ([part.float()] for part in self._groups(binned=True))

    def _groups(self, *, binned: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct logits, the highest first, with their negatives and positives."""
        logits, negatives, positives = map(_joined, (self.logits, self.negatives, self.positives))
        if binned or self.totals[0] > EXACT_ROWS:
            width = 2 * _HISTOGRAM_REACH / HISTOGRAM_BINS
            bins = (logits.double().nan_to_num().asinh() / width).floor()
            logits = ((bins.clamp(-HISTOGRAM_BINS / 2, HISTOGRAM_BINS / 2 - 1) + 0.5) * width).sinh()
        # As integers in falling order, which a CPU sorts many times faster.
        bits = logits.float().view(torch.int32)
        keys, groups = ((bits & 0x7FFFFFFF) * -bits.sign()).unique(return_inverse=True)
        distinct = logits.new_empty(len(keys)).scatter_(0, groups, logits)
        negatives, positives = groups.bincount(negatives.double()), groups.bincount(positives.double())
        weighs = negatives + positives > 0
        return distinct[weighs], negatives[weighs], positives[weighs]

    def _auc(self) -> Tensor:
        return _area(*self._groups()[1:]).masked_fill(self._sums()[2].isnan(), math.nan)

    def _pr_auc(self) -> Tensor:
        return _average_precision(*self._groups()[1:]).masked_fill(self._sums()[2].isnan(), math.nan)

    def _scores(self) -> Scores:
        weight, clicks, predicted, loss = self._sums().tolist()
        rows = int(self.totals[0])
        if not weight:
            return Scores(None, None, rows, "every row weighs 0" if rows else "there are no rows")
        if not math.isfinite(logloss := loss / weight):
            return Scores(None, logloss, rows, "some predictions are not finite")
        if clicks in (0, weight):
            return Scores(None, logloss, rows, f"every label is {'positive' if clicks else 'negative'}")
        _, negatives, positives = self._groups()
        return Scores(
            _area(negatives, positives).item(),
            logloss,
            rows,
            normalized_entropy=self._normalized_entropy().item(),
            calibration=predicted / clicks,
            pr_auc=_average_precision(negatives, positives).item(),
        )

    def curves(self) -> Curves:
        """With one class only, the ROC curve has no points. With no rows that weigh, neither has."""
        with self.sync_context(should_sync=self.sync_on_compute):
            logits, negatives, positives = (part.cpu() for part in self._groups())
        if not len(logits):
            return Curves([], [], [], [])
        false_rates, true_rates = _roc(negatives, positives)
        # Points evenly spaced along the curve, so that its steep start is drawn as well as its flat end.
        travelled = false_rates + true_rates
        marks = torch.linspace(0, 2, _ROC_POINTS if travelled.isfinite().all() else 0, dtype=torch.float64)
        kept = torch.searchsorted(travelled, marks).unique()

        rows = negatives + positives
        groups = ((rows.cumsum(0) - rows / 2) / rows.sum() * _CALIBRATION_GROUPS).long()
        sizes, predicted, observed = map(groups.bincount, (rows, rows * logits.sigmoid(), positives))
        means = ((sums / sizes)[sizes > 0].tolist() for sums in (predicted, observed))
        return Curves(false_rates[kept].tolist(), true_rates[kept].tolist(), *means)


def _joined(parts: list[Tensor] | Tensor) -> Tensor:
    """torchmetrics joins a list as the ranks exchange it."""
    if isinstance(parts, Tensor):
        return parts
    if not parts:
        raise ValueError("there are no rows to score; call update first")
    return torch.cat(parts)


def _area(negatives: Tensor, positives: Tensor) -> Tensor:
    false_rates, true_rates = _roc(negatives, positives)
    return torch.trapezoid(true_rates, false_rates)


def _roc(negatives: Tensor, positives: Tensor) -> tuple[Tensor, Tensor]:
    false_rates, true_rates = (pad(rows.cumsum(0) / rows.sum(), (1, 0)) for rows in (negatives, positives))
    return false_rates, true_rates


def _average_precision(negatives: Tensor, positives: Tensor) -> Tensor:
    found, wrong = positives.cumsum(0), negatives.cumsum(0)
    return (positives * found / (found + wrong)).sum() / found[-1]
