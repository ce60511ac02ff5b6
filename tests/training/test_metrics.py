import math
from dataclasses import asdict

import pytest
import torch
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from recsys.training.metrics import ClickMetrics


def score(logits, labels, batch_size=3):
    metrics = ClickMetrics()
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
    assert score(torch.ones(4), torch.ones(4)).merit > score(torch.zeros(4), torch.ones(4)).merit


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


def test_the_areas_are_those_of_torchmetrics():
    logits, labels = noisy_rows(2000)
    logits = logits.round(decimals=1)
    scores = score(logits, labels, batch_size=512)
    assert scores.auc == pytest.approx(binary_auroc(logits, labels.long()).item())
    assert scores.pr_auc == pytest.approx(binary_average_precision(logits, labels.long()).item())


def test_past_the_limit_no_more_rows_are_kept_and_the_figures_hold(device, monkeypatch):
    logits, labels = (values.to(device) for values in noisy_rows(50_000))
    exact = score(logits, labels, batch_size=4096)
    monkeypatch.setattr("recsys.training.metrics.EXACT_ROWS", 10_000)
    metrics = ClickMetrics()
    for batch in zip(logits.split(4096), labels.split(4096), strict=True):
        metrics.update(*batch)
        assert sum(map(len, metrics.logits)) <= 10_000
    assert asdict(metrics.compute()) == pytest.approx(asdict(exact), abs=1e-5)
    curves = metrics.curves()
    assert curves.predicted == pytest.approx(curves.observed, abs=0.02)
    assert len(curves.predicted) == 10
    assert curves.true_positive_rates[0] == curves.false_positive_rates[0] == 0
    assert curves.true_positive_rates[-1] == curves.false_positive_rates[-1] == 1


@pytest.mark.parametrize("logits", [[20, 21], [800, 801], [-1e30, -800], [-9.001, -9]])
def test_the_histogram_keeps_the_order_of_extreme_logits(monkeypatch, logits):
    monkeypatch.setattr("recsys.training.metrics.EXACT_ROWS", 1)
    assert score(torch.tensor(logits), torch.tensor([0, 1])).auc == 1
