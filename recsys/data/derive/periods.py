"""The times of a log, and the periods within which a history or rate with no lag stands still."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self

import numpy as np

from recsys.data.arrays import permutation
from recsys.data.parse.rows import TIME
from recsys.data.spread import Chunk, Chunks

NEVER = 2**63 - 1
_SAMPLE_ROWS = 1000  # Of each chunk.
_FEWEST_PERIODS, _USUAL_PERIODS, _MOST_PERIODS = 4, 10, 1000


@dataclass(frozen=True)
class Span:
    """
    Attributes:
        first: The first time of each era that has rows.
        last: Their last, but for strays far after all other rows.
        start: A time before which there are few rows, or only strays far before all others.
        stop: The very last time.
    """

    first: dict[int, int]
    last: dict[int, int]
    start: int
    stop: int

    @classmethod
    def of(cls, log: Chunks) -> Self:
        sample = np.sort(np.concatenate(list(log.map(_sampled_times))))
        stop = -NEVER
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for found in log.map(partial(_ends, _limit(sample))):
            for era, (earliest, regular, latest) in found.items():
                first[era], last[era] = (
                    min(first.get(era, NEVER), earliest),
                    max(last.get(era, -NEVER), regular),
                )
                stop = max(stop, latest)
        last = {era: first[era] if time == -NEVER else time for era, time in last.items()}
        start = max(int(sample[len(sample) // 100]), _first_regular(sample[sample <= last[1]]))
        return cls(first, last, start, stop)

    def after(self, bounds: np.ndarray) -> np.ndarray:
        """`EventLog.bounds`, once this log has been added."""
        earlier = bounds.tolist() or [min(self.first.values())]
        return np.array([*earlier, max(earlier[-1], *self.last.values())], np.int64)

    def periods(self, bounds: np.ndarray) -> np.ndarray:
        """Each held-out split that follows the training rows is one period, as for a model deployed there.

        The training rows are cut into periods as long as the last of those, so what they see is as stale.
        """
        trained = self.last[1]
        ends = sorted({end for end in self.last.values() if end >= trained})
        length = max(trained - self.start, 1)
        # Otherwise the held-out rows lie among the training rows, and end after them only by chance.
        follows = len(ends) > 1 and max(self.first.values()) > self.start + length // 2
        step = ends[-1] - ends[-2] if follows else length // _USUAL_PERIODS
        step = max(min(step, length // _FEWEST_PERIODS), length // _MOST_PERIODS, 1)
        ends += [*range(trained - step, self.start - 1, -step), *bounds[-1:].tolist(), self.stop]
        return np.unique([-NEVER, *(end + 1 for end in ends)])


@lru_cache(2)
def _sampled_rows(rows: int) -> np.ndarray:
    return permutation(rows, 0)[:_SAMPLE_ROWS]


def _sampled_times(chunk: Chunk) -> np.ndarray:
    return chunk.table[TIME].to_numpy()[_sampled_rows(len(chunk.table))]


def _ends(limit: int, chunk: Chunk) -> dict[int, tuple[int, int, int]]:
    """By era: the first time, the last one up to `limit`, and the very last."""
    ends = {}
    for split in np.flatnonzero(np.bincount(chunk.splits)).tolist():
        times = chunk.table[TIME].to_numpy()[chunk.splits == split]
        ends[split + 1] = (
            int(times.min()),
            int(times.max(initial=-NEVER, where=times <= limit)),
            int(times.max()),
        )
    return ends


def _first_regular(sample: np.ndarray) -> int:
    """Up to a quarter of the rows are strays if a gap follows that dwarfs the rest, as after a time of 0."""
    early = sample[: len(sample) // 4 + 1].astype(np.float64)
    remaining = sample[-1:] - early[1:]
    gaps = np.flatnonzero((np.diff(early) > 3 * remaining) & (remaining > 0))
    return int(sample[gaps[-1] + 1]) if len(gaps) else -NEVER


def _limit(sample: np.ndarray) -> int:
    """The last few rows are strays if they follow a long gap. A wrong clock must not move the log's end."""
    first, late = len(sample) // 100, len(sample) - 1 - len(sample) // 20
    gaps = np.diff(sample.astype(np.float64))
    longest = max(3 * gaps[first:late].max(initial=0), gaps[first:late].sum() / 20)
    last = late + np.append(gaps[late:] > longest, True).argmax()
    return min(int(sample[last]) + int(longest), NEVER)
