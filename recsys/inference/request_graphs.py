"""A request's lookups and tower as a CUDA graph: one launch, with its copies in and out."""

import threading
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from recsys.cuda_graphs import GraphPool
from recsys.data.encode.records import RecordLayout
from recsys.data.encode.request import EncodedRequest
from recsys.jagged import JaggedBatch

BATCH_SIZES = (1, 8, 64, 512, 4096)
_IDS_IN_A_LIST = 64  # A graph has room for this many. Longer lists get another, with four times the room.
_CAPTURING = threading.Lock()  # A capture begins by waiting for the device, which would break another's.
Run = Callable[[Tensor, JaggedBatch], Tensor]


class _RequestGraph:
    """For `size` rows, with room for so many ids in each feature of lists. Spare rows have empty bags."""

    def __init__(self, layout: RecordLayout, size: int, room: int, stream: torch.cuda.Stream) -> None:
        self._layout, self._room, self._stream = layout, room, stream
        self._lengths = np.zeros((len(layout.features), size), np.int32)
        ids = size * len(layout.singles) + room * len(layout.bags)
        counts = (size * layout.num_dense, self._lengths.size + 1, ids, ids if layout.weighted else 0)
        # The inputs lie in one buffer, each aligned for wide loads.
        *starts, end = accumulate((count + -count % 4 for count in counts), initial=0)
        self._spans = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        self._host = torch.zeros(end, dtype=torch.int32, pin_memory=True)
        self._dense, self._offsets, self._ids, self._weights = (
            part.numpy() for part in self._parts(self._host)
        )

    def capture(self, run: Run, pool: GraphPool) -> None:
        with torch.cuda.stream(self._stream):
            self._words = self._host.to(self._stream.device)
            dense, offsets, ids, weights = self._parts(self._words)
            sparse = JaggedBatch(
                ids,
                offsets,
                num_features=len(self._lengths),
                weights=weights if self._layout.weighted else None,
                padded=True,
                feature_capacity=self._room,
            )
            self._output = run(dense, sparse).cpu().pin_memory()  # This also compiles the kernels.

        def with_copies() -> None:
            self._words.copy_(self._host, non_blocking=True)
            self._output.copy_(run(dense, sparse), non_blocking=True)

        self._graph = pool.capture(with_copies)

    def __call__(
        self, dense: np.ndarray, ids: np.ndarray, lengths: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        rows = len(dense)
        self._dense[:rows], self._ids[: len(ids)] = dense, ids
        self._lengths[:, :rows], self._lengths[:, rows:] = lengths, 0
        self._lengths.cumsum(out=self._offsets[1:])
        if weights is not None:
            self._weights[: len(ids)] = weights
        with torch.cuda.stream(self._stream):
            self._graph.replay()
        self._stream.synchronize()
        return self._output.numpy()[:rows].copy()

    def _parts(self, words: Tensor) -> tuple[Tensor, ...]:
        dense, offsets, ids, weights = (words[span] for span in self._spans)
        dense = dense.view(torch.float32).view(self._lengths.shape[1], self._layout.num_dense)
        return dense, offsets, ids, weights.view(torch.float32)


class RequestGraphs:
    """Graphs of `run`, which must not wait for the device. Each is captured when it is first needed."""

    def __init__(self, run: Run, layout: RecordLayout, device: torch.device) -> None:
        self._run, self._layout, self._stream = run, layout, torch.cuda.Stream(device)
        self._graphs: dict[tuple[int, int], _RequestGraph] = {}
        self._pool, self._lock = GraphPool(self._stream), threading.Lock()
        self._stream.wait_stream(torch.cuda.current_stream(device))  # On which the weights were copied.

    def __call__(self, request: EncodedRequest) -> np.ndarray:
        """It has at most as many rows as the largest of `BATCH_SIZES`."""
        ids, lengths, weights = request.repeated()
        size = next(size for size in BATCH_SIZES if size >= len(request))
        room, needed = size * _IDS_IN_A_LIST, lengths.sum(1).max()
        while room < needed:
            room *= 4
        with self._lock:
            if (size, room) not in self._graphs:
                with _CAPTURING:
                    graph = _RequestGraph(self._layout, size, room, self._stream)
                    graph.capture(self._run, self._pool)
                self._graphs[size, room] = graph
            return self._graphs[size, room](request.dense, ids, lengths, weights)
