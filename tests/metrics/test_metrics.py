import math
import random

import pytest
import torch
from torchmetrics import MetricCollection
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from recsys.metrics import (
    AUC,
    PRAUC,
    RMSE,
    Calibration,
    ClickMetrics,
    GroupRanking,
    LogLoss,
    NormalizedEntropy,
)


def score(logits, labels, batch_size=3):
    metrics = ClickMetrics().to(logits.device)
    for batch in zip(logits.split(batch_size), labels.split(batch_size), strict=True):
        metrics.update(*batch)
    return metrics.compute()


@pytest.mark.parametrize("logits", [[20, 21], [800, 801], [-801, -800], [0.25, 0.5]])
def test_auc_follows_the_order_of_logits_of_any_size(logits):
    assert score(torch.tensor(logits), torch.tensor([0, 1])).auc == 1


def test_uneven_batches_with_ties_match_the_definitions(device):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randint(-4, 5, (200,), generator=generator).float()
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    wins = (logits[labels == 1, None] - logits[labels == 0]).sign() / 2 + 0.5
    likelihoods = torch.where(labels == 1, logits, -logits).sigmoid()
    scores = score(logits.to(device), labels.to(device), batch_size=64)
    assert scores.auc == pytest.approx(wins.mean().item())
    assert scores.logloss == pytest.approx(-likelihoods.log().mean().item())
    assert scores.rows == 200


@pytest.mark.parametrize(("label", "word"), [(1, "positive"), (0, "negative")])
def test_auc_of_one_class_is_undefined_with_the_reason(label, word):
    scores = score(torch.zeros(4), torch.full((4,), label))
    assert scores.auc is None
    assert scores.logloss == pytest.approx(math.log(2))
    assert f"undefined (every label is {word})" in str(scores)


def test_without_an_auc_the_lower_log_loss_is_better():
    assert (
        score(torch.ones(4), torch.ones(4)).selection_score()
        > score(torch.zeros(4), torch.ones(4)).selection_score()
    )


def test_a_nan_prediction_gives_no_auc():
    assert score(torch.tensor([0.0, math.nan]), torch.tensor([0, 1])).auc is None


def noisy_rows(rows):
    logits = torch.randn(rows) * 2 - 3
    return logits, torch.bernoulli(logits.sigmoid())


def test_the_further_metrics_of_a_worked_example():
    scores = score(torch.tensor([0.8, 0.6, 0.4, 0.4]).logit(), torch.tensor([1, 0, 1, 0]))
    assert scores.pr_auc == pytest.approx((1 + 2 / 4) / 2)
    assert scores.calibration == pytest.approx(2.2 / 2)
    assert scores.normalized_entropy == pytest.approx(-math.log2(0.8 * 0.4 * 0.4 * 0.6) / 4)


def test_each_metric_alone_gives_its_score_in_a_collection(device):
    logits, labels = (values.to(device) for values in noisy_rows(2000))
    kinds = {
        "auc": AUC,
        "pr_auc": PRAUC,
        "logloss": LogLoss,
        "calibration": Calibration,
        "normalized_entropy": NormalizedEntropy,
    }
    metrics = MetricCollection({name: kind() for name, kind in kinds.items()}).to(device)
    for _ in range(2):
        metrics.reset()
        for batch in zip(logits.split(500), labels.split(500), strict=True):
            assert metrics(*batch)["auc"].item() == pytest.approx(score(*batch, 500).auc)
        found = {name: value.item() for name, value in metrics.compute().items()}
        assert found == pytest.approx({name: getattr(score(logits, labels, 500), name) for name in kinds})


def test_torchmetrics_own_auc_ties_large_logits():
    """When it no longer does, and is as exact, ours can go."""
    assert binary_auroc(torch.tensor([20.0, 21.0]), torch.tensor([0, 1])) == 0.5


@pytest.mark.parametrize("kind", [AUC, LogLoss, ClickMetrics])
def test_a_label_that_is_not_0_or_1_is_refused(kind):
    with pytest.raises(ValueError, match="labels must be 0 or 1, and 1 are not"):
        kind()(torch.zeros(2), torch.tensor([-1, 1]))


def test_sums_stay_exact_in_a_16_bit_module_and_after_inference_mode():
    metric = torch.nn.ModuleList([LogLoss()]).to(torch.bfloat16)[0]
    with torch.inference_mode():
        metric.reset()
    for logit in [0.0] * 300 + [100.0] * 300:
        metric.update(torch.tensor([logit]), torch.ones(1))
    assert metric.compute().item() == pytest.approx(math.log(2) / 2)


def test_logits_that_would_be_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"must be \[rows\], got \[3, 1\]"):
        LogLoss().update(torch.zeros(3, 1), torch.zeros(3))


def test_past_the_limit_memory_stops_growing(monkeypatch):
    monkeypatch.setattr("recsys.metrics.pooled.EXACT_ROWS", 1000)
    metric, batch = AUC(), noisy_rows(200)
    for _ in range(30):
        metric(*batch)
        assert sum(map(len, metric.logits)) <= 1200


def test_the_areas_are_those_of_torchmetrics():
    logits, labels = noisy_rows(2000)
    logits = logits.round(decimals=1)
    scores = score(logits, labels, batch_size=512)
    assert scores.auc == pytest.approx(binary_auroc(logits, labels.long()).item())
    assert scores.pr_auc == pytest.approx(binary_average_precision(logits, labels.long()).item())


def test_past_the_limit_the_figures_hold(device, monkeypatch):
    logits, labels = (values.to(device) for values in noisy_rows(50_000))
    exact = score(logits, labels, batch_size=4096)
    monkeypatch.setattr("recsys.metrics.pooled.EXACT_ROWS", 10_000)
    metrics = ClickMetrics().to(logits.device)
    for batch in zip(logits.split(4096), labels.split(4096), strict=True):
        metrics.update(*batch)
    assert metrics.compute().as_dict() == pytest.approx(exact.as_dict(), abs=1e-5)
    curves = metrics.curves()
    assert curves.predicted == pytest.approx(curves.observed, abs=0.02)
    assert len(curves.predicted) == 10
    assert curves.true_positive_rates[0] == curves.false_positive_rates[0] == 0
    assert curves.true_positive_rates[-1] == curves.false_positive_rates[-1] == 1


@pytest.mark.parametrize("logits", [[20, 21], [800, 801], [-1e30, -800], [-9.001, -9]])
def test_the_histogram_keeps_the_order_of_extreme_logits(monkeypatch, logits):
    monkeypatch.setattr("recsys.metrics.pooled.EXACT_ROWS", 1)
    assert score(torch.tensor(logits), torch.tensor([0, 1])).auc == 1


def test_a_row_that_weighs_n_counts_as_n_rows():
    logits, labels, weights = torch.randn(60).round(), torch.randint(2, (60,)), torch.randint(4, (60,))
    weighted = ClickMetrics()(logits, labels, weights)
    repeated = score(logits.repeat_interleave(weights), labels.repeat_interleave(weights))
    assert weighted.as_dict() == pytest.approx(repeated.as_dict() | {"rows": 60})


def test_a_soft_label_is_part_of_a_positive_and_part_of_a_negative():
    logits, labels = torch.randn(30), torch.rand(30)
    halves = ClickMetrics()(
        logits.repeat(2), (torch.arange(60) < 30).float(), torch.cat([labels, 1 - labels])
    )
    assert ClickMetrics(soft=True)(logits, labels).as_dict() == pytest.approx(halves.as_dict() | {"rows": 30})


def test_errors_are_taken_row_by_row():
    assert RMSE()(torch.tensor([1.0, 3]), torch.tensor([1.0, 5])) ** 2 == pytest.approx(2)
    with pytest.raises(ValueError, match=r"must be \[rows\], got \[2, 1\], \[2\]"):
        RMSE().update(torch.tensor([[1.0], [3]]), torch.tensor([1.0, 5]))


def rank(rows):
    """`rows` are (group, score, label, weight)."""
    ranking = GroupRanking()
    for part in (rows[:3], rows[3:]):
        groups, *others = torch.tensor(part, dtype=torch.float64).view(-1, 4).T
        ranking.update(others[0], others[1], groups.long(), others[2])
    return ranking.compute()


def test_a_nan_score_gives_no_gauc_and_no_ndcg():
    assert rank([(0, math.nan, 1, 1), (0, 0.5, 0, 1), (1, 0.9, 1, 1), (1, 0.4, 0, 1)]) == (None, None, 0)


def test_gauc_weighs_groups_by_their_rows_and_leaves_out_those_of_one_class():
    u, v = [(0, 0.9, 1, 1), (0, 0.5, 0, 1), (0, 0.95, 0, 0)], [(1, 0.2, 1, 1), (1, 0.4, 0, 1)]
    found = rank([*u, *v, (2, 0.3, 0, 1), (2, 0.6, 0, 1)])
    assert (found.gauc, found.groups) == (0.5, 2)


@pytest.mark.parametrize("place", range(3))
def test_ndcg_averages_ties_and_leaves_out_groups_with_no_positive(place):
    rows = [(0, 0.5, at == place, 1) for at in range(3)] + [(1, 0.1, 0, 1), (1, 0.2, 0, 1)]
    assert rank(rows).ndcg == pytest.approx(0.7103, abs=5e-5)


def test_with_no_group_to_judge_the_figures_are_none():
    assert rank([]) == rank([(0, 0.5, 0, 1)]) == (None, None, 0)


@pytest.mark.parametrize("labels", [(0, 0, 1), (0, 0, 0.25, 1)])
def test_group_figures_match_their_definitions(labels, monkeypatch):
    monkeypatch.setattr("recsys.metrics.grouped._PIECE_ROWS", 64)
    draw = random.Random(len(labels))
    rows = [
        (int(draw.expovariate(0.15)), draw.randrange(8), draw.choice(labels), draw.choice([0.5, 1, 2]))
        for _ in range(300)
    ]
    aucs, ndcgs = [], []
    for group in {row[0] for row in rows}:
        _, s, y, w = torch.tensor([row for row in rows if row[0] == group], dtype=torch.float64).T
        pairs = (w * y)[:, None] * (w * (1 - y))
        if len(s) > 1 and pairs.any():
            aucs.append(
                (float((pairs * ((s[:, None] - s).sign() + 1) / 2).sum() / pairs.sum()), float(w.sum()))
            )
        if y.any():
            discounts = (torch.arange(len(s)) < 10) / torch.arange(2, len(s) + 2).double().log2()
            shared = torch.stack([y[s == value].mean() for value in s.sort(descending=True).values])
            ndcgs.append(float(shared @ discounts / (y.sort(descending=True).values @ discounts)))
    gauc = sum(auc * weight for auc, weight in aucs) / sum(weight for _, weight in aucs)
    assert rank(rows) == pytest.approx((gauc, sum(ndcgs) / len(ndcgs), len(aucs)))
