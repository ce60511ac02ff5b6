"""The metrics of a model's tasks, accumulated batch by batch."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from recsys.config.dataset import NO_GROUP
from recsys.devices import HOST
from recsys.metrics import GroupRanking
from recsys.metrics.pooled import Curves
from recsys.metrics.scores import Scores, TaskScores
from recsys.metrics.states import ClickStates, RegressionStates
from recsys.models.tasks import Task, Tasks

if TYPE_CHECKING:
    from recsys.data import Batch


class TaskMetrics:
    """Those of one task: over all rows, and within groups if the rows have them."""

    def __init__(self, task: Task, options: dict[str, Any]) -> None:
        self.task, self._options = task, options
        self.pooled: Any = (
            RegressionStates(**options)
            if task.is_regression
            else ClickStates(soft=task.kind == "soft", **options)
        )
        self._grouped: GroupRanking | None = None

    def update(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None) -> None:
        estimates, targets = self.task.estimate(outputs), self.task.target(labels)
        if self.pooled.device != outputs.device:
            self.pooled.to(outputs.device)
        self.pooled.update(estimates, targets, weights)
        if groups is not None and not self.task.is_regression:
            self._grouped = self._grouped or GroupRanking(**self._options)
            counted = (groups != NO_GROUP) * (1.0 if weights is None else weights)
            self._grouped.update(estimates, targets, groups, counted)

    def compute(self) -> TaskScores:
        self.pooled.to(HOST)  # The ranks exchange them over gloo.
        scores = self.pooled.scores(self.task.error) if self.task.is_regression else self.pooled.scores()
        values = {name: value for name, value in vars(scores).items() if name != "tasks"}
        return TaskScores(**values | (self._grouped.compute()._asdict() if self._grouped else {}))


class ModelMetrics:
    """Scores every task on the rows that have its label."""

    def __init__(self, tasks: Tasks, down_sampled: bool, options: dict[str, Any]) -> None:
        self._tasks, self._down_sampled = tasks, down_sampled
        self._by_label = {str(task.label): TaskMetrics(task, options) for task in tasks.members}
        self.rows = 0

    def update(self, outputs: Tensor, batch: "Batch") -> None:
        """Every rank must call this at least once, if only with no rows."""
        assert batch.labels is not None
        tasks, self.rows = self._tasks, self.rows + len(outputs)
        weights = tasks.as_full_log(batch.labels, batch.weights) if self._down_sampled else batch.weights
        columns = zip(tasks.columns(outputs), tasks.columns(batch.labels), strict=True)
        for metrics, (output, label) in zip(self._by_label.values(), columns, strict=True):
            kept = ~label.isnan() if tasks.named else slice(None)  # A mask makes the host wait for a GPU.
            row_values = (None if part is None else part[kept] for part in (weights, batch.groups))
            metrics.update(output[kept], label[kept], *row_values)

    def compute(self) -> Scores:
        scores = {label: metrics.compute() for label, metrics in self._by_label.items()}
        return Scores(**vars(next(iter(scores.values()))), tasks=scores if self._tasks.named else {})

    def curves(self) -> dict[str, Curves]:
        """By label, for the tasks that have classes."""
        return {
            label: metrics.pooled.to(HOST).curves()
            for label, metrics in self._by_label.items()
            if not metrics.task.is_regression
        }
