"""Work ahead of a consumer on background threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], *, share_of_cores: float = 1.0
) -> Iterator[Result]:
    """`map`, in order, with a bounded number of results waiting. NumPy and Arrow release the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(max(int(cores * share_of_cores), 1), _MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="recsys-data")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may close an abandoned generator from one of the pool's threads.
        pool.shutdown(wait=False, cancel_futures=True)
