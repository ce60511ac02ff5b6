"""The ranks of a run as the workers of an ingest. Rank 0 leads, and each keeps the files it makes."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.distributed as dist

from recsys.data.entries import cache_root, shared_cache
from recsys.data.prefetch import Item, Result
from recsys.data.workers import Workers, dump_message, load_message
from recsys.devices import HOST
from recsys.distributed.ranks import Ranks


class RankWorkers(Workers):
    """A path in `folder` or in the cache, once it is sent, stands for the same name in the other rank's.

    Args:
        group: A gloo group of all ranks, which nothing else uses meanwhile.
    """

    def __init__(self, folder: Path, cache_dir: str | None, group: "dist.ProcessGroup") -> None:
        super().__init__(folder, sharers=None)
        self.ranks, self.store = group.size(), shared_cache(cache_dir)
        self._roots, self._group = (folder, cache_root(cache_dir)), group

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
        while (work := self._broadcast(None)) is not None:
            self._work(work, None)

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        parts: int,
        size: int,
        owners: Sequence[int] = (),
    ) -> Iterator[Result]:
        shares: list[list[Item]] = [[] for _ in range(self.ranks)]
        for item, owner in zip(items, owners, strict=True):
            shares[owner].append(item)
        work = self._dumps(function), max(map(len, shares)), size // self.ranks
        messages = list(map(self._dumps, shares))
        with ExitStack() as held:
            # The results of the last rank come as early as those of the first, and wait on the disk.
            waiting = [held.enter_context(tempfile.TemporaryFile(dir=self.folder)) for _ in shares]

            self._work(self._broadcast(work), messages, waiting)
            for file in waiting:
                file.seek(0)
            yield from (load_message(waiting[owner], self._roots) for owner in owners)

    def _work(self, work: Any, messages: list[bytes] | None, waiting: Sequence[IO[bytes]] = ()) -> None:
        """Each round brings rank 0 a result of each rank, which works ahead meanwhile, or any error."""
        (function, rounds, size), ranks = work, Ranks(self._group)
        dist.scatter_object_list(message := [b""], messages, src=0, group=self._group)

        def results() -> Iterator[bytes]:
            call, items = (load_message(part, self._roots) for part in (function, message[0]))
            yield from map(self._dumps, Workers.map(self, call, items, parts=len(items), size=size))

        answers, error, nothing = results(), None, [0] * ranks.size
        for _ in range(rounds):
            try:
                answer = b"" if error else next(answers, b"")
            except Exception as found:
                error = found
            answer = self._dumps(error) if error else answer
            sizes, failures = zip(*ranks.gather_numbers([len(answer), bool(error)], HOST), strict=True)
            sent = torch.from_numpy(np.frombuffer(bytearray(answer), np.uint8))
            arrived = ranks.all_to_all(sent, [len(sent), *nothing[1:]], sizes if waiting else nothing)
            pieces = np.split(arrived.numpy(), np.cumsum(sizes))
            if any(failures):
                error = load_message(pieces[failures.index(1)].tobytes(), self._roots) if waiting else None
                break
            try:
                for file, piece in zip(waiting, pieces, strict=False):
                    file.write(piece.data)
            except OSError as found:
                error = found
        if error:
            raise error

    def _broadcast(self, value: Any) -> Any:
        dist.broadcast_object_list(box := [value], src=0, group=self._group)
        return box[0]

    def _dumps(self, value: object) -> bytes:
        return dump_message(value, self._roots)
