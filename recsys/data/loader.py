"""Batches of a split, for one rank."""

from collections.abc import Iterator

import numpy as np
import torch

from recsys.data.batch import Batch
from recsys.data.prefetch import map_ahead
from recsys.data.shuffle import ShuffledOrder
from recsys.data.split import Split

# A thread builds several steps at once, so that it seldom takes the GIL from the training loop.
_TASK_ROWS = 65_536
_MAX_TASK_STEPS = 64
_MAX_TASK_BYTES = 16 * 2**20  # So that long bags neither fill pinned memory nor delay an epoch's first step.


class Loader:
    """Yields every row once per epoch, in global batches that do not depend on the world size.

    Each rank gets a contiguous slice of each global batch. Slices differ by at most one row and may be
    empty, so all ranks take the same number of steps.

    Args:
        batch_size: Rows per step over all ranks. An epoch's last batch may be smaller.
        shuffle: Draw a new order for each epoch, from `seed` and the epoch's number.
        pin_memory: Build batches in page-locked memory, for the current CUDA device.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        pin_memory: bool = False,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is outside a world of size {world_size}")
        self.split = split
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.pin_memory = pin_memory
        self._rows = len(split)
        self._steps = -(-self._rows // batch_size)

    def __len__(self) -> int:
        """Steps per epoch."""
        return self._steps

    def global_rows(self, step: int) -> int:
        """The number of rows in the batch of `step`, over all ranks."""
        if not 0 <= step < self._steps:
            raise ValueError(f"step {step} is outside an epoch of {len(self)} steps")
        return min(self.batch_size, self._rows - step * self.batch_size)

    def rows_before(self, step: int) -> int:
        """The number of rows that lower ranks hold in `step`: where this rank's slice starts in the batch."""
        return self._slice(step).start

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        """This rank's batches from `start_step` on. Skipped steps are not read."""
        if not 0 <= start_step <= len(self):
            raise ValueError(f"start_step {start_step} is outside an epoch of {len(self)} steps")
        order = None
        if self.shuffle:
            order = ShuffledOrder(self._rows, seed=self.seed, epoch=epoch, read_ahead=self.split.read_ahead)
        device = torch.cuda.current_device() if self.pin_memory else None

        def read(steps: range) -> list[Batch]:
            if device is not None:
                # A new thread starts on device 0, where pinning would make every rank open a context.
                torch.cuda.set_device(device)
            start = steps.start * self.batch_size
            stop = start + len(steps) * self.global_rows(steps.start)
            rows = np.arange(start, stop) if order is None else order.rows(start, stop)
            own_rows = rows.reshape(len(steps), -1)[:, self._slice(steps.start)]
            return self.split.read(own_rows, pin_memory=self.pin_memory)

        for batches in map_ahead(read, self._tasks(start_step), share_of_cores=0.5):
            yield from batches

    def _slice(self, step: int) -> slice:
        share, extra = divmod(self.global_rows(step), self.world_size)
        start = self.rank * share + min(self.rank, extra)
        return slice(start, start + share + (self.rank < extra))

    def _tasks(self, start_step: int) -> Iterator[range]:
        """Runs of steps whose batches have one size."""
        full_steps = self._rows // self.batch_size
        rows = min(_TASK_ROWS, int(_MAX_TASK_BYTES / self.split.row_bytes) * self.world_size)
        length = min(max(rows // self.batch_size, 1), _MAX_TASK_STEPS)
        for step in range(start_step, full_steps, length):
            yield range(step, min(step + length, full_steps))
        if start_step <= full_steps < len(self):
            yield range(full_steps, len(self))
