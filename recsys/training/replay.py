"""Replaying a training step as a CUDA graph, with each batch copied in while the step before it runs."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from recsys.data import Batch
from recsys.torch_private import clear_cublas_workspaces

Batches = Sequence[tuple[Batch, int]]
# Unused room is sorted like any id, so there is little of it; a batch that needs more causes a new capture.
HEADROOM = 1.1


@dataclass
class _Slot:
    """Input buffers on the device, and the graph that reads them."""

    batches: list[tuple[Batch, int]]
    warm: bool = False
    graph: torch.cuda.CUDAGraph | None = None
    loss: Tensor | None = None
    filled: torch.cuda.Event = field(default_factory=torch.cuda.Event)
    used: torch.cuda.Event = field(default_factory=torch.cuda.Event)


class Replay:
    """Calls `run(batches, rows)`, which must not wait for the device, through two graphs in turn.

    Every call is one real step: a slot's first runs eagerly, which compiles the kernels, and its second is
    captured. All calls must have the same batch sizes, first rows and `rows`; the numbers of ids may vary.
    """

    def __init__(self, run: Callable[[Batches, float], Tensor], device: torch.device) -> None:
        self._run, self._device = run, device
        self._copies = torch.cuda.Stream(device)
        self._slots: deque[_Slot] = deque()
        self._capacity = 0

    def __call__(self, batches: Batches, rows: float) -> Tensor:
        """`batches` are in pinned memory. The loss is overwritten by later calls."""
        most_ids = max(batch.sparse.values.shape[0] for batch, _ in batches)
        if not self._slots or most_ids > self._capacity:
            self._allocate(batches, most_ids)
        self._slots.rotate()
        slot, compute = self._slots[0], torch.cuda.current_stream(self._device)

        self._copies.wait_event(slot.used)
        with torch.cuda.stream(self._copies):
            for (buffer, _), (batch, _) in zip(slot.batches, batches, strict=True):
                buffer.copy_(batch, non_blocking=True)
        slot.filled.record(self._copies)
        compute.wait_event(slot.filled)

        if slot.warm and slot.graph is None:
            self._capture(slot, rows)
        if slot.graph is None:
            slot.loss, slot.warm = self._run(slot.batches, rows), True
        else:
            slot.graph.replay()
        slot.used.record(compute)
        assert slot.loss is not None
        return slot.loss

    def _allocate(self, batches: Batches, most_ids: int) -> None:
        # If every bag holds one id, the count is unlikely to vary, and the kernels have a faster rule for it.
        one_id_bags = most_ids == batches[0][0].sparse.offsets.shape[0] - 1
        self._capacity = most_ids if one_id_bags else int(most_ids * HEADROOM) + 1
        torch.cuda.synchronize(self._device)
        self._slots = deque(
            _Slot(
                [
                    (batch.to(self._device).with_capacity(self._capacity), first_row)
                    for batch, first_row in batches
                ]
            )
            for _ in range(2)
        )
        self._copies.wait_stream(torch.cuda.current_stream(self._device))

    def _capture(self, slot: _Slot, rows: float) -> None:
        # The graphs never run at once, so they share their working memory.
        pool = next((other.graph.pool() for other in self._slots if other.graph is not None), None)
        graph = torch.cuda.CUDAGraph()
        # cuBLAS keeps a workspace for each stream and thread. This way the pool holds the only ones.
        clear_cublas_workspaces()
        # The loader's threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            slot.loss = self._run(slot.batches, rows)
        clear_cublas_workspaces()
        slot.graph = graph
