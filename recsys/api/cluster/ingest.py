"""An ingest whose parts are Ray tasks. The driver leads, and each node keeps the files made there."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recsys.api.cluster.session import LONG_WAIT_SECONDS, Session, result_of
from recsys.config.cluster import ClusterSettings
from recsys.data.entries import cache_root, working_folder
from recsys.data.prefetch import Item, Result, Threads
from recsys.data.workers import Copy, Workers, dump_message, load_message

Roots = tuple[Path, Path]  # A working folder, and the cache on its disk.
_CLOSING_SECONDS = 60


class _Folder:
    """An actor that keeps a working folder on its node."""

    def open(self, session: Session, cache_dir: str | None) -> Roots:
        session.enter()
        self._held, cache = ExitStack(), cache_root(cache_dir)
        return self._held.enter_context(working_folder(cache)), cache

    def close(self) -> None:
        self._held.close()


class _Place(NamedTuple):
    node: NodeAffinitySchedulingStrategy
    actor: Any
    roots: Roots


class RayWorkers(Workers):
    """Each of `cluster.workers` ranks is a place on some node, where its items run on any free cores."""

    def __init__(
        self, folder: Path, cache_dir: str | None, cluster: ClusterSettings, session: Session
    ) -> None:
        super().__init__(folder)
        self.ranks = cluster.workers
        self._cache_dir, self._roots, self._session = cache_dir, (folder, cache_root(cache_dir)), session
        self._run, self._read, self._write = map(
            ray.remote(num_cpus=1, max_retries=cluster.restarts), (_run, _read, _write)
        )
        self._unread: list[deque[Any]] = []

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for task in (unread := [task for tasks in self._unread for task in tasks]):
            ray.cancel(task, force=True)
        _wait_for(unread)
        _wait_for([place.actor.close.remote() for place in vars(self).get("_places", ())])

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        parts: int,
        size: int = 0,
        owners: Sequence[int] = (),
    ) -> Iterator[Result]:
        # A node's tasks map one copy of the function's arrays. In a tuple, it is fetched only once.
        buffers: list[pickle.PickleBuffer] = []
        pickled = dump_message(function, self._roots, buffer_callback=buffers.append)
        shared = (ray.put([pickled, *(np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)]),)
        self._unread.append(results := deque[Any]())
        for item, owner in zip(items, owners, strict=True):
            node, _, roots = self._places[owner]
            task, message = self._run.options(scheduling_strategy=node), dump_message(item, self._roots)
            results.append(task.remote(self._session, roots, shared, message, parts <= self.ranks))
        yield from (load_message(result, self._roots) for result in _in_order(results))

    def copy(self, copies: Iterable[Copy]) -> None:
        """Through Ray's object store."""
        self._unread.append(results := deque[Any]())
        for path, *ranks in copies:
            name, (sender, receiver) = dump_message(path, self._roots), (self._places[at] for at in ranks)
            data = self._read.options(scheduling_strategy=sender.node).remote(name, sender.roots)
            results.append(
                self._write.options(scheduling_strategy=receiver.node).remote(name, receiver.roots, data)
            )
        list(_in_order(results))

    @cached_property
    def _places(self) -> list[_Place]:
        """Ray chooses nodes that have cores to spare. Rows that are found in the cache need none."""
        group = ray.util.placement_group([{"CPU": 1}] * self.ranks, "SPREAD")
        try:
            while not group.wait(LONG_WAIT_SECONDS):
                warnings.warn(f"waiting until Ray has room for {self.ranks} workers", stacklevel=1)
            chosen = ray.util.placement_group_table(group)["bundles_to_node_id"].values()
        finally:
            ray.util.remove_placement_group(group)
        nodes = [NodeAffinitySchedulingStrategy(node, soft=False) for node in chosen]
        actors = [ray.remote(num_cpus=0, scheduling_strategy=node)(_Folder).remote() for node in nodes]
        opening = [actor.open.remote(self._session, self._cache_dir) for actor in actors]
        return list(map(_Place, nodes, actors, map(result_of, opening)))


def _in_order(tasks: deque[Any]) -> Iterator[Any]:
    """Their results. A task stays in `tasks` until its result has been used."""
    while tasks:
        try:
            result = result_of(tasks[0])
        except FileNotFoundError as error:  # Ray has repeated a lost task, which had moved the file.
            raise RayError(str(error)) from error
        yield result
        tasks.popleft()


def _read(name: bytes, roots: Roots) -> np.ndarray:
    return np.fromfile(load_message(name, roots), np.uint8)


def _write(name: bytes, roots: Roots, data: np.ndarray) -> None:
    (path := load_message(name, roots)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.data)


def _wait_for(tasks: list[Any]) -> None:
    ray.wait(tasks, num_returns=len(tasks), timeout=_CLOSING_SECONDS, fetch_local=False)


def _run(session: Session, roots: Roots, shared: tuple[Any], message: bytes, has_all_cores: bool) -> bytes:
    session.enter()
    function, item = _function(*shared, roots), load_message(message, roots)
    if has_all_cores:
        return dump_message(function(item), roots)
    with Threads(1) as worker:  # On which it starts no threads of its own.
        return dump_message(worker.submit(function, item).result(), roots)


@lru_cache(1)
def _function(stored: Any, roots: Roots) -> Any:
    pickled, *buffers = ray.get(stored)
    return load_message(pickled, roots, buffers=buffers)
