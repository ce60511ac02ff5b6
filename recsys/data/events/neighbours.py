"""Which items the same users take close together, counted a few items at a time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from recsys.data.arrays import offsets_of, spread_ranges
from recsys.data.events.log import Histories
from recsys.data.prefetch import map_ahead

_WINDOW, _UNORDERED_WINDOW = 10, 50
_BACKWARD = 0.5  # What an item counts for that came before, against one that came after.
_DAMPING = 0.25
_MOST_NEIGHBOURS, _LEAST_NEIGHBOURS, _MOST_ENTRIES = 128, 20, 2**27
_MOST_OCCURRENCES = 50_000  # Those of a more popular item are sampled.
_PIECE_PAIRS, _PIECE_ITEMS = 2**21, 2**16
_UNORDERED_PAIRS = 10**8


class Neighbours(NamedTuple):
    """Item `i` has `items[offsets[i]:offsets[i + 1]]`, the strongest first, and as many `weights`."""

    offsets: np.ndarray
    items: np.ndarray
    weights: np.ndarray


def count_neighbours(histories: Histories, num_items: int, *, is_ordered: bool) -> Neighbours:
    """A pair counts by one over the root of its distance, and its total is damped by both items' events.

    Histories with no order are shuffled, so there a window is a sample of the user's items, which all count
    alike. The weights are scaled so that the strongest neighbour of a typical event's item has 1.
    """
    items, owners = histories.items, histories.owners
    window = _WINDOW
    if not is_ordered:
        window = int(np.clip(_UNORDERED_PAIRS // (2 * len(items)), _WINDOW, _UNORDERED_WINDOW))
    steps = np.arange(-window, window + 1)
    by_step = (
        np.where(steps < 0, _BACKWARD, 1) / np.maximum(abs(steps), 1) ** 0.5
        if is_ordered
        else steps * 0.0 + 1
    )
    counts = np.bincount(items, minlength=num_items)
    starts, sampled = offsets_of(counts), counts.clip(None, _MOST_OCCURRENCES)
    of_source, of_neighbour = counts.clip(1) ** -0.5, counts.clip(1) ** -_DAMPING
    most = int(np.clip(_MOST_ENTRIES // num_items, _LEAST_NEIGHBOURS, _MOST_NEIGHBOURS))
    by_item = items.astype(np.int64) << 32
    by_item |= np.arange(len(items))
    by_item.sort()

    def count(bounds: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Each sort is of one integer that packs all its keys, which NumPy does with vector instructions.
        first, size = bounds[0], bounds[1] - bounds[0]
        taken = sampled[first : first + size]
        local = np.arange(size).repeat(taken)
        places = spread_ranges(np.zeros_like(taken), taken) * counts[first + local] // taken[local]
        events = by_item[starts[first + local] + places] & 2**32 - 1
        before = np.minimum(events - histories.offsets[owners[events]], window)
        around = before + np.minimum(histories.offsets[owners[events] + 1] - events - 1, window)
        step = spread_ranges(-before, around)
        step += step >= 0
        keys = (local << 40).repeat(around) | items[events.repeat(around) + step].astype(np.int64) << 8
        (keys := keys | step + window).sort()
        if not len(keys):
            return np.zeros(size, np.int64), items[:0], np.empty(0, np.float32)
        runs = np.flatnonzero(np.diff(keys >> 8, prepend=-1))
        local, others = keys[runs] >> 40, (keys[runs] >> 8).astype(np.int32)
        weights = np.add.reduceat(by_step[keys & 255], runs) * counts[first + local] / taken[local]
        weights = (weights * of_source[first + local] * of_neighbour[others]).astype(np.float32)
        ranked = local << 46 | (2**31 - 1 - weights.view(np.int32).astype(np.int64)) >> 9 << 24
        (ranked := ranked | np.arange(len(runs))).sort()
        found = np.bincount(local, minlength=size)
        best = ranked[spread_ranges(offsets_of(found)[:-1], found.clip(None, most))] & 2**24 - 1
        return found.clip(None, most), others[best], weights[best]

    pieces = sampled.cumsum() * 2 * window // _PIECE_PAIRS + np.arange(num_items) // _PIECE_ITEMS
    bounds = [*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), num_items]
    lengths, others, weights = map(np.concatenate, zip(*map_ahead(count, pairwise(bounds)), strict=True))
    offsets = offsets_of(lengths)
    if len(weights):
        weights /= np.float32(np.average(weights[offsets[:-1][lengths > 0]], weights=counts[lengths > 0]))
    return Neighbours(offsets, others, weights)
