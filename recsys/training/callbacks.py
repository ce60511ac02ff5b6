"""How anything watches a run or ends it: a user's code, and the built-in reports and early stopping."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from recsys.training.world import ALONE, World

if TYPE_CHECKING:
    from recsys.api.run import Run
    from recsys.training.progress import EpochResult, LossPoint


class Callback:
    """Subclass it, write the methods that you need, and give an instance to `fit(callbacks=[...])`.

    Under torchrun each rank calls those that it was given, with the same values.
    """

    def on_epoch_start(self, epoch: int) -> None:
        """Before an epoch's first step, or the first after a resume. `epoch` counts from 1."""

    def on_step(self, step: int, scalars: dict[str, float]) -> None:
        """At each point of the learning curve, some steps late, so that the host does not wait for a GPU.

        Args:
            step: The updates of the run up to that point.
            scalars: `loss`, the mean since the point before, and `lr_factor`, that of the schedule.
        """

    def on_epoch(self, epoch: int, scores: dict[str, Any] | None) -> bool | None:
        """After an epoch's validation and checkpoint. True ends training, as patience does.

        Args:
            scores: Like `run.metrics["valid"]`, so None with no validation rows.
        """
        return None

    def on_end(self, run: "Run") -> None:
        """Once the best model is tested and saved."""


class Callbacks:
    """Calls one rank's in order. All ranks must make the same calls, whatever callbacks each has.

    Attributes:
        error: The first that a callback raised. It is held until `raise_error`, so that the ranks can save a
            checkpoint first. That callback is not called again.
    """

    def __init__(self, members: Iterable[Callback] = (), world: World = ALONE) -> None:
        self._members, self._world = list(members), world
        self.error: Exception | None = None

    def on_epoch_start(self, epoch: int) -> None:
        self._call(lambda member: member.on_epoch_start(epoch))

    def on_step(self, point: "LossPoint") -> None:
        self._call(
            lambda member: member.on_step(point.step, {"loss": point.loss, "lr_factor": point.lr_factor})
        )

    def on_epoch(self, result: "EpochResult") -> bool:
        """Whether a callback of any rank ends training."""
        ends = self._call(lambda member: bool(member.on_epoch(result.epoch, result.as_dict()["valid"])))
        self.raise_error()
        return bool(self._world.largest(any(ends))[0])

    def on_end(self, run: "Run") -> None:
        self._call(lambda member: member.on_end(run))
        self.raise_error()

    def raise_error(self) -> None:
        """On every rank, if any holds one."""
        with self._world.together():
            if self.error is not None:
                raise self.error

    def _call(self, hook: Callable[[Callback], object]) -> list[object]:
        answers, working = [], []
        for member in self._members:
            try:
                answers.append(hook(member))
                working.append(member)
            except Exception as error:
                if self.error is None:
                    self.error = error
        self._members = working
        return answers
