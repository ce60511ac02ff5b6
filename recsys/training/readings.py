"""Reading the loss and the fault flags some steps late, so that a GPU always has work queued."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# A reading is requested at least this often, and waited for this many steps later. The host is thus less
# than twice as far ahead of the device, which bounds the pinned batches that wait to be copied.
LAG_STEPS = 16


@dataclass(frozen=True)
class Reading:
    """The state after `step` updates of the run and `rows` rows of the epoch."""

    step: int
    rows: int
    loss_sum: float
    faulty: bool


class Readings:
    """Which step a reading is taken in depends on step numbers alone, so all ranks take it together."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, int, Tensor, Tensor, torch.cuda.Event | None]] = deque()

    def request(self, step: int, rows: int, loss_sum: Tensor, faulty: Tensor) -> None:
        """Queue a copy of the two 0-dim tensors behind the device's work."""
        # From a GPU, such a copy goes to pinned memory.
        sum_copy, faulty_copy = (part.to("cpu", non_blocking=True, copy=True) for part in (loss_sum, faulty))
        copied = torch.cuda.current_stream(loss_sum.device).record_event() if loss_sum.is_cuda else None
        self._pending.append((step, rows, sum_copy, faulty_copy, copied))

    def take(self, last_step: int) -> Iterator[Reading]:
        """Wait for those requested up to `last_step`, oldest first."""
        while self._pending and self._pending[0][0] <= last_step:
            step, rows, loss_sum, faulty, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            yield Reading(step, rows, loss_sum.item(), bool(faulty))
