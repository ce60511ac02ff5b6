"""The scores of one split, as they are stored, compared and shown."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from recsys.config.settings import MEAN

# What `trainer.select_by` and the plots can name, with its title and whether more is better.
METRICS = {
    "auc": ("AUC", True),
    "gauc": ("GAUC", True),
    "ndcg": ("NDCG", True),
    "pr_auc": ("PR-AUC", True),
    "logloss": ("log loss", False),
    "rmse": ("RMSE", False),
    "rmsle": ("RMSLE", False),
}


@dataclass  # Not frozen: torchmetrics refuses a frozen result.
class TaskScores:
    """Those of one label. Checkpoints store these fields by name, so a new one needs a default.

    Attributes:
        logloss: None for a regression, and with no rows.
        auc_undefined: Why `auc` and the next three are None, where they are.
        normalized_entropy: The log loss over that of always predicting these rows' click rate.
        calibration: Predicted clicks over actual clicks.
        pr_auc: Average precision.
        groups: How many have both classes, and so count in `gauc`. None where rows have no group.
    """

    auc: float | None
    logloss: float | None
    rows: int
    auc_undefined: str | None = None
    normalized_entropy: float | None = None
    calibration: float | None = None
    pr_auc: float | None = None
    rmse: float | None = None
    rmsle: float | None = None
    gauc: float | None = None
    ndcg: float | None = None
    groups: int | None = None

    @property
    def error(self) -> str | None:
        """The name of the metric that the task's loss lowers. None with no rows."""
        return next((name for name in ("logloss", "rmse", "rmsle") if getattr(self, name) is not None), None)

    def advantage_over(self, other: "TaskScores") -> float:
        """How much worse `other` is: in AUC, or without one in its error, as a share of this one."""
        if self.auc is not None or self.error is None:
            return (self.auc or 0) - (other.auc or 0)
        return getattr(other, self.error) / (getattr(self, self.error) or 1e-30) - 1

    def as_dict(self) -> dict[str, Any]:
        """Without the metrics of other kinds of task, or of groups where there are none."""
        absent = {name for name in ("rmse", "rmsle") if getattr(self, name) is None}
        absent |= {"tasks", *(("gauc", "ndcg", "groups") if self.groups is None else ())}
        return {name: value for name, value in asdict(self).items() if name not in absent}

    def __str__(self) -> str:
        parts = [f"AUC undefined ({self.auc_undefined})"] if self.auc_undefined else []
        for name, (title, _) in METRICS.items():
            if name != "pr_auc" and (value := getattr(self, name)) is not None:
                parts.append(f"{title} {value:.4f}")
        return ", ".join([*parts, f"{self.rows:,} rows"])


@dataclass
class Scores(TaskScores):
    """With `dataset.labels`, the fields are the first task's, and `tasks` has those of all."""

    tasks: dict[str, TaskScores] = field(default_factory=dict)

    @property
    def per_task(self) -> list[TaskScores]:
        """One label is a list of one."""
        return list(self.tasks.values()) or [self]

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(getattr(task, task.error)) for task in self.per_task if task.error)

    def metric(self, select_by: str | None = None) -> tuple[str | None, float | None]:
        """The name and value of `METRIC` or `LABEL.METRIC`. By default AUC, or without one the error."""
        label, _, name = (select_by or "").rpartition(".")
        task = self.tasks.get(label, self)
        chosen = name or (task.error if task.auc is None else "auc")
        return chosen, None if chosen is None else getattr(task, chosen)

    def selection_score(self, select_by: str | None = None) -> float:
        """Orders models scored on the same rows, the best highest. NaN if the metric is undefined."""
        if select_by == MEAN:
            # The error's logarithm, so that a share of it counts as that much AUC, as in `advantage_over`.
            values = [
                -math.log(getattr(task, task.error) or 1e-30) if task.auc is None else task.auc
                for task in self.per_task
                if task.error
            ]
            return sum(values) / len(values) if values else math.nan
        name, value = self.metric(select_by)
        if name is None or value is None:
            return math.nan
        return value if METRICS[name][1] else -value

    def largest_drop(self, other: "Scores") -> float:
        """The largest `advantage_over` of any task."""
        return max(map(TaskScores.advantage_over, self.per_task, other.per_task))

    def as_dict(self) -> dict[str, Any]:
        tasks = {label: task.as_dict() for label, task in self.tasks.items()}
        return super().as_dict() | ({"tasks": tasks} if tasks else {})

    def in_full(self) -> str:
        """A line for each task, or for the only one a second line with what `str` leaves out."""
        if self.tasks:
            return "\n".join(f"{label}: {task}" for label, task in self.tasks.items())
        if self.pr_auc is None:
            return str(self)
        return (
            f"{self}\nnormalised entropy {self.normalized_entropy:.4f}, calibration {self.calibration:.3f}, "
            f"PR-AUC {self.pr_auc:.4f}"
        )
