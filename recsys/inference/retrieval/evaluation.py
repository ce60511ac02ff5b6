"""Score a retriever and its baselines on a held-out split, as they would stand if the log ended before it."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.data.events.log import Events, Histories, is_among, offsets_of
from recsys.data.events.neighbours import count_neighbours
from recsys.inference.retrieval.search import Search, Vectors, Weights, filled_in
from recsys.metrics.retrieval import BASELINE_WEIGHT, LIST_METRICS, RetrievalScores, list_metrics
from recsys.models.retrieval import QueryTower

NETWORK = Weights(0, 0)
# These follow a baseline, and the network only breaks its ties.
_BASELINES = (Weights(BASELINE_WEIGHT, 4), Weights(0, BASELINE_WEIGHT))
_LEAST_STANDARD_ERRORS = 2
# What validation chooses from. The first serves where there is none.
WEIGHTS = (
    *(Weights(neighbours, popular) for popular in (1, 0, 3) for neighbours in (2, 1, 0.5, 4, 0)),
    Weights(8, 3),
    *_BASELINES,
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
        self._known, self._k = Known(events, events.split_before(split)), k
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
        search, select_by = known.search(tower, items, users), select_by or "ndcg"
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
            may_hit, of_users = is_target.any(1).nonzero()[:, 0], []
            is_target, targets = is_target[may_hit], targets[may_hit]
            for at, name in enumerate(names):
                scores = found.scores(name) if isinstance(name, Weights) else baselines[name]
                places = scores.topk(min(k, scores.shape[1]), sorted=False).indices
                listed[at].index_fill_(0, found.items.gather(1, places).flatten(), True)
                of_users.append(list_metrics(scores[may_hit], is_target, targets, k))
            metrics = torch.stack(of_users)
            selected = metrics[:, :, [*LIST_METRICS].index(select_by)]
            sums.append(torch.cat([metrics.sum(1), selected @ selected.T], 1).cpu().numpy())
        means, products = self._means(sums, listed[:, :size].cpu().numpy())
        results, best = dict(zip(names, means, strict=True)), choices[0]
        if len(self._users):
            best = choose_weights(
                choices, [scores[select_by] for scores in means], products, len(self._users)
            )
        self._baselines = self._baselines or {name: results[name] for name in ("popular", "neighbours")}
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

    def _means(self, sums: list[np.ndarray], listed: np.ndarray) -> tuple[list[dict[str, Any]], np.ndarray]:
        """Over all ranks' users: each row's scores, and the products of each two rows' selected ones."""
        if not len(self._users):
            return [dict.fromkeys([*LIST_METRICS, "coverage"])] * len(listed), np.empty(0)
        of_ranks, packed = zip(*self._gather((sums, np.packbits(listed, 1))), strict=True)
        totals = np.apply_along_axis(math.fsum, 0, np.stack([part for parts in of_ranks for part in parts]))
        coverage = np.unpackbits(np.bitwise_or.reduce(packed), 1).sum(1) / self._known.catalogue.sum()
        means, products = np.hsplit(totals / len(self._users), [len(LIST_METRICS)])
        rows = np.column_stack([means, coverage]).tolist()
        return [dict(zip([*LIST_METRICS, "coverage"], row, strict=True)) for row in rows], products


def choose_weights(
    choices: Sequence[Weights], means: Sequence[float], products: np.ndarray, users: int
) -> Weights:
    """The best, if its lead over the better baseline is beyond chance. Among few users, luck would choose.

    Args:
        means: Each choice's score over the users, and `products` the mean product of each two choices'.
    """
    best = max(range(len(choices)), key=means.__getitem__)
    baselines = (at for at, weights in enumerate(choices) if weights in _BASELINES)
    safe = max(baselines, key=means.__getitem__, default=best)

    def is_behind(other: int, standard_errors: float) -> bool:
        lead = means[best] - means[other]
        variance = products[best, best] + products[other, other] - 2 * products[best, other] - lead**2
        return lead**2 * (users - 1) > standard_errors**2 * max(variance, 0)

    if not is_behind(safe, _LEAST_STANDARD_ERRORS):
        return choices[safe]
    # The saved model's counts have the held-out events and its network has not, so a near tie goes to them.
    close = (at for at, weights in enumerate(choices) if weights not in _BASELINES and not is_behind(at, 1))
    return choices[max(close, key=lambda at: (choices[at].neighbours, means[at]))]


def _targets_of(events: Events, split: int, earlier: Histories) -> tuple[Histories, int]:
    """Each user's distinct items in the split, and how many more cannot be listed, as they were seen."""
    held_out = events.histories(split, split)
    pairs = held_out.owners.astype(np.int64) << 32 | held_out.items
    keys = every = np.unique(pairs)
    if not events.repeats:
        keys = keys[~is_among(keys, earlier.owners.astype(np.int64) << 32 | earlier.items)]
    elif events.has_clock:  # A row that the model has already read is no return.
        keys = np.unique(pairs[~events.copies(split)])
    offsets = offsets_of(np.bincount(keys >> 32, minlength=len(earlier)))
    return Histories(offsets, keys & 2**32 - 1, np.zeros(len(keys), np.uint8)), len(every) - len(keys)


def _marked(items: Tensor, targets: Histories, size: int) -> tuple[Tensor, Tensor]:
    """Which candidates are targets, and how many targets each user has."""
    keys = (items + torch.arange(len(items), device=items.device)[:, None] * (size + 1)).flatten()
    wanted = torch.from_numpy(targets.owners.astype(np.int64) * (size + 1) + targets.items).to(items.device)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    is_target = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, places[keys[places] == wanted], True)
    return is_target.view_as(items), torch.from_numpy(targets.lengths).to(items.device)
