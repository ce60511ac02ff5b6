"""Run a function on each part of a log, on all cores. The results do not depend on where it ran."""

import gc
import io
import multiprocessing
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from recsys.data.errors import DataError
from recsys.data.prefetch import Item, Result, Threads, become_worker, map_in_order
from recsys.host import available_cores, host_memory

# Threads wait for the GIL beyond a few cores. Processes take seconds to start, which only a large log repays.
_FEWEST_PROCESSES, _LARGE_BYTES = 4, 1 << 29
_WORKER_BYTES = 1 << 30
_IDLE_SECONDS = 60  # After which a process ends, also if its parent was killed.
_ALIGNMENT = 64
# loky would take the files that a process maps for a leak, and start it anew.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
OTHERS = -1  # As the receiver of a copy from a leader that is rank 0.
Places = tuple[tuple[int, int], ...]  # The start and the size of each buffer in a file.


class Copy(NamedTuple):
    """A file in one rank's folder, which another lacks in its own."""

    path: Path
    sender: int
    receiver: int


class Workers:
    """Threads, or processes for a large log. When the block ends, none of them is at work.

    Args:
        folder: One that only the user can write to.
        sharers: How many processes share the cores. With None, this host's ranks.
    """

    ranks = 1  # Several do not share a disk, so an item goes to the rank that has its files.

    def __init__(self, folder: Path, sharers: int | None = 1) -> None:
        fitting = (host_memory() or 2**63) // _WORKER_BYTES
        self.folder, self._count = folder, min(available_cores(sharers), max(fitting, 2))
        self._threads = Threads(self._count)
        self._processes: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown()
        if self._processes is not None:
            self._processes.shutdown(kill_workers=True)

    def takes_turns(self, parts: int) -> bool:
        """Whether so few parts are done one by one by the caller, each of them with all threads."""
        return parts < max(min(self._count, _FEWEST_PROCESSES), 2)

    def deal(self, sizes: Sequence[float]) -> list[int]:
        """A rank for each item, so that each gets neighbours of about the same size in all."""
        ends = np.cumsum(sizes)
        return ((ends - np.divide(sizes, 2)) * self.ranks // (sum(sizes) + 1)).astype(int).tolist()

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        parts: int,
        size: int = 0,
        owners: Sequence[int] = (),
    ) -> Iterator[Result]:
        """In order. There are `parts` items, of about `size` bytes of work in all. `owners` are ranks."""
        if self.takes_turns(parts):
            return map(function, items)
        may_start = self._count >= _FEWEST_PROCESSES and not multiprocessing.current_process().daemon
        if self._processes is None and not (may_start and size >= _LARGE_BYTES):
            return map_in_order(self._threads, function, items, 2 * self._count)
        return self._in_processes(function, items)

    def on_each_rank(
        self, function: Callable[[Any], Result], items: Iterable[Any] | None = None
    ) -> list[Result]:
        """With an item for each rank, by default its number."""
        ranks = range(self.ranks)
        return list(self.map(function, ranks if items is None else items, parts=self.ranks, owners=ranks))

    def copy(self, copies: Iterable[Copy]) -> None:
        """Straight from rank to rank. With one rank there is nothing to copy."""

    def _in_processes(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        # Unlike `multiprocessing`, it does not fork a threaded process, or run the user's script again.
        from loky import ProcessPoolExecutor

        self._processes = self._processes or ProcessPoolExecutor(
            self._count, timeout=_IDLE_SECONDS, initializer=_start_process, env=_ENVIRONMENT
        )
        call = partial(_call, *store_function(function, self.folder))
        try:
            yield from map_in_order(self._processes, call, items, 2 * self._count)
        except BrokenExecutor as error:
            raise DataError(
                "a process that prepared the rows was killed, perhaps for lack of memory; run again. A "
                "ranker's training keeps the text that was parsed"
            ) from error


def _start_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends this process.
    become_worker()
    gc.freeze()  # loky collects once a second, which would walk every module.


def dump_message(value: object, roots: Sequence[Path] = (), **options: Any) -> bytes:
    """A path in one of `roots` will stand for the same name in that root of `load_message`."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> tuple[int, str] | None:
            for at, root in enumerate(roots):
                if isinstance(part, Path) and part.is_relative_to(root):
                    return at, str(part.relative_to(root))
            return None

    Pickler(file := io.BytesIO(), protocol=5, **options).dump(value)
    return file.getvalue()


def load_message(message: bytes | IO[bytes], roots: Sequence[Path], **options: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: tuple[int, str]) -> Path:
            return roots[place[0]] / place[1]

    return Unpickler(io.BytesIO(message) if isinstance(message, bytes) else message, **options).load()


def store_function(function: object, folder: Path, roots: Sequence[Path] = ()) -> tuple[Path, Places]:
    """Write it to a file, from which all processes map one copy of its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = dump_message(function, roots, buffer_callback=buffers.append)
    places = []
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for data in (memoryview(pickled), *(buffer.raw() for buffer in buffers)):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places.append((file.tell(), file.write(data)))
    return Path(file.name), tuple(places)


def map_function(path: Path, places: Places, roots: Sequence[Path] = ()) -> Any:
    whole = pa.memory_map(str(path)).read_buffer()
    pickled, *buffers = (whole.slice(*place) for place in places)
    return load_message(pickled.to_pybytes(), roots, buffers=buffers)


_last_function = lru_cache(1)(map_function)


def _call(path: Path, places: Places, item: object) -> Any:
    return _last_function(path, places)(item)
