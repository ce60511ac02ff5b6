import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import recsys
from recsys.config.composing import read_config
from recsys.models import Task, Tasks
from recsys.training.step import TrainStep
from tests.cli.training_processes import (
    TINY,
    assert_equal_to_rounding,
    assert_identical,
    finish_on_ranks,
    weights,
)
from tests.inference.shop import run_command

LOG_LOSS = partial(binary_cross_entropy_with_logits, reduction="none")
MODULE = "def squared(outputs, labels):\n    return (outputs.sigmoid() - labels) ** 2\n"


def squared(outputs, labels):
    return (outputs.sigmoid() - labels) ** 2


def with_loss(loss):
    return {"tasks": {"clicked": {"loss": loss}}}


def test_the_log_loss_as_a_custom_loss_trains_as_the_built_in_one(fit, rows):
    assert_equal_to_rounding(
        *(
            fit(rows, device="cpu", **more).path
            for more in (with_loss(nn.BCEWithLogitsLoss(reduction="none")), {})
        )
    )


def test_each_task_learns_from_its_own_loss_in_the_labels_unit(fit):
    def quantile(share):
        return lambda outputs, labels: torch.maximum(
            share * (labels - outputs), (share - 1) * (labels - outputs)
        )

    values = np.random.default_rng(0).uniform(1000, 2000, 2000)
    rows = {"low": values, "high": values, "shop": ["a", "b"] * 1000}
    tasks = {name: {"kind": "regression", "loss": quantile(q)} for name, q in (("low", 0.1), ("high", 0.9))}
    options = {"dataset": {"valid_fraction": 0}, "trainer": {"epochs": 2, "batch_size": 64}}
    run = recsys.fit(
        rows,
        labels=["low", "high"],
        tasks=tasks,
        model={"dropout": 0},
        device="cpu",
        verbose=False,
        **options,
    )
    assert run.predict({"shop": ["a"]})[0] == pytest.approx([1100, 1900], abs=60)


def test_weights_count_and_an_empty_label_does_not():
    def relative(outputs, labels):
        return (outputs - labels).abs() / labels  # Not finite at the 0 that stands for an empty label.

    tasks = Tasks([Task("a", "regression", weight=3, center=10, scale=2, custom_loss=relative)], named=True)
    outputs = torch.tensor([[1.0], [1.0], [-4.0]], requires_grad=True)
    loss = tasks.loss(outputs, torch.tensor([[8.0], [math.nan], [4.0]]), torch.tensor([2.0, 1.0, 1.0]))
    loss.backward()
    assert loss.item() == 3 * (2 * 4 / 8 + 2 / 4)
    assert outputs.grad.flatten().tolist() == [3 * 2 * 2 / 8, 0, -3 * 2 / 4]


def test_a_log_regression_is_given_logarithms_and_no_clamp():
    task = Task("a", "log_regression", center=1, custom_loss=lambda outputs, labels: outputs - labels)
    assert task.loss(torch.tensor([-3.0]), torch.tensor([math.e - 1])).item() == pytest.approx(-3)


@pytest.mark.parametrize("named", [False, True])
def test_a_down_sampled_log_has_the_loss_of_the_full_one(named):
    tasks = Tasks([Task("a", negative_rate=0.25, custom_loss=squared)], named=named)
    outputs, labels = (torch.tensor(part).view((2, 1) if named else 2) for part in ([0.3, 0.3], [1.0, 0.0]))
    predicted = tasks.predict(outputs).flatten()[0]
    assert tasks.loss(outputs, labels) == pytest.approx((1 - predicted) ** 2 + 4 * predicted**2)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (binary_cross_entropy_with_logits, r"one number for each row.*3 rows it gave \[\]"),
        (lambda outputs, labels: outputs[:, None] - labels, r"gave \[3, 3\]"),
        (lambda outputs, labels: None, "gave a NoneType"),
        (lambda outputs, labels: outputs.detach(), "no gradient"),
        (lambda outputs: outputs, "takes 1 positional argument"),
        (nn.MSELoss, "or an instance"),
        (nn.Bilinear(3, 3, 3), "neither trained nor saved"),
        ("nowhere.focal", "cannot import the loss nowhere.focal"),
        ("focal", r"package\.module\.function"),
        ("math.pi", "must be a function"),
    ],
)
def test_a_bad_loss_is_refused_before_there_is_a_run(fit, rows, loss, message):
    with pytest.raises(recsys.ConfigError, match=f"tasks.clicked.loss: .*{message}"):
        fit(rows, **with_loss(loss))
    assert not list(Path().iterdir())


def test_only_training_needs_the_loss(fit, rows, monkeypatch):
    Path("my_losses.py").write_text(MODULE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        run = fit(rows, **with_loss("my_losses.squared"))
        recsys.fit(resume=run, trainer={"epochs": 2}, verbose=False)
        del sys.modules["my_losses"]
    assert_identical(run.path, fit(rows, trainer={"epochs": 2, "batch_size": 64}, **with_loss(squared)).path)

    assert recsys.load(run.path).predict(rows).shape == (len(rows),)
    with pytest.raises(recsys.ConfigError, match="cannot import the loss my_losses"):
        recsys.fit(rows, init_from=run)
    plain = recsys.fit(rows, init_from=run, verbose=False, **with_loss(None))
    assert read_config(plain.path / "config.yaml")["tasks"]["clicked"]["loss"] is None


def test_a_loss_with_no_name_is_given_again_and_no_other_resumes(fit, rows):
    run, longer = fit(rows, **with_loss(LOG_LOSS)), {"trainer": {"epochs": 2}, "verbose": False}
    with pytest.raises(
        recsys.ConfigError, match=r"<partial>, which cannot be imported; give it to fit again"
    ):
        recsys.fit(resume=run, **longer)
    with pytest.raises(recsys.ConfigError, match=r"tasks\.clicked\.loss was '<partial>'"):
        recsys.fit(resume=run, **longer, **with_loss(squared))
    assert len(recsys.fit(resume=run, **longer, **with_loss(LOG_LOSS)).metrics["epochs"]) == 2


def test_the_command_takes_a_loss_on_any_number_of_ranks(fit, monkeypatch):
    # The last batch has one row, and this loss fails on none.
    Path("rank_losses.py").write_text(MODULE.replace("** 2", "** 2 + 0 * labels.max()"))
    monkeypatch.syspath_prepend(Path.cwd())
    Path("rows.csv").write_text("y,user,n\n" + "".join(f"{n % 3 % 2},u{n % 7},{n}\n" for n in range(81)))
    job = ("dataset=custom", "dataset.path=rows.csv", "dataset.labels=[y]", *TINY[2:], "trainer.epochs=1")
    assert run_command("train", ".", *job, "output_dir=plain").status == 0
    job += ("+tasks.y.loss=rank_losses.squared",)
    assert run_command("train", ".", *job, "output_dir=one").status == 0
    finish_on_ranks(2, *job, "output_dir=two")
    assert_equal_to_rounding("one", "two")
    recorded = recsys.Run("two").metrics
    assert (81 - recorded["valid"]["rows"] - recorded["test"]["rows"]) % 32 == 1
    assert not weights("one")["tables.user"].equal(weights("plain")["tables.user"])


def test_a_step_with_a_custom_loss_is_replayed_only_on_request(fit, rows, monkeypatch):
    chosen = []
    monkeypatch.setattr("recsys.api.building._can_replay", lambda *_: True)
    monkeypatch.setattr("recsys.api.building.STEPS_FOR_A_GRAPH", 1)
    monkeypatch.setattr("recsys.api.building.STEPS_FOR_COMPILING", 1)
    monkeypatch.setattr(TrainStep, "speed_up", lambda step, rows, **how: chosen.append(tuple(how.values())))
    fit(rows)
    fit(rows, **with_loss(squared))
    fit(rows, trainer={"epochs": 1, "compile": True}, **with_loss(squared))
    assert chosen == [(True, True), (False, False), (True, False)]


def test_a_custom_loss_is_traced_in_one_graph():
    tasks = Tasks([Task("a", negative_rate=0.5, custom_loss=squared), Task("b")], named=True)
    inputs = torch.randn(3, 2), torch.tensor([[1, 0], [math.nan, 1], [0, 0]])
    assert torch.compile(tasks.loss, backend="eager", fullgraph=True)(*inputs) == tasks.loss(*inputs)
