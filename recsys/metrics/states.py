"""The scores of runs and commands, which do without torchmetrics.

It imports SciPy, torchvision and transformers wherever they are installed, which takes seconds.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from recsys.devices import HOST
from recsys.metrics.pooled import Ranking, SquaredErrors
from recsys.metrics.scores import Scores


class States:
    """The part of `torchmetrics.Metric` that the mixins use. Ranks sum their tensors and join their lists.

    Args:
        sync_on_compute: Whether all ranks of `process_group` score together. They must be on the CPU by then.
    """

    def __init__(self, *, process_group: Any = None, sync_on_compute: bool = True) -> None:
        self.process_group, self.sync_on_compute = process_group, sync_on_compute
        self.device = HOST
        self._names: list[str] = []

    def add_state(self, name: str, default: Tensor | list[Tensor], dist_reduce_fx: str) -> None:
        assert dist_reduce_fx == ("cat" if isinstance(default, list) else "sum")
        self._names.append(name)
        setattr(self, name, default)

    def to(self, device: torch.device) -> Self:
        for name, state in self._states().items():
            moved = [part.to(device) for part in state] if isinstance(state, list) else state.to(device)
            setattr(self, name, moved)
        self.device = device
        return self

    def distributed_available_fn(self) -> bool:
        return dist.is_available() and dist.is_initialized()

    def sync(self, *, should_sync: bool) -> None:
        if not (should_sync and self.distributed_available_fn()):
            return
        for name, state in self._states().items():
            gathered: list[Any] = [None] * dist.get_world_size(self.process_group)
            is_list = isinstance(state, list)
            dist.all_gather_object(gathered, torch.cat(state) if is_list else state, self.process_group)
            setattr(self, name, gathered if is_list else torch.stack(gathered).sum(0))

    @contextmanager
    def sync_context(self, *, should_sync: bool) -> Iterator[None]:
        """Within the block, the states are those of all ranks."""
        local = self._states()
        try:
            self.sync(should_sync=should_sync)
            yield
        finally:
            vars(self).update(local)

    def _states(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}


class ClickStates(Ranking, States):
    def scores(self) -> Scores:
        with self.sync_context(should_sync=self.sync_on_compute):
            return self._scores()


class RegressionStates(SquaredErrors, States):
    def scores(self, name: str) -> Scores:
        """With the error as the field `name`."""
        with self.sync_context(should_sync=self.sync_on_compute):
            rows, weight, squares = self.totals.tolist()
        error: Any = {name: math.sqrt(squares / weight)} if weight else {}
        return Scores(None, None, int(rows), **error)
