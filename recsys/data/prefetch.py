"""Work ahead of a consumer on background threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from recsys.devices import available_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8
_this_thread = threading.local()


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, share_of_cores: float = 1.0
) -> Iterator[Result]:
    """`map`, in order, with a bounded number of results waiting. NumPy and Arrow release the GIL."""
    if getattr(_this_thread, "is_worker", False):  # The other workers have the other cores.
        yield from map(function, items)
        return
    threads = min(max(int(available_cores(1) * share_of_cores), 1), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="recsys-data", initializer=become_worker)
    try:
        yield from map_in_order(pool, function, items, 2 * threads)
    finally:
        # No waiting: the garbage collector may close an abandoned generator from one of the pool's threads.
        pool.shutdown(wait=False, cancel_futures=True)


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


def become_worker() -> None:
    _this_thread.is_worker = True
