"""A split in shards, each of which one rank encoded and put in the cache.

A rank holds only its own shards. For each batch, it sends every other rank the rows that that one trains on.
"""

import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recsys.data.cache.partition import SPLITS
from recsys.data.cache.split import Split, SplitRows, measured_rows
from recsys.data.encode.records import RecordLayout
from recsys.data.entries import build_shared, find_shared, read_entry
from recsys.data.errors import DataError
from recsys.data.workers import Workers
from recsys.storage import Manifest

if TYPE_CHECKING:
    from recsys.data.batch import Batch
    from recsys.distributed.ranks import Ranks

Piece = tuple[int, list[np.ndarray]]  # The number of a shard, and `SplitRows.take` of some of its rows.
# All ranks must exchange in one order, whichever split is read.
exchanging = ThreadPoolExecutor(1, thread_name_prefix="recsys-exchange")


def store_shards(
    name: str,
    folder: Path,
    rows: np.ndarray,
    layout: RecordLayout,
    cache: Path,
    shared: Path | None,
    workers: Workers,
) -> Manifest:
    """Have each rank move its shards from `folder` to the cache. `rows` are theirs, as `[ranks, splits]`."""
    starts, totals = rows.cumsum(0) - rows, rows.sum(0).tolist()

    def store(shard: tuple[int, int]) -> dict[str, int]:
        rank, split = shard

        def move(draft: Path) -> None:
            for file in folder.glob(f"{SPLITS[split]}.*"):
                file.rename(draft / file.name)

        build_shared(
            entry := cache / "shards" / name / f"{SPLITS[split]}-{rank}", move, shared and shared / "shards"
        )
        measured = measured_rows(totals[split]) - starts[shard]
        stored = SplitRows(entry / f"{SPLITS[split]}.records", layout)
        return stored.bag_totals(measured[(measured >= 0) & (measured < rows[shard])])

    shards = [(rank, split) for rank, split in np.argwhere(rows).tolist()]
    found = workers.map(store, shards, parts=len(shards), owners=[rank for rank, _ in shards])
    bag_totals = [Counter[str]() for _ in SPLITS]
    for (_, split), counts in zip(shards, found, strict=True):
        bag_totals[split].update(counts)
    splits = zip(SPLITS, rows.T.tolist(), bag_totals, strict=True)
    return {"name": name, **{split: {"rows": sizes, "bag_totals": bags} for split, sizes, bags in splits}}


def has_its_shards(shared: Path | None, built: Manifest) -> bool:
    """Of a cache entry. A store may have let them expire."""
    if (shards := built.get("shards")) is None or shared is None:
        return shards is None
    stored = {file.parts[-3] for file in (shared / "shards" / shards["name"]).rglob("entry.json")}
    return all(f"{name}-{at}" in stored for name in SPLITS for at in np.flatnonzero(shards[name]["rows"]))


def ranks_have_shards(cache: Path, workers: Workers, built: Manifest) -> bool:
    """Of a cache entry whose shards are in no store."""
    shards, folder = built["shards"], cache / "shards" / built["shards"]["name"]

    def has_its_own(rank: int) -> bool:
        names = (f"{split}-{rank}" for split in SPLITS if shards[split]["rows"][rank])
        return all(read_entry(folder / name, rebuildable=True) for name in names)

    return all(workers.on_each_rank(has_its_own))


def entry_beside_shards(cache: Path, built: Manifest) -> Path:
    """Where each rank has its copy of such an entry."""
    return cache / "shards" / built["shards"]["name"] / "entry"


class ShardedSplit(Split):
    """A process that has no `ranks` holds every shard, and fetches each when it first reads it.

    Args:
        path: That of a split with no rows, beside the events.
        shards: What `store_shards` returned.
        ranks: Those of a gloo group, which read it together, through a `Loader`.
    """

    def __init__(
        self,
        path: Path,
        layout: RecordLayout,
        shards: Mapping[str, Any],
        cache: Path,
        shared: Path | None,
        ranks: "Ranks | None",
    ) -> None:
        self._name, self._bounds = path.stem, np.cumsum([0, *shards[path.stem]["rows"]])
        self._totals = shards[path.stem]["bag_totals"]
        super().__init__(path, layout)
        self._folder, self._shared = cache / "shards" / shards["name"], shared and shared / "shards"
        self._opened, self._lock = dict[int, SplitRows](), threading.Lock()
        self.ranks = ranks
        rank, size = (0, 1) if self.ranks is None else (self.ranks.rank, self.ranks.size)
        self._held = [at for at in np.flatnonzero(np.diff(self._bounds)).tolist() if at % size == rank]
        for shard in self._held if self.ranks else ():
            self._shard(shard)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def bag_totals(self, rows: np.ndarray) -> dict[str, int]:
        return self._totals

    def read(self, rows: np.ndarray, *, pin_memory: bool = False) -> "list[Batch]":
        assert self.ranks is None
        return self._batches(rows, self._pieces(rows), pin_memory)

    def read_ahead(self, start: int, stop: int) -> None:
        for at, shard in list(self._opened.items()):
            if (first := max(start - self._bounds[at], 0)) < (
                last := min(stop - self._bounds[at], len(shard))
            ):
                shard.read_ahead(int(first), int(last))

    def offer(self, rows: Sequence[np.ndarray], *, pin_memory: bool) -> "Callable[[], list[Batch]]":
        """Gather what this rank holds of each rank's `rows`. The result, a collective, gives its batches."""
        assert self.ranks is not None
        messages = [pickle.dumps(self._pieces(wanted), protocol=5) for wanted in rows]
        return partial(self._exchange, self.ranks, rows[self.ranks.rank], messages, pin_memory)

    def _exchange(
        self, ranks: "Ranks", rows: np.ndarray, messages: list[bytes], pin_memory: bool
    ) -> "list[Batch]":
        import torch

        sent, ones = list(map(len, messages)), [1] * ranks.size
        received = ranks.all_to_all(torch.tensor(sent, device="cpu"), ones, ones).tolist()
        joined = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        arrived = ranks.all_to_all(joined, sent, received).split(received)
        pieces = (piece for message in arrived for piece in pickle.loads(message.numpy().data))
        return self._batches(rows, pieces, pin_memory)

    def _shards_of(self, rows: np.ndarray) -> np.ndarray:
        return self._bounds.searchsorted(rows.ravel(), side="right") - 1

    def _pieces(self, rows: np.ndarray) -> list[Piece]:
        shards = self._shards_of(rows)
        wanted = ((at, rows.ravel()[shards == at] - self._bounds[at]) for at in self._held)
        return [(at, self._shard(at).take(places)) for at, places in wanted if len(places)]

    def _batches(self, rows: np.ndarray, pieces: Iterable[Piece], pin_memory: bool) -> "list[Batch]":
        ordered = (arrays for _, arrays in sorted(pieces, key=lambda piece: piece[0]))
        arrays = map(np.concatenate, zip(self.take(rows.ravel()[:0]), *ordered, strict=True))
        places = np.empty(rows.size, np.int64)
        places[self._shards_of(rows).astype(np.int16).argsort(kind="stable")] = np.arange(rows.size)
        return Split.read(self.holding(arrays), places.reshape(rows.shape), pin_memory=pin_memory)

    def _shard(self, at: int) -> SplitRows:
        with self._lock:
            if at not in self._opened:
                if find_shared(entry := self._folder / f"{self._name}-{at}", self._shared) is None:
                    place = (self._shared or self._folder.parent) / self._folder.name
                    raise DataError(f"{place / entry.name} is damaged; delete {place}, and run again")
                self._opened[at] = SplitRows(entry / f"{self._name}.records", self.layout)
            return self._opened[at]
