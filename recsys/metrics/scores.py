"""The figures of one split, as they are stored, compared and shown."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from recsys.config.settings import MEAN

# What `trainer.select_by` and the picture can name, with its title and whether more is better.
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
        """The name of the figure that the task's loss lowers. None with no rows."""
        return next((name for name in ("logloss", "rmse", "rmsle") if getattr(self, name) is not None), None)

    @property
    def headline(self) -> str | None:
        return self.error if self.auc is None else "auc"

    def advantage_over(self, other: "TaskScores") -> float:
        """How much worse `other` is: in AUC, or without one in its error, as a share of this one."""
        if self.auc is not None or self.error is None:
            return (self.auc or 0) - (other.auc or 0)
        return getattr(other, self.error) / (getattr(self, self.error) or 1e-30) - 1

    def as_dict(self) -> dict[str, Any]:
        """Without the figures of other kinds of task, or of groups where there are none."""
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
    def is_finite(self) -> bool:
        errors = (getattr(own, own.error) for own in (self, *self.tasks.values()) if own.error)
        return all(map(math.isfinite, errors))

    def figure(self, select_by: str | None = None) -> tuple[str | None, float | None]:
        """The name and value of `FIGURE` or `LABEL.FIGURE`. By default AUC, or without one the error."""
        label, _, name = (select_by or "").rpartition(".")
        own = self.tasks.get(label, self)
        chosen = name or own.headline
        return chosen, None if chosen is None else getattr(own, chosen)

    def selection_score(self, select_by: str | None = None) -> float:
        """Orders models scored on the same rows, the best highest. NaN if the figure is undefined."""
        if select_by == MEAN:
            # The error's logarithm, so that a share of it counts as that much AUC, as in `advantage_over`.
            merits = [
                -math.log(getattr(own, own.error) or 1e-30) if own.auc is None else own.auc
                for own in self.tasks.values() or [self]
                if own.error
            ]
            return sum(merits) / len(merits) if merits else math.nan
        name, value = self.figure(select_by)
        if name is None or value is None:
            return math.nan
        return value if METRICS[name][1] else -value

    def worst_loss(self, other: "Scores") -> float:
        """The largest `advantage_over` of any task."""
        pairs = zip(self.tasks.values(), other.tasks.values(), strict=True)
        return max((own.advantage_over(theirs) for own, theirs in pairs), default=self.advantage_over(other))

    def as_dict(self) -> dict[str, Any]:
        tasks = {label: own.as_dict() for label, own in self.tasks.items()}
        return super().as_dict() | ({"tasks": tasks} if tasks else {})

    def in_full(self) -> str:
        """A line for each task, or for the only one a second line with what `str` leaves out."""
        if self.tasks:
            return "\n".join(f"{label}: {own}" for label, own in self.tasks.items())
        if self.pr_auc is None:
            return str(self)
        return (
            f"{self}\nnormalised entropy {self.normalized_entropy:.4f}, calibration {self.calibration:.3f}, "
            f"PR-AUC {self.pr_auc:.4f}"
        )
