"""How good lists of recommendations are: recall, NDCG and MRR at k, with ties averaged."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.metrics.scores import Scores

LIST_METRICS = {"recall": "recall", "ndcg": "NDCG", "mrr": "MRR"}
BASELINE_WEIGHT = 1024  # With so much, the lists are that baseline's.
_REPORTED = (*LIST_METRICS, "coverage", "k", "users", "new_users", "unscored_users", "left_out")


def list_metrics(
    scorings: Iterable[Tensor], is_target: Tensor, targets: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Each user's recall, NDCG and MRR: their means over all orders of equal scores.

    Args:
        scorings: Each `[users, candidates]`, with all items that score as high as the k-th. -inf is none.
        is_target: Of the same shape.
        targets: `[users]`, how many each has, among the candidates or not. At least 1.

    Returns:
        Float64 `[scorings, users, 3]`, and the columns that are listed, `[scorings, users, k]`.
    """

    def cut(scores: Tensor) -> tuple[Tensor, ...]:
        best, places = scores.topk(min(k, scores.shape[1]))
        ties = scores == best[:, -1:]
        return (
            best.double(),
            places,
            is_target.gather(1, places),
            *(marks.sum(1, True, dtype=torch.int32) for marks in (ties, ties & is_target)),
        )

    best, places, is_hit, tied_last, hits_last = map(torch.stack, zip(*map(cut, scorings), strict=True))
    if best.isnan().any():  # `topk` puts them first.
        raise ValueError("a score is NaN, so the items have no order")
    # Equal scores are neighbours in `best`. Only the last run of them may go on beyond it.
    starts, ends = (torch.searchsorted(-best, -best, side=side) for side in ("left", "right"))
    found, is_last = F.pad(is_hit.cumsum(2), (1, 0)), best == best[..., -1:]
    tied = torch.where(is_last, tied_last, ends - starts)
    hits = torch.where(is_last, hits_last, found.gather(2, ends) - found.gather(2, starts))
    hits = (hits * (best > -math.inf)).double()
    ranks = torch.arange(1, k + 1, dtype=torch.float64, device=best.device)
    discounts, ranks = 1 / (ranks + 1).log2(), ranks[: best.shape[2]]
    ideal = discounts.cumsum(0)[targets.clamp(max=k) - 1]
    # The chance of a hit at each rank, if there was none before it.
    first = (hits / (tied - (ranks - 1 - starts))).clamp(max=1)
    missed = F.pad((1 - first).cumprod(2)[..., :-1], (1, 0), value=1)
    recall, gain = (hits / tied).sum(2) / targets, (hits / tied * discounts[: len(ranks)]).sum(2)
    return torch.stack([recall, gain / ideal, (missed * first / ranks).sum(2)], 2), places


@dataclass(kw_only=True)
class RetrievalScores(Scores):
    """Those of one split, over the whole catalogue. They are None if no user can be scored.

    Attributes:
        coverage: The share of the catalogue that is in some user's list.
        users: Those that are scored, of whom `new_users` had no earlier event.
        unscored_users: Those that have earlier events, and no target in this split.
        left_out: Targets that their user had seen, or where seen items stay in, copies of earlier rows.
        baselines: The same scores for `popular` and `neighbours`, and `network` those of the model's alone.
        weights: Of `neighbours`, `popular` and `network` in the model's score.
    """

    auc: float | None = None
    logloss: float | None = None
    rows: int = 0
    recall: float | None
    mrr: float | None
    coverage: float | None
    k: int
    users: int
    new_users: int
    unscored_users: int
    left_out: int
    baselines: dict[str, Any] = field(default_factory=dict)
    network: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)

    def selection_score(self, select_by: str | None = None) -> float:
        if not self.users:
            return math.nan
        # Where the network adds nothing to the lists, its vectors should still be the best ones.
        followed = [name for name, weight in self.weights.items() if weight == BASELINE_WEIGHT]
        scores = self.baselines[followed[0]] if followed else vars(self)
        return scores[select_by or "ndcg"] + 1e-9 * self.network_score(select_by)

    def network_score(self, select_by: str | None = None) -> float:
        return self.network[select_by or "ndcg"]

    def as_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return {name: values[name] for name in (*_REPORTED, "baselines", "network", "weights")}

    def __str__(self) -> str:
        return f"{self._line(vars(self))}, {self.users:,} users" if self.users else "no user can be scored"

    def in_full(self) -> str:
        others = {"network alone": self.network, **self.baselines} if self.users else {}
        return "\n".join([str(self), *(f"{self._line(scores)}: {name}" for name, scores in others.items())])

    def _line(self, scores: dict[str, Any]) -> str:
        parts = [f"{title}@{self.k} {scores[name]:.4f}" for name, title in LIST_METRICS.items()]
        return ", ".join([*parts, f"coverage {scores['coverage']:.1%}"])
