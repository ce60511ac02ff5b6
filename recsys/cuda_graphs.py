"""Capturing work as CUDA graphs: for a training step, a request, and a sharded layer's prefetch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from recsys.torch_private import clear_cublas_workspaces

Output = TypeVar("Output")


@dataclass(frozen=True, eq=False)
class Graph(Generic[Output]):
    """Captured work, and what it returned. Each replay overwrites the tensors in that."""

    _graph: torch.cuda.CUDAGraph
    output: Output

    def replay(self) -> Output:
        self._graph.replay()
        return self.output


class GraphPool:
    """Captures graphs that never run at once, and so can share their working memory.

    Args:
        stream: The one to capture on, once the device is idle. Without it, capture is on the current stream
            and waits for nothing. That stream must then not be the default one, nor the work use cuBLAS.
    """

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        self._stream, self._handle = stream, torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Output]) -> Graph[Output]:
        """`work` must not wait for the device. Other threads may go on using it meanwhile."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # To free a dead model's graphs or host tables in the middle of a capture would end it.
        gc.disable()
        try:
            with self._capturing(graph):
                return Graph(graph, work())
        finally:
            if was_collecting:
                gc.enable()

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        if self._stream is None:
            # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
            graph.capture_begin(self._handle, capture_error_mode="relaxed")
            try:
                yield
            finally:
                graph.capture_end()
        else:
            # cuBLAS keeps a workspace for each stream and thread. This way the pool holds the only ones.
            clear_cublas_workspaces()
            with torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local"):
                yield
            clear_cublas_workspaces()
