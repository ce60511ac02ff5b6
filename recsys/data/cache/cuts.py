"""Where to cut a log's sorted times, or other keys, into splits. No process has to sort or hold them all."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recsys.data.arrays import count_distinct
from recsys.data.cache.staged import StagedRows
from recsys.data.errors import DataError
from recsys.data.workers import Workers

Shares = tuple[int, int, int]
TiesAt = Callable[[int], range]  # For a place in sorted order, the places of all rows that have its key.
# To keep equal times together, `auto` lets the training split and a held-out one shrink to so much.
_LEAST_TRAIN, _LEAST_HELD_OUT = 0.5, 0.25
_SAMPLE_STEP = 256


class Ties(NamedTuple):
    """The rows that have one key: their places in sorted order, and how many of them each part has."""

    key: int
    places: range
    counts: np.ndarray


class SortedKeys:
    """Each part's keys are sorted where its rows are. An evenly spaced sample of them bounds any search."""

    def __init__(
        self, parts: Sequence[StagedRows], keys_of: Callable[[pa.Table], np.ndarray], workers: Workers
    ) -> None:
        self._owners, self._workers, self._found = [part.owner for part in parts], workers, list[Ties]()
        self._step, folder = _SAMPLE_STEP, Path(tempfile.mkdtemp(dir=workers.folder))
        self._paths = [folder / f"{at}.npy" for at in range(len(parts))]
        sort, tasks = partial(_sort, keys_of, self._step), zip(parts, self._paths, strict=True)
        samples = workers.map(sort, tasks, parts=len(parts), owners=self._owners)
        self._sample = np.sort(np.concatenate(list(samples)))

    def at(self, place: int) -> Ties:
        for ties in self._found:
            if place in ties.places:
                return ties
        # A key of the sample stands for `step` keys up to itself, and each part has fewer after its last.
        first, last = (place - len(self._paths) * (self._step - 1)) // self._step, place // self._step
        low = self._sample[first] if first >= 0 else np.iinfo(np.int64).min
        high = self._sample[last] if last < len(self._sample) else np.iinfo(np.int64).max
        # One task for each rank, since there is so little to do.
        shares: dict[int, list[Path]] = {owner: [] for owner in self._owners}
        for path, owner in zip(self._paths, self._owners, strict=True):
            shares[owner].append(path)
        found = self._workers.map(
            lambda paths: [_between(path, low, high) for path in paths],
            shares.values(),
            parts=len(shares),
            owners=list(shares),
        )
        below, keys, counts = zip(*(part for share in found for part in share), strict=True)
        parts = np.arange(len(keys)).repeat(list(map(len, keys)))
        keys, counts = np.concatenate(keys), np.concatenate(counts)
        order = keys.argsort()
        key = keys[order[counts[order].cumsum().searchsorted(place - sum(below), side="right")]]
        start, tied = sum(below) + int(counts[keys < key].sum()), np.zeros(len(below), np.int64)
        tied[parts[keys == key]] = counts[keys == key]
        self._found.append(Ties(int(key), range(start, start + int(tied.sum())), tied))
        return self._found[-1]


def _sort(keys_of: Callable[[pa.Table], np.ndarray], step: int, task: tuple[StagedRows, Path]) -> np.ndarray:
    rows, path = task
    path.parent.mkdir(exist_ok=True)
    np.save(path, keys := np.sort(keys_of(rows.table())))
    return keys[step - 1 :: step].copy()


def _between(path: Path, low: int, high: int) -> tuple[int, np.ndarray, np.ndarray]:
    """How many keys lie below `low`, and the counts of those from there to `high`."""
    keys = np.asarray(np.load(path, mmap_mode="r"))
    start = int(keys.searchsorted(low))
    return start, *count_distinct(keys[start : keys.searchsorted(high, side="right")])


def ties_in(ordered: np.ndarray, at: int) -> range:
    """`TiesAt`, for keys in memory."""
    return range(int(ordered.searchsorted(ordered[at])), int(ordered.searchsorted(ordered[at], side="right")))


def cut_sorted(ties_at: TiesAt, shares: Shares, *, may_part_ties: bool) -> list[int]:
    """Where the first two splits end. Equal keys stay together, unless that leaves a split far too small."""
    total, held_out = sum(shares), shares[1] + shares[2]
    cuts = _cuts_between_keys(ties_at, shares)
    if not may_part_ties:
        if cuts is None:
            raise DataError(
                "dataset.time has too few distinct values for a split by time, which keeps equal times "
                "together; give held-out rows as dataset.valid_path and dataset.test_path, or set "
                "dataset.split=auto"
            )
        return cuts
    least = np.ceil(np.multiply(shares, [_LEAST_TRAIN, _LEAST_HELD_OUT, _LEAST_HELD_OUT]))
    if cuts is not None and (np.diff([0, *cuts, total]) >= least).all():
        return cuts
    # Next best is that only the two held-out splits share a time.
    ties = ties_at(shares[0] - 1)
    ends = [end for end in (ties.start, ties.stop) if least[0] <= end <= total - least[1:].sum()]
    first = min(ends, key=lambda end: abs(end - shares[0]), default=shares[0])
    valid = round((total - first) * shares[1] / held_out)
    return [first, first + int(np.clip(valid, least[1], total - first - least[2]))]


def _cuts_between_keys(ties_at: TiesAt, shares: Shares) -> list[int] | None:
    """The nearest to `shares` that part no equal keys, if there are enough keys."""

    def next_cut(cut: int) -> int:
        return ties_at(cut).stop if cut < sum(shares) else cut

    cuts = [sum(shares)]
    for split in (2, 1):
        # Each split that is to have rows keeps a key of its own.
        least = next_cut(next_cut(0)) if split == 2 and shares[1] else next_cut(0)
        most = ties_at(cuts[0] - 1).start if shares[split] else cuts[0]
        if least > most:
            return None
        wanted = min(max(sum(shares[:split]), least), most) if shares[split] else most
        ties = ties_at(wanted - 1)
        around = (cut for cut in (ties.start, ties.stop) if cut >= least)
        cuts.insert(0, min(around, key=lambda cut: abs(cut - wanted)))
    return cuts[:2]
