"""Prefetching with less of the host's time: batches of one shape are packed and unpacked by CUDA graphs."""

from collections.abc import Callable
from copy import copy
from weakref import ref

import torch
from torch import Tensor

from recsys.cuda_graphs import GraphPool
from recsys.kernels.common.arguments import Bags
from recsys.layers.sharded.exchanges import RoutedIds

# Two batches may wait for their call while a third is in use, and the output of a fourth is still held.
MOST_BUFFERS = 4
# A capture takes as long as many prefetches, so a shape must first come this often in a row.
LEAST_REPEATS = 8


class GraphedRouting:
    """Two graphs, and the one set of buffers that they fill.

    The all-to-all between them stays outside, because NCCL cannot be closed while a graph holds a collective.

    Attributes:
        shape: All that the graphs depend on.
        headers: Of both messages, on the host.
    """

    def __init__(self) -> None:
        self.shape: object = None
        self._pool = GraphPool()
        self._last_result: Callable[[], RoutedIds | None] = lambda: None

    def is_free(self) -> bool:
        return self._last_result() is None

    def capture(
        self,
        shape: object,
        bags: Bags,
        pack: Callable[[Bags], RoutedIds],
        unpack: Callable[[RoutedIds, Tensor], None],
    ) -> None:
        assert bags.offsets is not None
        self.shape = None
        with torch.inference_mode(False):
            self._ids, self._offsets = torch.empty_like(bags.ids), torch.empty_like(bags.offsets)
            packing = self._pool.capture(lambda: pack(bags._replace(ids=self._ids, offsets=self._offsets)))
            routed = packing.output
            words = routed.sent.words.new_empty(sum(routed.capacities.sizes[1]))
            self.headers = torch.empty_like(routed.device_headers, device="cpu", pin_memory=True)

            def unpack_and_copy() -> None:
                unpack(routed, words)
                self.headers.copy_(routed.device_headers, non_blocking=True)

            unpacking = self._pool.capture(unpack_and_copy)
        routed.bags, routed.is_reused = routed.bags._replace(per_sample_weights=None), True
        # Only now, because the former graphs keep the pool alive until these have taken it over.
        self._packing, self._unpacking, self.shape = packing, unpacking, shape

    def replay(self, bags: Bags, all_to_all: Callable[..., Tensor]) -> RoutedIds:
        """The result's tensors stay as they are for as long as it is held."""
        routed = copy(self._packing.output)
        routed.bags, self._last_result = bags, ref(routed)
        self._ids.copy_(bags.ids)
        self._offsets.copy_(bags.offsets)  # type: ignore[arg-type]
        self._packing.replay()
        all_to_all(routed.sent.words, *routed.capacities.sizes, into=routed.received.words)
        self._unpacking.replay()
        return routed


class PrefetchGraphs:
    """Those of one layer on one device. Each rank uses its own when it can, whatever the others do."""

    def __init__(self) -> None:
        self._all: list[GraphedRouting] = []
        self._shape: object = None
        self._repeats = 0

    def free_one(self, shape: object) -> GraphedRouting | None:
        """None unless `shape` has been steady. The result may still have to be captured for it."""
        self._shape, self._repeats = shape, self._repeats + 1 if shape == self._shape else 0
        if self._repeats < LEAST_REPEATS:
            return None
        found = next(filter(GraphedRouting.is_free, self._all), None)
        if found is None and len(self._all) < MOST_BUFFERS:
            self._all.append(found := GraphedRouting())
        return found
