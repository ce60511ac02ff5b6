"""What a tower's outputs mean. Each task has a label, a loss, a prediction and metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.config.settings import TASK_KINDS
from recsys.layers import softmax_loss

if TYPE_CHECKING:
    from recsys.models.task_metrics import ModelMetrics

_LEAST_RATE = 1e-4
# From outputs and labels to each row's loss. All are `[rows]`.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Task:
    """One label. `center + scale * output` is its logit, its value, or log(1 + its value).

    Attributes:
        weight: Its share of the loss.
        negative_rate: The share of its negatives that the training log kept.
        custom_loss: A user's, in place of the kind's. Only training needs it, so it is not stored.
    """

    KINDS: ClassVar[Sequence[str]] = tuple(TASK_KINDS)
    # Whether a step gives every row of the tables a gradient, so that weight decay would reach them all.
    TOUCHES_ALL_ROWS: ClassVar[bool] = False

    label: str | None = None
    kind: str = "binary"
    weight: float = 1.0
    center: float = 0.0
    scale: float = 1.0
    negative_rate: float = 1.0
    custom_loss: Loss | None = None

    def __post_init__(self) -> None:
        if self.kind not in self.KINDS:
            raise ValueError(f"a task's kind must be one of {', '.join(self.KINDS)}, got {self.kind!r}")
        is_finite = all(map(math.isfinite, (self.weight, self.center, self.scale)))
        if not (is_finite and self.weight >= 0 and self.scale > 0 and 0 < self.negative_rate <= 1):
            raise ValueError(f"a number of {self} is out of range")

    @property
    def is_regression(self) -> bool:
        return self.kind in ("regression", "log_regression")

    @property
    def error(self) -> str:
        """The metric that its loss lowers."""
        return TASK_KINDS[self.kind][0] if self.is_regression else "logloss"

    def centred(self, mean: float, deviation: float) -> Self:
        """An output of 0 then predicts the mean, and the loss does not depend on a regression's unit."""
        if self.is_regression:
            return replace(self, center=mean, scale=deviation or 1.0)
        rate = min(max(mean, _LEAST_RATE), 1 - _LEAST_RATE)
        return replace(self, center=math.log(rate / (1 - rate)))

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """All are `[rows]`. Summed over the rows."""
        outputs = outputs.float()
        if self.custom_loss is not None:
            return _summed(self.custom_loss, self._on_full_log(outputs), self.target(labels), weights)
        if self.is_regression:
            # A half, so that its gradient is the residual, as the log loss's is.
            errors = (outputs - (self.target(labels) - self.center) / self.scale).square() / 2
            return (errors if weights is None else errors * weights).sum()
        logits = outputs + self.center if self.center else outputs
        return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def target(self, labels: Tensor) -> Tensor:
        return labels.log1p() if self.kind == "log_regression" else labels

    def estimate(self, outputs: Tensor) -> Tensor:
        """On the full log: the logit, or what `target` gives."""
        values = self._on_full_log(outputs)
        return values.clamp(min=0) if self.kind == "log_regression" else values

    def predict(self, outputs: Tensor) -> Tensor:
        values = self.estimate(outputs)
        if not self.is_regression:
            return values.sigmoid()
        return values.expm1() if self.kind == "log_regression" else values

    def _on_full_log(self, outputs: Tensor) -> Tensor:
        offset = self.center + math.log(self.negative_rate)
        return outputs * self.scale + offset if offset or self.scale != 1 else outputs


@dataclass(frozen=True)
class RetrievalTask(Task):
    """The label is the item that was taken, and the outputs are the queries' and the candidates' vectors."""

    KINDS = ("retrieval",)
    TOUCHES_ALL_ROWS = True

    kind: str = "retrieval"

    def loss(self, outputs: Any, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The cross-entropy over all items, or with `weights` its estimate from a sample.

        Args:
            labels: The candidate that each query took. Further queries are padding.
            weights: `[2, candidates]`: how often each was drawn, and the log of its chance in a draw.
        """
        queries, items = outputs[0][: len(labels)], outputs[1]
        if weights is None:
            return softmax_loss(queries, items, labels).sum()
        times, log_chances = weights
        losses = softmax_loss(queries, items, labels, times.log() - log_chances)
        # The target's other draws are taken out of the denominator, as an item is not its own negative.
        return (losses + torch.log1p((1 - times[labels]) * torch.expm1(-losses.clamp(min=0)))).sum()


def row_losses(loss: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    """Any other shape would be broadcast against the rows' weights, or be divided by the rows twice."""
    losses = loss(outputs, labels)
    if not isinstance(losses, Tensor) or losses.shape != outputs.shape:
        found = list(losses.shape) if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise ValueError(
            f'a loss must return one number for each row, [batch], as with reduction="none", but for '
            f"{len(outputs)} rows it gave {found}"
        )
    return losses


def _summed(loss: Loss, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    if not len(outputs):  # One rank's share of an epoch's last batch.
        return outputs.sum()
    if weights is None:
        return row_losses(loss, outputs, labels).sum()
    # The 0 that stands in for an empty label may give a loss and a gradient of NaN, which no factor clears.
    counted = weights != 0
    losses = row_losses(loss, outputs.where(counted, outputs.detach()), labels)
    return (losses.where(counted, 0) * weights).sum()


@dataclass(frozen=True)
class Tasks:
    """A model's tasks. Where negatives were down-sampled, they are the first task's.

    Attributes:
        named: Whether they come from `dataset.labels`. Outputs and labels are then `[rows, tasks]`, with NaN
            for an empty label. With `dataset.label` there is one task, and they are `[rows]`.
    """

    members: Sequence[Task] = (Task(),)
    named: bool = False

    @property
    def labels(self) -> list[str]:
        return [str(task.label) for task in self.members]

    @property
    def output_names(self) -> list[str]:
        return self.labels if self.named else ["probability"]

    def shape(self, rows: int) -> tuple[int, ...]:
        """That of the outputs, the labels and the predictions."""
        return (rows, len(self.members)) if self.named else (rows,)

    def columns(self, values: Tensor) -> Sequence[Tensor]:
        """Outputs, labels or predictions as `[rows]` for each task."""
        return values.unbind(1) if self.named else [values]

    def loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Summed over the rows, and over the tasks by their weights."""
        # The first task learns the down-sampled odds, and is corrected later. That cannot serve the rest,
        # nor any loss but the log loss.
        first = weights if self.members[0].custom_loss is None else self.as_full_log(labels, weights)
        if not self.named:  # No label is empty, so a step is spared the kernels of the mask and the sum.
            return self.members[0].loss(outputs, labels, first)
        restored, losses = self.as_full_log(labels, weights), []
        columns = zip(self.members, self.columns(outputs.float()), self.columns(labels), strict=True)
        for at, (task, output, label) in enumerate(columns):
            counted, factors = ~label.isnan(), restored if at else first
            factors = counted.float() if factors is None else counted * factors
            losses.append(task.weight * task.loss(output, label.nan_to_num(), factors))
        return torch.stack(losses).sum()

    def predict(self, outputs: Tensor) -> Tensor:
        if not self.named:
            return self.members[0].predict(outputs)
        return torch.stack([task.predict(outputs[:, at]) for at, task in enumerate(self.members)], dim=1)

    def metrics(self, *, down_sampled: bool = False, **options: Any) -> "ModelMetrics":
        """`down_sampled` says that the rows come from the training log. `options` are those of `States`."""
        from recsys.models.task_metrics import ModelMetrics  # It imports this module.

        return ModelMetrics(self, down_sampled, options)

    def as_full_log(self, labels: Tensor, weights: Tensor | None) -> Tensor | None:
        """Weights with which each kept negative also stands for those that were dropped."""
        if (rate := self.members[0].negative_rate) == 1:
            return weights
        factors = torch.where(self.columns(labels)[0] == 0, 1 / rate, 1.0)
        return factors if weights is None else factors * weights
