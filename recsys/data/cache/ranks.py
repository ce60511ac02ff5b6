"""The ranks of a run as the workers of an ingest. Rank 0 leads, and each keeps the files it makes."""

import io
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from recsys.data.entries import writing_in
from recsys.data.prefetch import Item, Result
from recsys.data.workers import Workers
from recsys.storage import draft_of


class RankWorkers(Workers):
    """A path in `folder` or in the cache, once it is sent, stands for the same name in the other rank's.

    Args:
        group: A gloo group of all ranks, which nothing else uses meanwhile.
    """

    def __init__(self, folder: Path, cache: Path, group: "dist.ProcessGroup") -> None:
        super().__init__(folder, sharers=None)
        self.ranks, self._roots, self._group = group.size(), (folder, cache), group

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
            self._work(work, None, lambda answers: None)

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

            def keep(answers: Sequence[bytes]) -> None:
                for file, answer in zip(waiting, answers, strict=True):
                    file.write(answer)

            if errors := self._work(self._broadcast(work), messages, keep):
                raise self._load(io.BytesIO(errors[0]))
            for file in waiting:
                file.seek(0)
            yield from (self._load(waiting[owner]) for owner in owners)

    def _work(self, work: Any, messages: list[bytes] | None, keep: Callable[[Any], None]) -> list[bytes]:
        """Each round brings rank 0 a result of each rank, which works ahead meanwhile. Returns any errors."""
        function, rounds, size = work
        dist.scatter_object_list(message := [b""], messages, src=0, group=self._group)

        def results() -> Iterator[bytes]:
            call, items = (self._load(io.BytesIO(part)) for part in (function, message[0]))
            yield from map(self._dumps, Workers.map(self, call, items, parts=len(items), size=size))

        answers, error = results(), b""
        for _ in range(rounds):
            answer, gathered = b"", messages and [b""] * self.ranks
            try:
                answer = next(answers, b"")
            except Exception as found:
                error = self._dumps(found)
            dist.gather_object(answer, gathered, dst=0, group=self._group)
            try:
                keep(gathered)
            except OSError as found:
                error = self._dumps(found)
            dist.all_reduce(failures := torch.tensor([int(bool(error))], device="cpu"), group=self._group)
            if failures.item():
                dist.all_gather_object(errors := [b""] * self.ranks, error, group=self._group)
                return list(filter(None, errors))
        return []

    def _broadcast(self, value: Any) -> Any:
        dist.broadcast_object_list(box := [value], src=0, group=self._group)
        return box[0]

    def _dumps(self, value: object) -> bytes:
        import cloudpickle

        roots = self._roots

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: object) -> tuple[int, str] | None:
                for at, root in enumerate(roots):
                    if isinstance(part, Path) and part.is_relative_to(root):
                        return at, str(part.relative_to(root))
                return None

        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def _load(self, file: Any) -> Any:
        roots = self._roots

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: tuple[int, str]) -> Path:
                return roots[place[0]] / place[1]

        return Unpickler(file).load()


@contextmanager
def rank_workers(cache: Path, group: "dist.ProcessGroup") -> Iterator[RankWorkers]:
    with ExitStack() as held:
        with writing_in(cache / "encoded"):
            # As a draft, which the next run clears away if this one is killed.
            (folder := held.enter_context(draft_of(cache / "encoded" / "share", durable=False))).mkdir()
        yield held.enter_context(RankWorkers(folder, cache, group))
