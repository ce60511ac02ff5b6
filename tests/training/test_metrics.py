import math

import pytest
import torch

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
