"""The ranks of a run as the workers of an ingest. Rank 0 leads, and each keeps the files it makes."""

import tempfile
import time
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
    OTHERS,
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

Message = tuple[int, int, bytearray]  # Its receiver, the number of what it is a piece of, and its bytes.
# A round of messages takes milliseconds, so results wait for more. Another rank's error waits for them.
_MESSAGE_BYTES, _MESSAGE_SECONDS = 1 << 23, 1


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
            self._order([None] * self.ranks)
            raise
        self._order([None] * self.ranks)

    def follow(self) -> None:
        while (order := self._order(None)) is not None:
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
        if not parts:
            return
        path, places = store_function(function, self.folder, self._roots)
        self.copy([Copy(path, 0, OTHERS)])
        with ExitStack() as held:
            # The results of the last rank come as early as those of the first, and wait on the disk.
            waiting = [held.enter_context(tempfile.TemporaryFile(dir=self.folder)) for _ in shares]
            work = [(path, places, self._dumps(share), size // self.ranks) for share in shares]
            self._order([(RankWorkers._work, *arguments) for arguments in work])
            self._work(*work[0], waiting)
            for file in waiting:
                file.seek(0)
            yield from (load_message(waiting[owner], self._roots) for owner in owners)

    def copy(self, copies: Iterable[Copy]) -> None:
        if copies := list(copies):
            self._order([(RankWorkers._copy, copies)] * self.ranks)
            self._copy(copies)

    def _work(
        self, path: Path, places: Places, share: bytes, size: int, waiting: Sequence[IO[bytes]] = ()
    ) -> None:
        def results() -> Iterator[Message]:
            function, items = map_function(path, places, self._roots), load_message(share, self._roots)
            message, since = bytearray(), time.monotonic()
            for result in Workers.map(self, function, items, parts=len(items), size=size):
                message += self._dumps(result)
                if len(message) > _MESSAGE_BYTES or time.monotonic() > since + _MESSAGE_SECONDS:
                    yield 0, self._group.rank, message
                    message, since = bytearray(), time.monotonic()
            path.unlink()
            if message:
                yield 0, self._group.rank, message

        self._exchange(results(), lambda rank, data: waiting[rank].write(data))

    def _copy(self, copies: Sequence[Copy]) -> None:
        def pieces() -> Iterator[Message]:
            for number, (path, sender, receiver) in enumerate(copies):
                if sender == self._group.rank:
                    size = path.stat().st_size
                    with path.open("rb") as file:
                        for start in range(0, max(size, 1), _MESSAGE_BYTES):
                            file.readinto(piece := bytearray(min(size - start, _MESSAGE_BYTES)))
                            yield receiver, number, piece

        def append(number: int, data: memoryview) -> None:
            copies[number].path.parent.mkdir(parents=True, exist_ok=True)
            with copies[number].path.open("ab") as file:
                file.write(data)

        self._exchange(pieces(), append)

    def _exchange(self, outgoing: Iterator[Message], receive: Callable[[int, memoryview], object]) -> None:
        """In each round a rank sends a message, until none has any left. Rank 0 raises any rank's error."""
        group, error = self._group, None
        while True:
            receiver, number, data = nothing = 0, -1, bytearray()
            try:
                receiver, number, data = nothing if error else next(outgoing, nothing)
            except Exception as found:
                error = found
            headers = group.gather_numbers([receiver, number, len(data), bool(error)], HOST)
            receivers, numbers, sizes, failures = zip(*headers, strict=True)
            if any(failures):
                return self._fail(error, failures.index(1))
            if max(numbers) < 0:
                return None
            arrived = self._deliver(torch.from_numpy(np.frombuffer(data, np.uint8)), receivers, sizes)
            try:
                for sender, piece in arrived.items():
                    if numbers[sender] >= 0:
                        receive(numbers[sender], piece.numpy().data)
            except OSError as found:
                error = found

    def _fail(self, error: Exception | None, sender: int) -> None:
        box = [self._dumps(error)]
        dist.broadcast_object_list(box, group=self._group.group, group_src=sender)
        if self._group.rank == 0:
            raise error or load_message(box[0], self._roots)

    def _deliver(
        self, data: torch.Tensor, receivers: Sequence[int], sizes: Sequence[int]
    ) -> dict[int, torch.Tensor]:
        """What this rank receives, by sender."""
        group, rank = self._group, self._group.rank
        if receivers[0] == OTHERS:
            data = group.broadcast_(data.new_empty(sizes[0]) if rank else data, 0)
            return {0: data} if rank else {}
        sent = [len(data) * (other == receivers[rank]) for other in range(group.size)]
        received = [size * (receiver == rank) for receiver, size in zip(receivers, sizes, strict=True)]
        pieces = group.all_to_all(data, sent, received).split(received)
        return {sender: piece for sender, piece in enumerate(pieces) if receivers[sender] == rank}

    def _order(self, orders: Sequence[object] | None) -> Any:
        """Rank 0 gives one for each rank."""
        messages = None if orders is None else list(map(self._dumps, orders))
        dist.scatter_object_list(box := [b""], messages, group=self._group.group, group_src=0)
        return load_message(box[0], self._roots)

    def _dumps(self, value: object) -> bytes:
        return dump_message(value, self._roots)
