"""Work ahead of a consumer on background threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from recsys.host import available_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_REUSED_BYTES = 30 << 20
_this_thread = threading.local()


class Threads(ThreadPoolExecutor):
    """Once it is shut down, work that has begun ends too, at its next item of `until_stopped`."""

    def __init__(self, count: int) -> None:
        self._stop = threading.Event()
        super().__init__(count, "recsys-data", become_worker, (self._stop,))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._stop.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, share_of_cores: float = 1.0
) -> Iterator[Result]:
    """`map`, in order, with a bounded number of results waiting. NumPy and Arrow release the GIL."""
    if hasattr(_this_thread, "stop"):  # It is a worker, and the others have the other cores.
        yield from map(function, until_stopped(items))
        return
    threads = min(max(int(available_cores(1) * share_of_cores), 1), _MAX_THREADS)
    pool = Threads(threads)
    try:
        yield from map_in_order(pool, function, items, 2 * threads)
    finally:
        # No waiting: the garbage collector may close an abandoned generator from one of the pool's threads.
        pool.shutdown(wait=False)


def map_in_order(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def become_worker(stop: threading.Event | None = None) -> None:
    _this_thread.stop = stop
    _reuse_memory()


@cache
def _reuse_memory() -> None:
    """Once glibc has freed a large block, it keeps smaller ones for reuse: see mallopt's manual."""
    bytes(_REUSED_BYTES)


def until_stopped(items: Iterable[Item]) -> Iterator[Item]:
    """So that neither an error nor Ctrl-C waits for a worker to get through a long file."""
    for item in items:
        if (stop := getattr(_this_thread, "stop", None)) and stop.is_set():
            raise CancelledError
        yield item
