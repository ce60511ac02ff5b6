"""Prefetching with less of the host's time: batches of one shape are packed and unpacked by CUDA graphs."""

from collections.abc import Callable
from copy import copy
from weakref import ref

import torch
from torch import Tensor

from recsys.cuda_graphs import GraphPool
from recsys.kernels.common.arguments import Bags
from recsys.layers.lanes import Parcel

# Two batches may wait for their call while a third is in use, and the output of a fourth is still held.
MOST_RECORDINGS = 4
# Recording takes as long as many prefetches, so a shape must first come this often in a row.
PATIENCE = 8


class Recording:
    """Two graphs, and the one parcel that they fill.

    The exchange between them stays outside, because NCCL cannot be closed while a graph holds a collective.

    Attributes:
        shape: All that the graphs depend on.
        books: The parcel's, on the host.
    """

    def __init__(self) -> None:
        self.shape: object = None
        self._pool = GraphPool()
        self._lent: Callable[[], Parcel | None] = lambda: None

    def is_free(self) -> bool:
        return self._lent() is None

    def record(
        self,
        shape: object,
        bags: Bags,
        pack: Callable[[Bags], Parcel],
        unpack: Callable[[Parcel, Tensor], None],
    ) -> None:
        assert bags.offsets is not None
        self.shape = None
        with torch.inference_mode(False):
            self._ids, self._offsets = torch.empty_like(bags.ids), torch.empty_like(bags.offsets)
            packing = self._pool.capture(lambda: pack(bags._replace(ids=self._ids, offsets=self._offsets)))
            parcel = packing.output
            words = parcel.sent.words.new_empty(sum(parcel.capacities.sizes[1]))
            self.books = torch.empty_like(parcel.both_books, device="cpu", pin_memory=True)

            def unpack_and_copy() -> None:
                unpack(parcel, words)
                self.books.copy_(parcel.both_books, non_blocking=True)

            unpacking = self._pool.capture(unpack_and_copy)
        parcel.bags, parcel.is_reused = parcel.bags._replace(per_sample_weights=None), True
        # Only now, because the former graphs keep the pool alive until these have taken it over.
        self._graphs, self.shape = (packing, unpacking), shape

    def replay(self, bags: Bags, exchange: Callable[..., Tensor]) -> Parcel:
        """The parcel's tensors stay as they are for as long as the result is held."""
        parcel = copy(self._graphs[0].output)
        parcel.bags, self._lent = bags, ref(parcel)
        self._ids.copy_(bags.ids)
        self._offsets.copy_(bags.offsets)  # type: ignore[arg-type]
        self._graphs[0].replay()
        exchange(parcel.sent.words, *parcel.capacities.sizes, into=parcel.received.words)
        self._graphs[1].replay()
        return parcel


class Recordings:
    """Those of one layer on one device. Each rank uses its own when it can, whatever the others do."""

    def __init__(self) -> None:
        self._all: list[Recording] = []
        self._shape: object = None
        self._repeats = 0

    def free_one(self, shape: object) -> Recording | None:
        """None unless `shape` has been steady. The result may still have to be recorded for it."""
        self._shape, self._repeats = shape, self._repeats + 1 if shape == self._shape else 0
        if self._repeats < PATIENCE:
            return None
        found = next(filter(Recording.is_free, self._all), None)
        if found is None and len(self._all) < MOST_RECORDINGS:
            self._all.append(found := Recording())
        return found
