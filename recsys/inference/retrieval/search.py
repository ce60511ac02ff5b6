"""From histories to the few items that can be in their lists, with the parts of each one's score.

A score is the network's logit, plus a bonus for neighbours of the user's recent items, plus one for the most
popular items. No bonus is negative, so the best k of the whole catalogue either have one, or are among the
network's best k. The search is therefore exact.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.data.arrays import offsets_of, spread_ranges
from recsys.data.events.log import Histories
from recsys.data.events.neighbours import Neighbours
from recsys.jagged import JaggedBatch
from recsys.layers import QuantizedEmbeddingBagCollection, top_k
from recsys.models.retrieval import QueryTower

Vectors = Tensor | QuantizedEmbeddingBagCollection

_RECENT, _UNORDERED_RECENT = 10, 50
_POPULAR = 64  # So many items have a bonus for that.
_MOST_TIES = 4096  # Beyond so many equal scores, one target's chance of being listed is next to nothing.
# Neighbours' weights are added as integers, so that no sum depends on its order.
_UNIT, _SEEN = 2**20, -(2**36)
_KNEE = 0.1  # Above about this sum of weights, the bonus grows with its logarithm.
_BATCH_ENTRIES, _BATCH_USERS, _RESCORED_USERS = 2**21, 2048, 256


class Weights(NamedTuple):
    """Of the two bonuses. Without the network, the lists are those of the baseline that has a weight."""

    neighbours: float
    popular: float
    network: float = 1


class Candidates(NamedTuple):
    """All are `[users, width]`, but for `is_new`, which marks the users of whom nothing is known.

    Attributes:
        items: In rising order, and padded with the number of items.
        network: The logit, or -inf for padding. A new user has the order of popularity instead.
        neighbours: The sum of weights, and `counts` the item's events, or -inf for padding. Both are float64.
    """

    items: Tensor
    network: Tensor
    neighbour_bonus: Tensor
    popular_bonus: Tensor
    neighbours: Tensor
    counts: Tensor
    is_new: Tensor

    def scores(self, weights: Weights) -> Tensor:
        if not weights.network:  # Among items that are equal as neighbours, the more popular comes first.
            return self.neighbours.add(self.counts, alpha=2**-46) if weights.neighbours else self.counts
        scores = self.network.add(self.neighbour_bonus, alpha=weights.neighbours)
        return scores.add_(self.popular_bonus, alpha=weights.popular)


def read_vectors(vectors: Vectors, rows: Tensor) -> Tensor:
    """-1 gives zeros."""
    if isinstance(vectors, Tensor):
        return vectors[rows] * (rows >= 0)[:, None]
    return vectors.vectors(vectors.specs[0].name, rows)[0]


def filled_in(vectors: Tensor, neighbours: Neighbours, counts: np.ndarray) -> Tensor:
    """An item that has no vector gets the mean of its neighbours', shrunk if it has few events."""
    empty = (~vectors.any(1)).nonzero()[:, 0].cpu().numpy()
    lengths = np.diff(neighbours.offsets)[empty]
    entries, owners = spread_ranges(neighbours.offsets[empty], lengths), np.arange(len(empty)).repeat(lengths)
    if not len(entries):
        return vectors
    shrunk = (counts[empty] / (counts[empty] + 1))[owners] * neighbours.weights[entries]
    shares = (shrunk / np.bincount(owners, neighbours.weights[entries])[owners]).astype(np.float32)
    arrays = empty, neighbours.items[entries].astype(np.int64), offsets_of(lengths)[:-1], shares
    rows, items, offsets, weights = (torch.from_numpy(array).to(vectors.device) for array in arrays)
    means = F.embedding_bag(items, vectors, offsets, mode="sum", per_sample_weights=weights)
    return vectors.index_copy(0, rows, means)


@dataclass(frozen=True, eq=False)
class Search:
    """Users and items are positions, and user -1 is an unknown one.

    Attributes:
        users: The vectors of their features, if they have any.
        counts: Each item's events.
        allowed: Which items may be listed.
    """

    tower: QueryTower
    items: Vectors
    users: Vectors | None
    neighbours: Neighbours
    counts: np.ndarray
    allowed: np.ndarray
    is_ordered: bool

    def batches(self, lengths: np.ndarray, k: int) -> Iterator[np.ndarray]:
        """Positions in `lengths`, those of histories. Like ones go together, in batches of bounded size."""
        order, start = lengths.argsort(kind="stable"), 0
        longest = np.diff(self.neighbours.offsets).max()
        widths = 2 * (lengths[order] + k) + _POPULAR + lengths[order].clip(None, self._recent) * longest
        while start < len(order):
            ahead = widths[start : start + _BATCH_USERS]
            size = max(int(np.count_nonzero(ahead * np.arange(1, len(ahead) + 1) <= _BATCH_ENTRIES)), 1)
            yield order[start : (start := start + size)]

    @torch.no_grad()
    def queries(self, histories: Histories, users: np.ndarray) -> Tensor:
        """`[users, dim]`. Each history has a row, which it ends, and begins with no item if there is room."""
        length = min(self.tower.history, int(histories.lengths.max()) + 1)
        positions = histories.lengths[:, None] + np.arange(1 - length, 1)
        events = np.where(positions > 0, histories.offsets[:-1, None] + positions - 1, -1)
        items, inputs = np.unique(np.append(histories.items, -1)[events], return_inverse=True)
        inputs = np.where(positions > 0, inputs.reshape(events.shape), -1)
        sequences = self._tensor(np.stack([inputs, positions >= 0, np.append(histories.gaps, 0)[events]]))
        vectors, found = read_vectors(self.items, self._tensor(items)), []
        step = 2**13 // length + 1
        for part, owners in zip(sequences.split(step, 1), self._tensor(users).split(step), strict=True):
            features = (
                None if self.users is None else read_vectors(self.users, owners.repeat_interleave(length))
            )
            found.append(self.tower(vectors, part, features)[length - 1 :: length])
        return torch.cat(found)

    @torch.no_grad()
    def candidates(
        self, histories: Histories, users: np.ndarray, k: int, *, exclude_seen: bool
    ) -> Candidates:
        queries, size = self.queries(histories, users), len(self.counts)
        seen = histories if exclude_seen else histories.take(np.full(len(users), -1))
        parts: list[tuple[Tensor, Tensor, Tensor | int]] = [
            self._of_neighbours(histories),
            self._of_network(queries, seen, k),
            self._of_popular(seen.lengths + k),
            (self._tensor(seen.owners), self._tensor(seen.items), _SEEN),
        ]
        keys, places = torch.cat([rows * size + items for rows, items, _ in parts]).unique(
            return_inverse=True
        )
        weights = torch.cat([torch.zeros_like(rows) + weight for rows, _, weight in parts])
        sums = torch.zeros_like(keys).index_add_(0, places, weights)
        kept = (sums >= 0) & self._on_device["allowed"][keys % size]
        keys, sums = keys[kept], sums[kept]
        lengths = torch.bincount(keys // size, minlength=len(users))
        is_item = torch.arange(max(int(lengths.max()), 1), device=keys.device) < lengths[:, None]
        items = torch.full_like(is_item, size, dtype=torch.int64).masked_scatter_(is_item, keys % size)
        neighbours = torch.zeros_like(items).masked_scatter_(is_item, sums).double() / _UNIT
        counts = self._on_device["counts"][items]

        is_new = self._tensor(histories.lengths) == 0
        if self.users is not None:
            is_new &= ~read_vectors(self.users, self._tensor(users)).any(1)
        logits = torch.where(is_new[:, None], counts.float(), self._logits(queries, items))
        floor = self.counts[self._by_popularity[:_POPULAR][-1]]
        bonuses = (
            (neighbours.float() / _KNEE).log1p(),
            (counts.float().clamp(min=floor) + 1).div(floor + 1).log(),
        )
        return Candidates(
            items, logits.masked_fill(~is_item, -math.inf), *bonuses, neighbours, counts, is_new
        )

    def _of_neighbours(self, histories: Histories) -> tuple[Tensor, Tensor, Tensor]:
        recent = histories.take(np.arange(len(histories)), self._recent)
        ages = recent.offsets[1:][recent.owners] - np.arange(len(recent.items))
        shares = 1 / ages if self.is_ordered else recent.lengths[recent.owners] ** -0.5
        starts, ends = (self.neighbours.offsets[recent.items + at] for at in (0, 1))
        sources, entries = self._spans(starts, ends - starts)
        weights = self._on_device["weights"][entries] * self._tensor(shares * _UNIT, torch.float32)[sources]
        return self._tensor(recent.owners)[sources], self._on_device["items"][entries].long(), weights.long()

    def _of_network(self, queries: Tensor, seen: Histories, k: int) -> tuple[Tensor, Tensor, int]:
        """The best k, and those that tie with the last."""
        allowed, places, vectors = self._catalogue
        exclude = JaggedBatch(places[self._tensor(seen.items)], self._tensor(seen.offsets), num_features=1)
        for depth in (k + 1, k + 64, k + _MOST_TIES):
            scores, found = top_k(queries, vectors, min(depth, len(allowed)), exclude)
            if depth >= len(allowed) or not ((scores[:, -1] == scores[:, k - 1]) & (found[:, -1] >= 0)).any():
                break
        return (found >= 0).nonzero()[:, 0], allowed[found[found >= 0]], 0

    def _of_popular(self, depths: np.ndarray) -> tuple[Tensor, Tensor, int]:
        """So many for each user, and those that tie with the last."""
        order, falling = self._allowed_by_popularity
        depths = depths.clip(_POPULAR, None).clip(None, len(order))
        depths = np.minimum(falling.searchsorted(falling[depths - 1], "right"), depths + _MOST_TIES)
        rows, places = self._spans(np.zeros_like(depths), depths)
        return rows, order[places], 0

    def _logits(self, queries: Tensor, items: Tensor) -> Tensor:
        """One product with the items that some users have is faster than gathering each user's vectors."""
        logits = []
        for part, wanted in zip(queries.split(_RESCORED_USERS), items.split(_RESCORED_USERS), strict=True):
            wanted = wanted.clamp(max=len(self.counts) - 1)
            is_used = torch.zeros(len(self.counts), dtype=torch.bool, device=items.device)
            is_used[wanted] = True
            vectors = read_vectors(self.items, is_used.nonzero()[:, 0])
            logits.append((part @ vectors.T).gather(1, is_used.cumsum(0)[wanted] - 1))
        return torch.cat(logits)

    @property
    def _recent(self) -> int:
        return _RECENT if self.is_ordered else _UNORDERED_RECENT

    @cached_property
    def _on_device(self) -> dict[str, Tensor]:
        arrays = {"items": self.neighbours.items, "weights": self.neighbours.weights, "allowed": self.allowed}
        arrays["counts"] = np.append(self.counts, -np.inf)
        return {name: self._tensor(array, None) for name, array in arrays.items()}

    @cached_property
    def _catalogue(self) -> tuple[Tensor, Tensor, Vectors]:
        """The allowed items, each item's place among them or -1, and their vectors."""
        allowed = self._tensor(np.flatnonzero(self.allowed))
        places = self._tensor(np.where(self.allowed, self.allowed.cumsum() - 1, -1))
        return allowed, places, self.items if self.allowed.all() else read_vectors(self.items, allowed)

    @cached_property
    def _by_popularity(self) -> np.ndarray:
        return (-self.counts).argsort(kind="stable")

    @cached_property
    def _allowed_by_popularity(self) -> tuple[Tensor, np.ndarray]:
        """And the negatives of their counts."""
        order = self._by_popularity[self.allowed[self._by_popularity]]
        return self._tensor(order), -self.counts[order]

    def _spans(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """As `spread_ranges` on the device, after the range that each number is of."""
        owners = torch.repeat_interleave(self._tensor(lengths), output_size=int(lengths.sum()))
        shifts = self._tensor(starts - offsets_of(lengths)[:-1])
        return owners, torch.arange(len(owners), device=owners.device) + shifts[owners]

    def _tensor(self, array: np.ndarray, dtype: torch.dtype | None = torch.int64) -> Tensor:
        return torch.from_numpy(array).to(self.tower.start.device, dtype)
