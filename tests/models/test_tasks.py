import math
from types import SimpleNamespace

import pytest
import torch

from recsys.models import PLE, Task, Tasks
from recsys.models.towers import ARCHITECTURES


def score(tasks, outputs, labels, **options):
    metrics = tasks.metrics(**options)
    metrics.update(
        torch.tensor(outputs), SimpleNamespace(labels=torch.tensor(labels), weights=None, groups=None)
    )
    return metrics.compute()


def test_each_task_has_an_auc_of_its_own():
    scores = score(Tasks([Task("a"), Task("b")], named=True), [[0.2, 0.9], [0.1, 0.8]], [[1.0, 1], [0, 0]])
    assert (scores.auc, scores.tasks["a"].auc, scores.tasks["b"].auc) == (1, 1, 1)


def test_the_weights_of_rows_do_not_cancel_those_of_tasks():
    tasks, outputs = Tasks([Task("a"), Task("b", weight=3)], named=True), torch.zeros(2, 2)
    assert tasks.loss(outputs, torch.eye(2), torch.tensor([0.5, 1.5])) / 2 == pytest.approx(4 * math.log(2))
    assert tasks.loss(outputs, torch.eye(2), torch.zeros(2)) == 0


def test_an_empty_label_leaves_its_row_out_of_that_task_alone():
    tasks = Tasks([Task("a"), Task("b", "regression")], named=True)
    labels, outputs = [[1.0, math.nan], [math.nan, 5], [0, 1]], torch.ones(3, 2, requires_grad=True)
    tasks.loss(outputs, torch.tensor(labels)).backward()
    p = torch.tensor(1.0).sigmoid().item()
    torch.testing.assert_close(outputs.grad, torch.tensor([[p - 1, 0], [0, -4], [p, 0]]))
    scores = score(tasks, [[1.0, 9], [9, 3], [0, 1]], labels).tasks
    assert (scores["a"].rows, scores["a"].auc, scores["b"].rows) == (2, 1, 2)
    assert scores["b"].rmse ** 2 == pytest.approx(2)


def test_a_log_regression_is_fitted_on_the_log_and_predicted_in_its_own_unit():
    task = Task("ms", "log_regression").centred(math.log(100), 2.0)
    outputs, labels = torch.tensor([0.0, 0.5, -9]), torch.tensor([99, 100 * math.e - 1, 0])
    torch.testing.assert_close(task.predict(outputs), labels)
    assert task.loss(outputs[:2], labels[:2]) == pytest.approx(0, abs=1e-10)
    scores = score(Tasks([task], named=True), [[0.0], [0.0]], [[99.0], [100 * math.e - 1]])
    assert scores.as_dict()["rmsle"] == pytest.approx(0.5**0.5, rel=1e-5)


def test_down_sampled_negatives_are_corrected_in_every_task():
    """The full log has 1 click in 11, and a like with every click. A fifth of its negatives is kept."""
    tasks = Tasks([Task("click", negative_rate=0.2), Task("like")], named=True)
    labels, best = [[1.0, 1], [0, 0], [0, 0]], torch.tensor([1 / 2, 1 / 10]).log().requires_grad_()
    tasks.loss(best.expand(3, 2), torch.tensor(labels)).backward()
    torch.testing.assert_close(best.grad, torch.zeros(2))
    torch.testing.assert_close(tasks.predict(best[None]), torch.full((1, 2), 1 / 11))
    scores = score(tasks, [best.tolist()] * 3, labels, down_sampled=True)
    assert [task.calibration for task in scores.tasks.values()] == pytest.approx([1, 1])


OPTIONS = {
    "dcn_v2": {"cross_layers": 1},
    "mmoe": {"expert_mlp": [5], "experts": 3},
    "ple": {"expert_mlp": [5], "experts": 2, "task_experts": 1, "levels": 2},
}
SIZES = {"num_dense": 2, "num_sparse": 3, "embedding_dim": 4, "bottom_mlp": [3], "top_mlp": [6]}


@pytest.mark.parametrize("num_labels", [None, 1, 3])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_tower_gives_an_output_for_each_label_and_trains_every_weight(name, num_labels):
    tower = ARCHITECTURES[name](**SIZES, **OPTIONS.get(name, {}), num_labels=num_labels)
    outputs = tower(torch.randn(7, 2), torch.randn(7, 12))
    assert outputs.shape == ((7,) if num_labels is None else (7, num_labels))
    outputs.sum().backward()
    assert all(weight.grad is not None for weight in tower.parameters())


def test_a_label_reaches_its_own_experts_and_the_shared_ones_only():
    tower = PLE(**SIZES, expert_mlp=[5], experts=1, task_experts=1, num_labels=2)
    tower(torch.randn(70, 2), torch.randn(70, 12))[:, 1].sum().backward()
    assert [bool(expert[0].weight.grad.any()) for expert in tower.levels[0].experts] == [False, True, True]
