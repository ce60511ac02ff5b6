"""Score a retriever and its baselines on a held-out split, as they would stand if the log ended before it."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.data.events.log import Events, Histories, offsets_of
from recsys.data.events.neighbours import count_neighbours
from recsys.inference.retrieval.search import Search, Vectors, Weights, filled_in
from recsys.metrics.retrieval import LIST_METRICS, RetrievalScores, list_metrics
from recsys.models.retrieval import QueryTower

NETWORK = Weights(0, 0)
# What validation chooses from. The first serves where there is none. The last two all but drop the network.
WEIGHTS = (
    *(Weights(neighbours, popular) for popular in (1, 0, 3) for neighbours in (2, 1, 0.5, 4, 0)),
    *(Weights(8, 3), Weights(1024, 4), Weights(0, 1024)),
)


class Known:
    """What a model holds whose log ends with the split `last`."""

    def __init__(self, events: Events, last: int) -> None:
        self.events, self.histories = events, events.histories(last)
        self.counts = np.bincount(self.histories.items, minlength=len(events.item_ids))
        self.neighbours = count_neighbours(self.histories, len(self.counts), is_ordered=events.is_ordered)
        self.catalogue = (self.counts > 0) | events.listed

    def search(self, tower: QueryTower, items: Tensor, users: Vectors | None) -> Search:
        items = filled_in(
            items * torch.from_numpy(self.catalogue).to(items.device)[:, None], self.neighbours, self.counts
        )
        return Search(
            tower, items, users, self.neighbours, self.counts, self.catalogue, self.events.is_ordered
        )


class Evaluation:
    """Ranks share out whole batches, and the sums are exact, so no score depends on their number.

    Args:
        gather: Gives every rank's value.
    """

    def __init__(
        self,
        events: Events,
        split: int,
        k: int,
        rank: int = 0,
        world_size: int = 1,
        gather: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        self._known, self._k = Known(events, split - 1), k
        self._share, self._gather = (rank, None, world_size), gather
        self._targets, self._left_out = _targets_of(events, split, self._known.histories)
        self._users = np.flatnonzero(self._targets.lengths)
        self._baselines: dict[str, Any] = {}

    def score(
        self,
        tower: QueryTower,
        items: Tensor,
        users: Vectors | None,
        choices: Sequence[Weights],
        select_by: str | None = None,
    ) -> RetrievalScores:
        """With the best of `choices`. The baselines are scored in the first call."""
        known, k, size = self._known, self._k, len(items)
        search = known.search(tower, items, users)
        names = [*dict.fromkeys([*choices, NETWORK]), *(() if self._baselines else ("popular", "neighbours"))]
        sums, listed = [], torch.zeros(len(names), size + 1, dtype=torch.bool, device=items.device)
        for batch in islice(search.batches(known.histories.lengths[self._users], k), *self._share):
            owners = self._users[batch]
            found = search.candidates(
                known.histories.take(owners), owners, k, exclude_seen=not known.events.repeats
            )
            is_target, targets = _marked(found.items, self._targets.take(owners), size)
            baselines = {} if self._baselines else found.baselines()
            # Users whose targets are no candidates score 0 with any weights.
            may_hit, totals = is_target.any(1).nonzero()[:, 0], []
            is_target, targets = is_target[may_hit], targets[may_hit]
            for at, name in enumerate(names):
                scores = found.scores(name) if isinstance(name, Weights) else baselines[name]
                listed[
                    at, found.items.gather(1, scores.topk(min(k, scores.shape[1]), sorted=False).indices)
                ] = True
                totals.append(list_metrics(scores[may_hit], is_target, targets, k).sum(0))
            sums.append(torch.stack(totals).cpu().numpy())
        results = dict(zip(names, self._means(sums, listed[:, :size].cpu().numpy()), strict=True))
        self._baselines = self._baselines or {name: results[name] for name in ("popular", "neighbours")}
        best = max(choices, key=lambda weights: results[weights][select_by or "ndcg"] or 0)
        has_history, is_scored = known.histories.lengths > 0, self._targets.lengths > 0
        return RetrievalScores(
            **results[best],
            k=k,
            users=len(self._users),
            new_users=int((is_scored & ~has_history).sum()),
            unscored_users=int((has_history & ~is_scored).sum()),
            left_out=self._left_out,
            baselines=self._baselines,
            network=results[NETWORK],
            weights={name: float(weight) for name, weight in best._asdict().items()},
        )

    def _means(self, sums: list[np.ndarray], listed: np.ndarray) -> list[dict[str, Any]]:
        if not len(self._users):
            return [dict.fromkeys([*LIST_METRICS, "coverage"])] * len(listed)
        of_ranks, packed = zip(*self._gather((sums, np.packbits(listed, 1))), strict=True)
        totals = np.apply_along_axis(math.fsum, 0, np.stack([part for parts in of_ranks for part in parts]))
        coverage = np.unpackbits(np.bitwise_or.reduce(packed), 1).sum(1) / self._known.catalogue.sum()
        rows = np.column_stack([totals / len(self._users), coverage]).tolist()
        return [dict(zip([*LIST_METRICS, "coverage"], row, strict=True)) for row in rows]


def _targets_of(events: Events, split: int, earlier: Histories) -> tuple[Histories, int]:
    """Each user's distinct items in the split, and how many more cannot be listed, as they were seen."""
    held_out = events.histories(split, split)
    keys = every = np.unique(held_out.owners.astype(np.int64) << 32 | held_out.items)
    if not events.repeats:
        (seen := earlier.owners.astype(np.int64) << 32 | earlier.items).sort()
        keys = keys[seen.take(seen.searchsorted(keys), mode="clip") != keys]
    offsets = offsets_of(np.bincount(keys >> 32, minlength=len(earlier)))
    return Histories(offsets, keys & 2**32 - 1, np.zeros(len(keys), np.uint8)), len(every) - len(keys)


def _marked(items: Tensor, targets: Histories, size: int) -> tuple[Tensor, Tensor]:
    """Which candidates are targets, and how many targets each user has."""
    keys = (items + torch.arange(len(items), device=items.device)[:, None] * (size + 1)).flatten()
    wanted = torch.from_numpy(targets.owners.astype(np.int64) * (size + 1) + targets.items).to(items.device)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    is_target = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, places[keys[places] == wanted], True)
    return is_target.view_as(items), torch.from_numpy(targets.lengths).to(items.device)
