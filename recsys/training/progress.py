"""How far a run has come. Checkpoints store these fields by name, so a new one needs a default."""

from dataclasses import dataclass, field
from typing import Any

from recsys.metrics import RetrievalScores, Scores


@dataclass(frozen=True)
class EpochResult:
    """`epoch` counts from 1. `step` is the number of updates from the start of the run to its end.

    `valid` is None in a run with no validation rows.
    """

    epoch: int
    step: int
    train_loss: float
    samples_per_second: float
    valid: Scores | None

    def as_dict(self) -> dict[str, Any]:
        """As `metrics.json` has it."""
        return vars(self) | {"valid": self.valid and self.valid.as_dict()}


@dataclass(frozen=True)
class LossPoint:
    """The mean training loss since the point before, and the schedule's factor in the last of those steps."""

    step: int
    loss: float
    lr_factor: float


@dataclass
class CurrentEpoch:
    """Totals, over all ranks, of the epoch that is under way: now, and at its latest `LossPoint`."""

    batches: int = 0
    rows: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    rows_at_point: int = 0
    loss_sum_at_point: float = 0.0


@dataclass
class Progress:
    """Row order, dropout and learning rates follow from the settings and this; none has state of its own."""

    step: int = 0
    current: CurrentEpoch = field(default_factory=CurrentEpoch)
    history: list[EpochResult] = field(default_factory=list)
    best_epoch: int | None = None
    losses: list[LossPoint] = field(default_factory=list)
    averaged_from: int | None = None  # An epoch; see averaging.py.

    @property
    def epoch(self) -> int:
        """The one that is under way or next, from 1."""
        return len(self.history) + 1

    @property
    def best(self) -> EpochResult | None:
        return None if self.best_epoch is None else self.history[self.best_epoch - 1]

    def latest_gain(self, select_by: str | None) -> float:
        """The latest epoch's gain over all before it, as a share of its score. 0 with nothing to compare."""
        scores = [epoch.valid.selection_score(select_by) for epoch in self.history if epoch.valid is not None]
        return (scores[-1] - max(scores[:-1])) / abs(scores[-1] or 1) if len(scores) > 1 else 0.0

    def best_network_epoch(self, select_by: str | None) -> int:
        """For a retriever, whose network may improve for long before that shows in its lists. Otherwise 0."""
        scores = {
            result.epoch: result.valid.network_score(select_by)
            for result in self.history
            if isinstance(result.valid, RetrievalScores)
        }
        return max(scores, key=scores.__getitem__, default=0)

    def add_loss_point(self, step: int, rows: int, lr_factor: float) -> None:
        """`current.loss_sum` is that of the epoch's first `rows` rows, which ended with `step`."""
        now = self.current
        loss = (now.loss_sum - now.loss_sum_at_point) / (rows - now.rows_at_point)
        self.losses.append(LossPoint(step, loss, lr_factor))
        now.rows_at_point, now.loss_sum_at_point = rows, now.loss_sum

    def finish_epoch(self, valid: Scores | None, select_by: str | None = None) -> EpochResult:
        """With no validation, the latest epoch is the best."""
        done = self.current
        result = EpochResult(
            self.epoch, self.step, done.loss_sum / done.rows, done.rows / done.seconds, valid
        )
        best = None if self.best is None else self.best.valid
        if (
            best is None
            or valid is None
            or valid.selection_score(select_by) > best.selection_score(select_by)
        ):
            self.best_epoch = result.epoch
        self.history.append(result)
        self.current = CurrentEpoch()
        return result
