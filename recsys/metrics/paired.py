"""Two models' scores on the same rows, with a 95% interval for each difference.

To first order, a score's sampling error is a sum of one term for each row: its influence, which is the
score's derivative by the logarithm of the row's weight. The variance of a difference follows from the two
models' influences, summed within the units that were drawn independently: groups, or else rows. A bootstrap
of the units converges to the same, with a thousand times the work. For the AUC this is DeLong's method.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from recsys.config.dataset import NO_GROUP
from recsys.metrics.grouped import GroupRanking
from recsys.metrics.states import ClickStates, RegressionStates

_CLICK_SCORES = ("auc", "logloss", "normalized_entropy", "calibration", "pr_auc")
# The 97.5% quantile of Student's t to 0.3%, as a polynomial in 1 / degrees of freedom.
_STUDENT = np.polynomial.Polynomial([1.95996, 2.3723, 2.8225, 2.5558, 1.5895, 1.4])


class Paired(NamedTuple):
    """`influence` is each unit's on `new - old`, and `shares` each unit's part of the evidence."""

    new: float
    old: float
    influence: np.ndarray
    shares: np.ndarray

    def as_dict(self) -> dict[str, Any]:
        """There is no interval if one unit holds all the evidence."""
        difference, low, high = self.new - self.old, None, None
        if self.shares.max() < 1 - 1e-9:
            # A large unit pulls the score to itself, which hides some of its error (Bell and McCaffrey).
            deviation = math.sqrt((self.influence**2 / (1 - self.shares)).sum())
            margin = deviation * float(_STUDENT(1 / max(1 / (self.shares**2).sum() - 1, 1)))
            low, high = difference - margin, difference + margin
        return {"new": self.new, "old": self.old, "difference": difference, "low": low, "high": high}

    def as_gain(self) -> "Paired":
        """An error as `Scores.selection_score` counts it: minus its logarithm."""
        new, old = self.new or 1e-30, self.old or 1e-30
        return Paired(-math.log(new), -math.log(old), -self.influence / math.sqrt(new * old), self.shares)


class PairedRows(NamedTuple):
    """One task's rows: each model's logits or estimates, and the targets, with NaN for an empty label.

    Attributes:
        error: "logloss", "rmse" or "rmsle".
    """

    new: np.ndarray
    old: np.ndarray
    targets: np.ndarray
    error: str

    def take(self, rows: Any) -> "PairedRows":
        return PairedRows(self.new[rows], self.old[rows], self.targets[rows], self.error)

    def scores(self, weights: np.ndarray, groups: np.ndarray | None, units: np.ndarray) -> dict[str, Any]:
        """A `Paired` for each score, or None where it is undefined. `units` are `units_of` the groups."""
        count, kept = units.max(initial=0) + 1, ~np.isnan(self.targets) & (weights > 0)
        (new, old, targets, error), weights, units = self.take(kept), weights[kept], units[kept]
        scores: dict[str, Paired | None] = dict.fromkeys(_CLICK_SCORES if error == "logloss" else [error])
        if not kept.any():
            return scores
        evidence = weights.astype(np.float64)
        if error == "logloss" and 0 < (rate := np.average(targets, weights=evidence)) < 1:
            evidence *= targets if rate < 0.5 else 1 - targets  # The rarer class limits what is known.
        shares = np.bincount(units, evidence, count) / evidence.sum()
        ours, theirs = (influences(outputs, targets, weights, error) for outputs in (new, old))
        for name in ours:
            influence = np.bincount(units, ours[name][1] - theirs[name][1], count)
            scores[name] = Paired(ours[name][0], theirs[name][0], influence, shares)
        if groups is not None and error == "logloss":
            weights = weights * (groups[kept] != NO_GROUP)
            first, second = (_by_group(outputs, targets, units, weights) for outputs in (new, old))
            for name, column, sizes in (("gauc", "auc", first["weight"]), ("ndcg", "ndcg", 1.0)):
                scores[name] = _mean_of_groups(first["key"], first[column], second[column], sizes, count)
        return scores


def units_of(groups: np.ndarray | None, rows: int) -> np.ndarray:
    """Each row's unit, numbered from 0. A row with no group is a unit by itself."""
    if groups is None:
        return np.arange(rows)
    distinct, units = np.unique(groups, return_inverse=True)
    is_alone = groups == NO_GROUP
    return np.where(is_alone, len(distinct) + is_alone.cumsum() - 1, units)


def mean_of(scores: Sequence[Paired]) -> Paired:
    new, old, influence, shares = (np.mean(parts, axis=0) for parts in zip(*scores, strict=True))
    return Paired(float(new), float(old), influence, shares)


def influences(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, error: str
) -> dict[str, tuple[float, np.ndarray]]:
    """Each score over all rows that is defined, with each row's influence on it. No weight is 0."""
    states: Any = ClickStates(soft=True, sync_on_compute=False)
    states = states if error == "logloss" else RegressionStates(sync_on_compute=False)
    states.update(*map(torch.from_numpy, (outputs, targets, weights)))
    values, labels, shares = outputs.astype("f8"), targets.astype("f8"), weights / weights.sum(dtype="f8")
    if error != "logloss":
        root = getattr(states.scores(error), error)
        return {error: (root, shares * ((values - labels) ** 2 - root**2) / (2 * root or 1))}
    scores, softplus = states.scores(), np.logaddexp(0, values)
    found = {"logloss": shares * (softplus - labels * values - scores.logloss)}
    if scores.auc is not None:
        rate = shares @ labels
        of_entropy = shares * (labels - rate) * math.log((1 - rate) / rate)
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        found["normalized_entropy"] = (found["logloss"] - scores.normalized_entropy * of_entropy) / entropy
        found["calibration"] = shares * (np.exp(values - softplus) - scores.calibration * labels) / rate
        # By distinct logit, the highest first.
        places = np.unique(-outputs, return_inverse=True)[1]
        positive, negative = shares * labels / rate, shares * (1 - labels) / (1 - rate)
        hits, misses = np.bincount(places, positive), np.bincount(places, negative)
        beats, is_beaten = 1 - misses.cumsum() + misses / 2, hits.cumsum() - hits / 2
        found["auc"] = positive * (beats - scores.auc)[places] + negative * (is_beaten - scores.auc)[places]
        # A row also changes the precision of each positive at or below it.
        above = np.bincount(places, shares).cumsum()
        precision = rate * hits.cumsum() / above
        raised, lowered = ((hits / above * part)[::-1].cumsum()[::-1][places] for part in (1, precision))
        direct = positive * (precision - scores.pr_auc)[places]
        found["pr_auc"] = direct + shares * (labels * raised - lowered)
    return {name: (getattr(scores, name), influence) for name, influence in found.items()}


def _by_group(*columns: np.ndarray) -> dict[str, np.ndarray]:
    ranking = GroupRanking(sync_on_compute=False)
    ranking.update(*map(torch.from_numpy, columns))
    return ranking.by_group()


def _mean_of_groups(units: np.ndarray, new: Any, old: Any, sizes: Any, count: int) -> Paired | None:
    """A group's score is NaN if it does not count."""
    shares = np.where(np.isnan(new), 0, sizes)
    if not shares.any():
        return None
    shares, new, old = shares / shares.sum(), np.nan_to_num(new), np.nan_to_num(old)
    influence = shares * (new - old - shares @ (new - old))
    by_unit = (np.bincount(units, part, count) for part in (influence, shares))
    return Paired(float(shares @ new), float(shares @ old), *by_unit)
