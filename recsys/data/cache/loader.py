"""Batches of a split for one rank, in seeded orders that need little memory however many rows there are."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from recsys.data.arrays import permutation
from recsys.data.batch import Batch
from recsys.data.cache.device_split import DeviceSplit, arrays_of
from recsys.data.cache.shards import ShardedSplit, exchanging
from recsys.data.cache.split import Split
from recsys.data.prefetch import map_ahead, map_in_order
from recsys.devices import free_memory

BLOCK_ROWS = 2048
WINDOW_BLOCKS = 512
# A thread builds several steps at once, so that it seldom takes the GIL from the training loop.
_TASK_ROWS = 65_536
_MAX_TASK_STEPS = 64
_MAX_TASK_BYTES = 16 * 2**20  # So that long bags neither fill pinned memory nor delay an epoch's first step.


class BaseLoader(ABC):
    """Yields every row once per epoch, in global batches that do not depend on the world size.

    Each rank gets a contiguous slice of each global batch. It may be empty, so that all ranks take the same
    number of steps.

    Args:
        batch_size: Rows per step over all ranks. An epoch's last batch may be smaller.
        shuffle: Draw a new order for each epoch, from `seed` and the epoch's number.
        pin_memory: Build batches in page-locked memory, for the current CUDA device.
    """

    def __init__(
        self,
        split: Sized,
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
        self.split: Any = split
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

    @abstractmethod
    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        """This rank's batches from `start_step` on. Skipped steps are not read."""

    @abstractmethod
    def _slice(self, step: int) -> slice:
        """This rank's rows of the batch."""


class Loader(BaseLoader):
    """Of a `Split`. The ranks' slices differ by at most one row."""

    split: Split
    _copy: DeviceSplit | None = None

    def keep_on(self, device: torch.device) -> bool:
        """From now on gather the batches there, if the split takes at most half of its free memory."""
        if type(self.split) is not Split:  # It makes batches in its own way.
            return False
        if 2 * sum(array.nbytes for array in arrays_of(self.split).values()) <= free_memory(device):
            self._copy = DeviceSplit(self.split, device)
        return self._copy is not None

    def sample(self, step: int) -> Batch:
        """As many rows as all ranks have in `step`, from all over the split."""
        rows = self.global_rows(step)
        return self.split.read(np.arange(rows)[None] * (self._rows // rows))[0]

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        if not 0 <= start_step <= len(self):
            raise ValueError(f"start_step {start_step} is outside an epoch of {len(self)} steps")
        order, copy = None, self._copy
        if self.shuffle:
            read_ahead = self.split.read_ahead if copy is None else lambda start, stop: None
            order = ShuffledOrder(self._rows, seed=self.seed, epoch=epoch, read_ahead=read_ahead)
        device = torch.cuda.current_device() if self.pin_memory else None

        split, pins = self.split, self.pin_memory
        sharded = split if isinstance(split, ShardedSplit) and split.ranks else None

        def on_device(work: Callable[[], list[Batch]]) -> list[Batch]:
            if device is not None:
                # A new thread starts on device 0, where pinning would make every rank open a context.
                torch.cuda.set_device(device)
            return work()

        def read(steps: range) -> Any:
            start = steps.start * self.batch_size
            stop = start + len(steps) * self.global_rows(steps.start)
            rows = np.arange(start, stop) if order is None else order.rows(start, stop)
            rows = rows.reshape(len(steps), -1)
            if sharded is not None:
                slices = (self._slice_of(steps.start, rank) for rank in range(self.world_size))
                return sharded.offer([rows[:, part] for part in slices], pin_memory=pins)
            local = rows[:, self._slice(steps.start)]
            return on_device(lambda: copy.read(local) if copy else split.read(local, pin_memory=pins))

        # One thread keeps up with a device, and more would only contend for the GIL.
        tasks = map_ahead(read, self._tasks(start_step), share_of_cores=0 if copy else 0.5)
        # Ranks that stop at one step have begun the same exchanges, so those end by themselves.
        for batches in tasks if sharded is None else map_in_order(exchanging, on_device, tasks, 2):
            yield from batches

    def _slice(self, step: int) -> slice:
        return self._slice_of(step, self.rank)

    def _slice_of(self, step: int, rank: int) -> slice:
        share, extra = divmod(self.global_rows(step), self.world_size)
        start = rank * share + min(rank, extra)
        return slice(start, start + share + (rank < extra))

    def _tasks(self, start_step: int) -> Iterator[range]:
        """Runs of steps whose batches have one size."""
        full_steps = self._rows // self.batch_size
        rows = min(_TASK_ROWS, int(_MAX_TASK_BYTES / self.split.row_bytes) * self.world_size)
        length = min(max(rows // self.batch_size, 1), _MAX_TASK_STEPS)
        for step in range(start_step, full_steps, length):
            yield range(step, min(step + length, full_steps))
        if start_step <= full_steps < len(self):
            yield range(full_steps, len(self))


class ShuffledOrder:
    """One epoch's order of rows, which can be entered at any position, from any thread.

    Blocks of neighbouring rows are dealt at random into windows, and each window is shuffled row by row.
    So the disk is read in large pieces, and only a window or two need be in memory. Rows that fit in one
    window are shuffled uniformly.

    Args:
        read_ahead: Told the start and stop of each block, one window ahead of the reading where it can be.
    """

    def __init__(self, rows: int, *, seed: int, epoch: int, read_ahead: Callable[[int, int], None]) -> None:
        block_starts = permutation(-(-rows // BLOCK_ROWS), seed, epoch, 0) * BLOCK_ROWS
        windows = np.array_split(block_starts, -(-len(block_starts) // WINDOW_BLOCKS))
        sizes = [np.minimum(rows - starts, BLOCK_ROWS).sum() for starts in windows]
        self._bounds = np.cumsum([0, *sizes])
        self._lock = threading.Lock()
        self._windows: dict[int, Future[np.ndarray]] = {}
        # Its thread ends when this order is dropped.
        self._shuffler = ThreadPoolExecutor(1, thread_name_prefix="recsys-shuffle")

        def window_rows(window: int) -> np.ndarray:
            starts = np.sort(windows[window])
            for start in starts.tolist():
                read_ahead(start, min(start + BLOCK_ROWS, rows))
            # Sorting put the one short block last, so the rows that do not exist are past `sizes[window]`.
            places = permutation(int(sizes[window]), seed, epoch, window + 1)
            places += (starts - np.arange(len(starts)) * BLOCK_ROWS).take(places // BLOCK_ROWS)
            return places

        self._window_rows = window_rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The row numbers at positions `start` to `stop` of the epoch."""
        first, last = np.searchsorted(self._bounds, [start, stop - 1], side="right") - 1
        pieces = []
        for window in range(first, last + 1):
            before = self._bounds[window]
            pieces.append(self._window(window).result()[max(start - before, 0) : stop - before])
        return np.concatenate(pieces)

    def _window(self, window: int) -> Future[np.ndarray]:
        """Also starts on the next one, for which every reader would otherwise wait at once."""
        with self._lock:
            for wanted in range(window, min(window + 2, len(self._bounds) - 1)):
                if wanted not in self._windows:
                    self._windows[wanted] = self._shuffler.submit(self._window_rows, wanted)
            # A slower thread may still ask for the one before.
            self._windows = {kept: rows for kept, rows in self._windows.items() if kept >= window - 1}
            return self._windows[window]
