"""Work on a second CUDA stream, beside that of the current one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Self

import torch


@cache
def _stream_for(index: int, urgent: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index, priority=-urgent)


class SideStream:
    """A block at whose end the current stream waits for all its branches. On a CPU they simply run in turn.

    A branch's results may be used only after the block. A CUDA graph keeps the branches apart.
    Each level of `urgent` has a stream of its own, whose kernels go ahead of those of lower levels.
    """

    def __init__(self, device: torch.device, *, urgent: int = 0) -> None:
        self._side = None
        if device.type == "cuda":
            # By index, because branches of different blocks rely on following each other.
            self._side = _stream_for(
                torch.cuda.current_device() if device.index is None else device.index, urgent
            )
        self._held: list[object] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._side is not None and self._held:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)
        self._held.clear()

    @contextmanager
    def branch(self, *inputs: object) -> Iterator[None]:
        """Follows what is queued so far. `inputs` are held, so that their memory is not reused too soon."""
        if self._side is None:
            yield
            return
        self._held.append(inputs)
        self._side.wait_stream(torch.cuda.current_stream(self._side.device))
        with torch.cuda.stream(self._side):
            yield


sort_stream: ContextVar[SideStream | None] = ContextVar("sort_stream", default=None)


@contextmanager
def sorting_ahead(device: torch.device) -> Iterator[None]:
    """Lookups in this block sort their ids for backward at once, beside the rest of it.

    Their ids must stay as they are until it ends, and backward must come after it.
    """
    with SideStream(device, urgent=True) as side_stream:
        token = sort_stream.set(side_stream)
        try:
            yield
        finally:
            sort_stream.reset(token)
