"""The ranks of a run as the workers of an ingest. Rank 0 leads, and each keeps the files it makes."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.distributed as dist

from recsys.data.entries import cache_root
from recsys.data.prefetch import Item, Result
from recsys.data.workers import (
    Copy,
    Places,
    Workers,
    dump_message,
    load_message,
    map_function,
    store_function,
)
from recsys.devices import HOST
from recsys.distributed.ranks import Ranks

_OTHERS = -1  # As a receiver of rank 0's.
_MESSAGE_BYTES = 1 << 23


class RankWorkers(Workers):
    """A path in `folder` or in the cache, once it is sent, stands for the same name in the other rank's.

    Args:
        group: A gloo group of all ranks, which nothing else uses meanwhile.
    """

    def __init__(self, folder: Path, cache_dir: str | None, group: "dist.ProcessGroup") -> None:
        super().__init__(folder, sharers=None)
        self._roots, self._group = (folder, cache_root(cache_dir)), Ranks(group)
        self.ranks = self._group.size

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0. The others `follow` until the block ends."""
        try:
            yield
        except Exception:
            self._broadcast(None)
            raise
        self._broadcast(None)

    def follow(self) -> None:
        while (order := self._broadcast(None)) is not None:
            order[0](self, *order[1:])

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        parts: int,
        size: int = 0,
        owners: Sequence[int] = (),
    ) -> Iterator[Result]:
        shares: list[list[Item]] = [[] for _ in range(self.ranks)]
        for item, owner in zip(items, owners, strict=True):
            shares[owner].append(item)
        messages = list(map(self._dumps, shares))
        path, places = store_function(function, self.folder, self._roots)
        self.copy([Copy(path, 0, _OTHERS)])
        with ExitStack() as held:
            # The results of the last rank come as early as those of the first, and wait on the disk.
            waiting = [held.enter_context(tempfile.TemporaryFile(dir=self.folder)) for _ in shares]
            self._broadcast((RankWorkers._work, *(work := (path, places, size // self.ranks))))
            self._work(*work, messages, waiting)
            for file in waiting:
                file.seek(0)
            yield from (load_message(waiting[owner], self._roots) for owner in owners)

    def copy(self, copies: Iterable[Copy]) -> None:
        if copies := list(copies):
            self._copy(self._broadcast((RankWorkers._copy, copies))[1])

    def _work(
        self,
        path: Path,
        places: Places,
        size: int,
        messages: list[bytes] | None = None,
        waiting: Sequence[IO[bytes]] = (),
    ) -> None:
        dist.scatter_object_list(message := [b""], messages, src=0, group=self._group.group)

        def results() -> Iterator[tuple[int, bytes]]:
            function, items = map_function(path, places, self._roots), load_message(message[0], self._roots)
            for result in Workers.map(self, function, items, parts=len(items), size=size):
                yield 0, self._dumps(result)
            path.unlink()

        self._exchange(results(), lambda sender, answer: waiting[sender].write(answer))

    def _copy(self, copies: Sequence[Copy]) -> None:
        def pieces() -> Iterator[tuple[int, bytes]]:
            for path, _, receiver in (copy for copy in copies if copy.sender == self._group.rank):
                with path.open("rb") as file:
                    for start in range(0, max(path.stat().st_size, 1), _MESSAGE_BYTES):
                        yield receiver, self._dumps((path, start, file.read(_MESSAGE_BYTES)))

        def write(sender: int, message: Any) -> None:
            path, start, data = load_message(message, self._roots)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if start else "wb") as file:
                file.write(data)

        self._exchange(pieces(), write)

    def _exchange(self, outgoing: Iterator[tuple[int, bytes]], receive: Callable[[int, Any], object]) -> None:
        """In each round a rank sends one message to its receiver. Rank 0 raises any rank's error."""
        group, error = self._group, None
        while True:
            receiver, message = 0, b""
            try:
                receiver, message = (0, b"") if error else next(outgoing, (0, b""))
            except Exception as found:
                error = found
            numbers = group.gather_numbers([receiver, len(message), bool(error)], HOST)
            receivers, sizes, failures = zip(*numbers, strict=True)
            if any(failures):
                error = self._broadcast(error, failures.index(1))
                if group.rank == 0:
                    raise error
                return
            if not any(sizes):
                return
            sent = torch.from_numpy(np.frombuffer(bytearray(message), np.uint8))
            if receivers[0] == _OTHERS:
                arrived = group.broadcast_(sent.new_empty(sizes[0]) if group.rank else sent, 0)
                received = [sizes[0] if group.rank else 0]
            else:
                received = [size * (to == group.rank) for to, size in zip(receivers, sizes, strict=True)]
                arrived = group.all_to_all(
                    sent, [len(sent) * (to == receiver) for to in range(group.size)], received
                )
            try:
                for sender, piece in enumerate(np.split(arrived.numpy(), np.cumsum(received))[:-1]):
                    if len(piece):
                        receive(sender, piece.data)
            except OSError as found:
                error = found

    def _broadcast(self, value: Any, sender: int = 0) -> Any:
        dist.broadcast_object_list(box := [self._dumps(value)], group=self._group.group, group_src=sender)
        return value if sender == self._group.rank else load_message(box[0], self._roots)

    def _dumps(self, value: object) -> bytes:
        return dump_message(value, self._roots)
