import numpy as np
import pytest

from recsys.config.dataset import NO_GROUP
from recsys.metrics.paired import PairedRows, influences, units_of


def simulate(seed, rows, groups=None, error="logloss"):
    """Two equally good models. Their errors, and what neither knows, are partly those of a row's group."""
    draw = np.random.default_rng(seed)
    owners = None if groups is None else (groups * draw.random(rows) ** 2).astype(np.int64)

    def normal():
        own = draw.normal(size=rows)
        return own if groups is None else (own + draw.normal(size=groups)[owners]) / 2**0.5

    known = normal() - 1
    truth = known + normal()
    targets = draw.logistic(size=rows) < truth if error == "logloss" else truth
    columns = np.array([known + normal() / 2, known + normal() / 2, targets], "f4")
    return PairedRows(*columns, error), draw.uniform(0.2, 2, rows).astype("f4"), owners


def intervals(rows, weights, owners):
    scores = rows.scores(weights, None, units_of(owners, len(weights)))
    return {name: score.as_dict() for name, score in scores.items()}


@pytest.mark.parametrize("error", ["logloss", "rmse"])
@pytest.mark.parametrize("groups", [None, 100])
def test_the_interval_of_equally_good_models_holds_zero_95_times_in_100(groups, error):
    """If it ignored the groups, it would for far fewer."""
    pairs = [intervals(*simulate(seed, 2000, groups, error)) for seed in range(200)]
    for name in pairs[0]:
        assert 182 <= sum(pair[name]["low"] <= 0 <= pair[name]["high"] for pair in pairs) <= 197, name


def planted_loss(seed):
    rows, weights, _ = simulate(seed, 100_000)
    noise = np.random.default_rng([seed, 1]).normal(0, 0.257, len(weights)).astype("f4")
    return intervals(rows._replace(new=rows.old + noise), weights, None)["auc"]


def test_a_loss_of_five_thousandths_of_auc_is_found_in_100_000_rows():
    found = [planted_loss(seed) for seed in range(5)]
    assert np.mean([score["difference"] for score in found]) == pytest.approx(-0.005, abs=0.0007)
    assert all(score["high"] < 0 for score in found)


@pytest.mark.parametrize("error", ["logloss", "rmse"])
def test_an_influence_is_the_derivative_by_the_logarithm_of_a_weight(error):
    draw = np.random.default_rng(0)
    outputs, targets = draw.integers(-4, 4, 30).astype("f4") / 2, draw.choice([0, 0.25, 1], 30).astype("f4")
    weights, step = draw.uniform(0.5, 2, 30), 0.01
    found = influences(outputs, targets, weights, error)
    for row, nudge in enumerate(np.exp(step * np.eye(30))):
        more, less = (influences(outputs, targets, weights * nudge**sign, error) for sign in (1, -1))
        for name, (_, influence) in found.items():
            assert influence[row] == pytest.approx((more[name][0] - less[name][0]) / 2 / step, abs=2e-6), name


def test_with_equal_groups_it_is_the_t_interval_of_their_means():
    # The new model orders three pairs rightly, and ties one. The old one ties all. The last row has no group.
    new, targets = np.array([1, 0, 1, 0, 1, 0, 0, 0, 5], "f4"), np.array([1, 0] * 4 + [1], "f4")
    groups = np.array([7, 7, 8, 8, -9, -9, 3, 3, NO_GROUP])
    scores = PairedRows(new, new * 0, targets, "logloss").scores(
        np.ones(9, "f4"), groups, units_of(groups, 9)
    )
    margin = 3.1824 * 0.25 / 2
    expected = {"new": 0.875, "old": 0.5, "difference": 0.375, "low": 0.375 - margin, "high": 0.375 + margin}
    assert scores["gauc"].as_dict() == pytest.approx(expected, abs=1e-3)


def test_one_group_gives_no_interval_and_rows_without_a_group_are_independent():
    rows = PairedRows(*np.array([[1, 0, 2, 3], [0, 1, 1, 0], [1, 0, 1, 0]], "f4"), "logloss")

    def auc(groups):
        return rows.scores(np.ones(4, "f4"), groups, units_of(groups, 4))["auc"].as_dict()

    assert auc(np.full(4, 5))["low"] is None
    assert auc(np.full(4, NO_GROUP)) == pytest.approx(auc(None))
