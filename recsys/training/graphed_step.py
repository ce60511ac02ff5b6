"""Replaying a training step as a CUDA graph, with each batch copied in while the step before it runs."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from recsys.cuda_graphs import Graph, GraphPool
from recsys.data import Batch
from recsys.ops.faults import refuse

Batches = Sequence[tuple[Batch, int]]
# Unused room is sorted like any id, so there is little of it; a batch that needs more causes a new capture.
HEADROOM = 1.1


@dataclass
class _Slot:
    """Input buffers on the device, and the graph that reads them."""

    batches: list[tuple[Batch, int]]
    graph: Graph[Tensor]  # gives the loss
    filled: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    used: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class GraphedStep:
    """Calls `run(batches, rows)`, which must not wait for the device, through two graphs in turn.

    Every call is one real step. The first runs eagerly, which compiles the kernels, and so does any that the
    graphs have no room for; they are then captured anew. All calls must have the same batch sizes, first rows
    and `rows`; the numbers of ids may vary.

    Args:
        was_refused: With sharded tables: whether the replay just begun has turned out to change nothing.
        has_lists: Whether some feature is unpooled, so that the ids of each need a bound too.
        prefetch: With cached tables: is given each batch once it is on the device, beside the step before.
    """

    def __init__(
        self,
        run: Callable[[Batches, float], Tensor],
        device: torch.device,
        was_refused: Callable[[], bool] | None = None,
        *,
        has_lists: bool = False,
        prefetch: Callable[[Batch], None] | None = None,
    ) -> None:
        self._run, self._device, self._was_refused = run, device, was_refused
        self._copies = torch.cuda.Stream(device)
        # Ahead of the step's side streams, whose work then only fills gaps.
        self._capturing = torch.cuda.Stream(device, priority=-1)
        self._slots: deque[_Slot] = deque()
        self._capacity = self._feature_capacity = 0
        self._has_lists, self._prefetch = has_lists, prefetch

    def __call__(self, batches: Batches, rows: float) -> Tensor:
        """`batches` are pinned, or lie ready on the device. The loss is overwritten by later calls."""
        most_ids = max(batch.sparse.values.shape[0] for batch, _ in batches)
        lists = [batch.sparse for batch, _ in batches if self._has_lists]
        in_a_feature = max((ids.feature_capacity or ids.most_ids_in_a_feature() for ids in lists), default=0)
        fits = most_ids <= self._capacity and in_a_feature <= self._feature_capacity
        # The other ranks cannot know that this batch is too large, unless this rank replays too.
        if self._slots and (fits or self._was_refused is not None):
            if not fits:
                refuse(self._device)
            loss = self._replay(batches if fits else ())
            if self._was_refused is None or not self._was_refused():
                return loss
        if in_a_feature > self._feature_capacity:
            self._feature_capacity = int(in_a_feature * HEADROOM) + 1
        return self._run_and_capture(batches, rows, most_ids)

    def forget(self) -> None:
        """Have the next call capture the step anew."""
        torch.cuda.synchronize(self._device)
        self._slots.clear()

    def _replay(self, batches: Batches) -> Tensor:
        self._slots.rotate()
        slot, compute = self._slots[0], torch.cuda.current_stream(self._device)
        self._copies.wait_event(slot.used)
        with torch.cuda.stream(self._copies):
            for (buffer, _), (batch, _) in zip(slot.batches, batches, strict=False):
                buffer.copy_(batch, non_blocking=True)
                if self._prefetch is not None:
                    self._prefetch(buffer)
        slot.filled.record(self._copies)
        compute.wait_event(slot.filled)
        loss = slot.graph.replay()
        slot.used.record(compute)
        return loss

    def _run_and_capture(self, batches: Batches, rows: float, most_ids: int) -> Tensor:
        if most_ids > self._capacity:
            # Bags of fixed sizes are likely to stay so, and the kernels have faster rules for them.
            fixed_sizes = not self._capacity and most_ids % max(batches[0][0].sparse.batch_size, 1) == 0
            self._capacity = most_ids if fixed_sizes else int(most_ids * HEADROOM) + 1
        self.forget()
        room = (self._capacity, self._feature_capacity if self._has_lists else None)
        buffers = [
            [(batch.to(self._device).with_capacity(*room), first) for batch, first in batches]
            for _ in range(2)
        ]
        loss, pool = self._run(buffers[0], rows), GraphPool(self._capturing)
        self._slots.extend(
            [_Slot(inputs, pool.capture(partial(self._run, inputs, rows))) for inputs in buffers]
        )
        return loss
