"""Score a retriever and its baselines on a held-out split, as they would stand if the log ended before it."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.data.arrays import count_distinct, offsets_of
from recsys.data.events.log import VALID, Events, Histories, is_among
from recsys.data.events.neighbours import count_neighbours
from recsys.inference.retrieval.search import Search, Vectors, Weights, filled_in
from recsys.metrics.retrieval import BASELINE_WEIGHT, LIST_METRICS, RetrievalScores, list_metrics
from recsys.models.retrieval import QueryTower

NETWORK = Weights(0, 0)
BASELINES = {"popular": Weights(0, BASELINE_WEIGHT, 0), "neighbours": Weights(BASELINE_WEIGHT, 0, 0)}
# Only the network can place an item or a user that has features and no events, so it then breaks the ties.
_NEARLY_BASELINES = (Weights(0, BASELINE_WEIGHT), Weights(BASELINE_WEIGHT, 4))
# The first serves where nothing validates.
MIXTURES = (
    *(Weights(neighbours, popular) for popular in (1, 0, 3) for neighbours in (2, 0, 0.5, 1, 3, 4)),
    *(Weights(4, 8), Weights(8, 3), Weights(8, 8), Weights(16, 24)),
)
# In standard errors. Every mixture is tried after every epoch, so a lead of two would often be luck.
_PROVEN_LEAD, _NEAR_TIE = 3, 2
_MOST_VALIDATED = 100_000  # Users. Every epoch scores them.
_ALONE = SimpleNamespace(rank=0, size=1, gather=lambda value: [value])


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
        ranks: The run's `World`.
        check_stop: All ranks call it together, between batches.
    """

    def __init__(
        self,
        events: Events,
        split: int,
        k: int,
        ranks: Any = _ALONE,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._known, self._k = Known(events, events.split_before(split)), k
        self._ranks, self._check_stop = ranks, check_stop
        self._targets, self._left_out = targets_of(events, split, self._known.histories)
        # They are in the order of their hashes, so the first are a random sample.
        self._users = np.flatnonzero(self._targets.lengths)[: _MOST_VALIDATED if split == VALID else None]

    def score(
        self,
        tower: QueryTower,
        items: Tensor,
        users: Vectors | None,
        weights: Weights | None = None,
        select_by: str | None = None,
    ) -> RetrievalScores:
        """Without `weights`, it chooses them."""
        known, k, size = self._known, self._k, len(items)
        search, select_by = known.search(tower, items, users), select_by or "ndcg"
        has_features = users is not None or known.events.listed.any()
        fallbacks = _NEARLY_BASELINES if has_features else tuple(BASELINES.values())
        choices = [weights] if weights else [*MIXTURES, *fallbacks]
        names = [*dict.fromkeys([*choices, NETWORK, *BASELINES.values()])]
        sums, listed = [], torch.zeros(len(names), size + 1, dtype=torch.bool, device=items.device)
        for at, batch in enumerate(search.batches(known.histories.lengths[self._users], k)):
            if at % self._ranks.size == 0:
                self._check_stop()
            if at % self._ranks.size != self._ranks.rank:
                continue
            owners = self._users[batch]
            found = search.candidates(
                known.histories.take(owners), owners, k, exclude_seen=not known.events.repeats
            )
            is_target, targets = _marked(found.items, self._targets.take(owners), size)
            metrics, places = list_metrics(map(found.scores, names), is_target, targets, k)
            listed.scatter_(1, found.items.expand(len(names), -1, -1).gather(2, places).flatten(1), True)
            selected = metrics[:, :, [*LIST_METRICS].index(select_by)]
            sums.append(torch.cat([metrics.sum(1), selected @ selected.T], 1).cpu().numpy())
        means, products = self._means(sums, listed[:, :size].cpu().numpy())
        results, best = dict(zip(names, means, strict=True)), choices[0]
        if len(self._users) and not weights:
            chosen_by, new = [scores[select_by] for scores in means], new_share(self._targets, known.counts)
            best = choices[choose_weights(chosen_by, products, len(self._users), new)]
        has_history, is_scored = known.histories.lengths > 0, self._targets.lengths > 0
        return RetrievalScores(
            **results[best],
            k=k,
            users=len(self._users),
            new_users=int((~has_history[self._users]).sum()),
            unscored_users=int((has_history & ~is_scored).sum()),
            left_out=self._left_out,
            baselines={name: results[baseline] for name, baseline in BASELINES.items()},
            network=results[NETWORK],
            weights={name: float(weight) for name, weight in best._asdict().items()},
        )

    def _means(self, sums: list[np.ndarray], listed: np.ndarray) -> tuple[list[dict[str, Any]], np.ndarray]:
        """Over all ranks' users: each row's scores, and the products of each two rows' selected ones."""
        if not len(self._users):
            return [dict.fromkeys([*LIST_METRICS, "coverage"])] * len(listed), np.empty(0)
        of_ranks, packed = zip(*self._ranks.gather((sums, np.packbits(listed, 1))), strict=True)
        totals = np.apply_along_axis(math.fsum, 0, np.stack([part for parts in of_ranks for part in parts]))
        coverage = np.unpackbits(np.bitwise_or.reduce(packed), 1).sum(1) / self._known.catalogue.sum()
        means, products = np.hsplit(totals / len(self._users), [len(LIST_METRICS)])
        rows = np.column_stack([means, coverage]).tolist()
        return [dict(zip([*LIST_METRICS, "coverage"], row, strict=True)) for row in rows], products


def choose_weights(means: Sequence[float], products: np.ndarray, users: int, new: float = 0) -> int:
    """A mixture whose lead over the better baseline is beyond chance, or else that baseline.

    Args:
        means: The score of each of `MIXTURES` and then of the two baselines, over the users.
        products: The mean product of each two of those scores.
        new: The `new_share`. The test and the saved model count the held-out events, and the network has not
            trained on them. So a mixture must lead even without that share of its score.
    """

    def leads(one: int, other: int, standard_errors: float, kept: float = 1) -> bool:
        lead = kept * means[one] - means[other]
        squares = kept**2 * products[one, one] + products[other, other]
        variance = squares - 2 * kept * products[one, other] - lead**2
        return lead * math.sqrt(users - 1) > standard_errors * math.sqrt(max(variance, 0)) + 1e-9

    baseline = max(len(MIXTURES) + 1, len(MIXTURES), key=means.__getitem__)
    proven = [at for at in range(len(MIXTURES)) if leads(at, baseline, _PROVEN_LEAD, 1 - new)]
    best = max(proven, key=means.__getitem__, default=baseline)
    # The saved model's counts have the held-out events and its network has not, so a near tie goes to them.
    close = (at for at in proven if not leads(best, at, _NEAR_TIE))
    return max(close, key=lambda at: (MIXTURES[at].neighbours, means[at]), default=baseline)


def new_share(targets: Histories, counts: np.ndarray) -> float:
    """Of the targets, those whose item has no earlier event and several users now."""
    taken = np.bincount(targets.items, minlength=len(counts))
    return taken[(counts == 0) & (taken > 1)].sum() / taken.sum()


def targets_of(events: Events, split: int, earlier: Histories) -> tuple[Histories, int]:
    """Each user's distinct items in the split, and how many more cannot be listed, as they were seen."""
    held_out = events.histories(split, split)
    keys = every = count_distinct(held_out.pairs)[0]
    if not events.repeats:
        keys = keys[~is_among(keys, earlier.pairs)]
    elif events.is_ordered:  # A row that the model has already read is no return.
        keys = count_distinct(held_out.pairs[~events.copies(split)])[0]
    offsets = offsets_of(np.bincount(keys >> 32, minlength=len(earlier)))
    return Histories(offsets, keys & 2**32 - 1, np.zeros(len(keys), np.uint8)), len(every) - len(keys)


def _marked(items: Tensor, targets: Histories, size: int) -> tuple[Tensor, Tensor]:
    """Which candidates are targets, and how many targets each user has."""
    keys = (items + torch.arange(len(items), device=items.device)[:, None] * (size + 1)).flatten()
    wanted = torch.from_numpy(targets.owners.astype(np.int64) * (size + 1) + targets.items).to(items.device)
    places = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    is_target = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, places[keys[places] == wanted], True)
    return is_target.view_as(items), torch.from_numpy(targets.lengths).to(items.device)
