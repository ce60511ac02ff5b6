"""Several labels, side tables and histories, from a log to an exported model."""

import json
import math
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import recsys
from recsys.errors import ConfigError
from recsys.training.reporting.plots import write_summary_plot
from recsys.training.step import TrainStep
from tests.api.conftest import SMALL
from tests.cli.training_processes import assert_identical, finish_on_ranks, weights
from tests.inference.shop import run_command

LABELS = ["click", "like", "share", "ms"]
KINDS = {"share": {"kind": "soft"}, "ms": {"kind": "log_regression", "weight": 0.5}}
MODEL = {"embedding_dim": 4, "bottom_mlp": [4], "top_mlp": [8], "dropout": 0.1}


def feed(count, seed=0):
    """Even items are clicked, the first five users like, and only clicked rows have a `share`."""
    draw = np.random.default_rng(seed)
    users, items = draw.integers(10, size=count), draw.integers(12, size=count)
    clicks = draw.logistic(size=count) < 4 * (items % 2 == 0) - 2
    return pa.table(
        {
            "click": clicks.astype(int),
            "like": (draw.logistic(size=count) < 4 * (users < 5) - 3).astype(int),
            "share": pa.array((items + draw.random(count)) / 12, mask=~clicks),
            "ms": np.exp(6 + items / 3 + draw.normal(0, 0.2, count)).round(),
            "user": [f"u{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "price": draw.random(count),
            "importance": draw.uniform(0.5, 2, count),
            "at": 1_700_000_000 + draw.permutation(count) * 60,
        }
    )


def settings(dataset=None, model=None, **more):
    return {
        "labels": LABELS,
        "tasks": KINDS,
        "dataset": {"group": "user", "weight": "importance", "ignore": ["at"]} | (dataset or {}),
        "model": MODEL | (model or {}),
        "optimizer": {"lr": 0.2, "dense_lr": 0.02},
        "trainer": {"epochs": 2, "batch_size": 64},
        "verbose": False,
    } | more


@pytest.fixture(autouse=True)
def _empty_folder(fit):
    pass


@pytest.mark.parametrize("name", ["dlrm", "deepfm", "ple"])
def test_one_model_learns_every_label_and_predicts_each_in_its_own_unit(name, device):
    test, trainer = feed(400, seed=1), {"epochs": 3, "batch_size": 64, "select_by": "mean"}
    calm = settings(model={"name": name, "top_mlp": [32]}, optimizer={"lr": 0.2, "dense_lr": 0.005})
    run = recsys.fit(feed(1200), test=test, **calm | {"trainer": trainer}, device=device)
    scores = run.metrics["test"]
    click, like, share, ms = scores["tasks"].values()
    assert list(scores["tasks"]) == LABELS
    assert scores == click | {"tasks": scores["tasks"]}
    assert min(click["auc"], click["gauc"], like["auc"]) > 0.75
    assert like["gauc"] < 0.65  # A user's likes are all as likely.
    assert share["rows"] == sum(test["click"].to_pylist())
    assert ms["rmsle"] < 0.5

    predicted = run.predict(test.drop_columns([*LABELS, "importance"]))
    assert predicted.shape == (400, 4)
    errors = np.log1p(predicted[:, 3]) - np.log1p(test["ms"])
    assert math.sqrt(np.average(errors**2, weights=test["importance"])) == pytest.approx(ms["rmsle"], 1e-4)
    for label, task_scores in run.evaluate(test)["tasks"].items():
        assert task_scores == pytest.approx(scores["tasks"][label], abs=1e-4)


def test_the_commands_and_the_files_cover_every_task(tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", write_summary_plot)
    pa.parquet.write_table(feed(900), "log.parquet")
    run = recsys.fit("log.parquet", **settings(model={"name": "mmoe"}), output_dir="run", device="cpu")
    tags = EventAccumulator("run/tensorboard").Reload().Tags()["scalars"]
    assert {"train/loss", "valid/like/gauc", "test/click/ndcg", "test/ms/rmsle"} <= set(tags)
    assert Path("run/summary.png").read_bytes().startswith(b"\x89PNG")

    exported = run_command("quantize_export", tmp_path, "run=run", "bits=auto", "max_auc_drop=0.01")
    assert "ms: RMSLE" in exported.out
    valid = json.loads(Path("run/export_auto/report.json").read_text())["valid"]
    before, after = valid["before"]["tasks"], valid["after"]["tasks"]
    assert all(before[label]["auc"] - after[label]["auc"] <= 0.01 for label in LABELS[:3])
    assert after["ms"]["rmsle"] <= before["ms"]["rmsle"] * 1.01

    for _ in range(2):  # The second replaces the first's files.
        arguments = ("run=run", "input=log.parquet", "device=cpu")
        assert "like: AUC" in run_command("predict", tmp_path, *arguments).out
        assert "GAUC" in run_command("evaluate", tmp_path, *arguments, "output=scores.json").out
    written = pa.csv.read_csv("predictions.csv")
    assert written.column_names == LABELS
    np.testing.assert_allclose(np.transpose(written.columns), run.predict("log.parquet"), rtol=1e-6)


def with_histories(**more):
    """The items' `parity` comes from a side table, and their table is wider than the others."""
    items = pa.table({"item": [f"i{item}" for item in range(12)], "parity": ["even", "odd"] * 6})
    dataset = {
        "time": "at",
        "split": "time",
        "ignore": [],
        "side_tables": {"items": {"path": items, "key": "item"}},
        "histories": {"seen": {"of": "item", "by": "user", "length": 5}},
        "rates": {"by_user": {"by": "user"}, "by_item": {"by": "item"}},
    }
    return settings(
        dataset | more.pop("dataset", {}), tables={"per_table": {"item": {"embedding_dim": 6}}}, **more
    )


def test_attention_finds_what_only_the_history_tells(device):
    """A user clicks an item unless it was among the last two that they saw."""
    log = feed(3000).sort_by("at").to_pydict()
    seen = {user: [] for user in log["user"]}
    for row, (user, item) in enumerate(zip(log["user"], log["item"], strict=True)):
        log["click"][row] = int(item not in seen[user][-2:])
        seen[user].append(item)
    recent = {"histories": {"seen": {"of": "item", "by": "user", "length": 2}}, "rates": {}, "lag_seconds": 0}
    more = {"model": {"embedding_dim": 8, "top_mlp": [32]}, "trainer": {"epochs": 4, "batch_size": 64}}
    run = recsys.fit(log, **with_histories(dataset=recent, **more), device=device)
    assert run.metrics["test"]["auc"] > 0.9
    assert weights(run.path)["tables.item"].shape[1] == weights(run.path)["tables.seen_age"].shape[1] == 6


def test_shuffled_labels_cannot_be_predicted_from_histories_or_rates():
    log, order = feed(5000), np.random.default_rng(0).permutation(5000)
    for label in LABELS:
        log = log.set_column(log.column_names.index(label), label, log[label].take(order))
    more = {"dataset": {"split": "random", "test_fraction": 0.4}, "trainer": {"epochs": 1, "batch_size": 128}}
    scores = recsys.fit(log, **with_histories(**more), device="cpu").metrics["test"]["tasks"]
    assert [scores[label]["auc"] for label in LABELS[:3]] == pytest.approx([0.5] * 3, abs=0.045)


def test_importance_tells_which_feature_each_label_needs(tmp_path):
    run = recsys.fit(feed(1200), **settings(), output_dir="run", device="cpu")
    pa.parquet.write_table(feed(400, seed=1), "test.parquet")
    for _ in range(2):  # The second replaces the first's files.
        arguments = ("run=run", "input=test.parquet", "importance=true", "output=scores.json", "device=cpu")
        assert "Shuffled" in run_command("evaluate", tmp_path, *arguments).out
    costs = json.loads(Path("scores.json").read_text())["importance"]
    assert next(iter(costs)) == "item"
    assert min(costs["item"]["click"], costs["item"]["ms"], costs["user"]["like"]) > 0.2
    assert max(abs(costs["user"]["click"]), abs(costs["price"]["click"]), abs(costs["price"]["like"])) < 0.05
    assert Path("scores.png").read_bytes().startswith(b"\x89PNG")
    Path("photo.png").write_bytes(b"\x89PNG of something else")
    with pytest.raises(ConfigError, match="is not an earlier chart"):
        run.evaluate("test.parquet", importance=True, chart="photo.png")


def test_ranks_train_and_score_as_one_process():
    pa.parquet.write_table(feed(500), "log.parquet")
    recsys.fit("log.parquet", **with_histories(), output_dir="one", device="cpu")
    finish_on_ranks(
        2,
        "--config-path",
        str(Path("one").absolute()),
        "--config-name=config",
        "output_dir=two",
        "tables.sharding=row",
    )
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=2e-4)
    for label, task_scores in recsys.Run("two").metrics["test"]["tasks"].items():
        assert task_scores == pytest.approx(recsys.Run("one").metrics["test"]["tasks"][label], abs=1e-4)


@pytest.mark.parametrize(("select_by", "sign"), [("like.gauc", 1), ("ms.rmsle", -1)])
def test_labels_train_until_the_chosen_figure_stops_improving(select_by, sign):
    trainer = {"batch_size": 256, "select_by": select_by}
    metrics = recsys.fit(feed(500), **settings(trainer=trainer), device="cpu").metrics
    label, metric = select_by.split(".")
    values = [sign * epoch["valid"]["tasks"][label][metric] for epoch in metrics["epochs"]]
    assert metrics["best_epoch"] == values.index(max(values)) + 1 <= len(values) - 2


def test_a_label_to_select_by_may_be_spelled_as_in_the_settings():
    trainer = {"epochs": 1, "select_by": "Play.rmsle"}
    rows = feed(200).drop_columns("share").rename_columns({"ms": "play"})
    chosen = settings(labels=["click", "Play"], tasks={"Play": KINDS["ms"]}, trainer=trainer)
    assert recsys.fit(rows, **chosen).metrics["valid"]["tasks"]["play"]["rmsle"] > 0


def test_a_label_that_no_test_row_has_is_left_unscored(monkeypatch):
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", write_summary_plot)
    test = feed(40).filter(pc.field("click") == 0)
    share = recsys.fit(feed(200), test=test, **settings()).metrics["test"]["tasks"]["share"]
    assert (share["rows"], share["auc"], share["auc_undefined"]) == (0, None, "there are no rows")


def test_rows_with_no_group_are_not_ranked_together():
    rows = feed(200)
    run = recsys.fit(rows, **settings())
    signed_out = pa.array([None] * 100 + rows["user"].to_pylist()[100:])
    scores = run.evaluate(rows.drop_columns("user").append_column("user", signed_out))
    others = run.evaluate(rows[100:])
    assert scores["rows"] == 200
    for name in ("gauc", "ndcg", "groups"):
        assert scores[name] == pytest.approx(others[name])


def test_a_later_run_may_weigh_a_task_that_had_no_settings():
    rows = feed(200).drop_columns(list(KINDS))
    first = recsys.fit(rows, **settings(labels=["click", "like"], tasks={}))
    later = recsys.fit(rows, init_from=first, tasks={"like": {"weight": 3}}, verbose=False)
    assert [task.weight for task in recsys.load(later).model.tasks.members] == [1, 3]
    with pytest.raises(ConfigError, match=r"tasks\.like\.kind was 'binary' and is now 'soft'"):
        recsys.fit(rows, init_from=first, tasks={"like": {"kind": "soft"}})
    with pytest.raises(ConfigError, match=r"dataset\.labels must be the model's"):
        recsys.fit(rows, init_from=first, labels=[])


def test_a_fault_in_a_side_table_in_memory_is_not_laid_to_the_cache():
    items = {"items": {"path": {"item": ["i0", "i0"], "parity": ["even", "odd"]}, "key": "item"}}
    with pytest.raises(recsys.data.DataError, match=r"^the side table items in memory, row 2: .* repeats"):
        recsys.fit(feed(200), **settings({"side_tables": items}))


def test_a_side_table_whose_keys_match_no_row_is_named():
    items = {"items": {"path": {"item": [0, 1], "parity": ["even", "odd"]}, "key": "item"}}
    with pytest.raises(recsys.data.DataError, match="only 0 of 200 rows find their 'item'"):
        recsys.fit(feed(200), **settings({"side_tables": items}))


@pytest.mark.parametrize(
    "dataset",
    [
        {"sequences": [["seen", "item"]]},
        {"sequences": [["seen", "item"]], "grow": True},
        {
            "histories": {"h": {"of": "item", "by": "user", "where": "click"}},
            "raw": ["item"],
            "ignore": ["seen"],
        },
    ],
)
def test_having_a_row_does_not_tell_that_an_item_was_clicked(dataset):
    """Each item is shown once, and clicked by chance. Only the clicked ones come again, in the lists."""
    clicks = np.random.default_rng(0).random(1200) < 0.5
    seen = [np.flatnonzero(clicks[:row])[-8:].tolist() for row in range(1200)]
    rows = {"click": clicks, "item": np.arange(1200), "user": [7] * 1200, "at": 2 * 10**9 + np.arange(1200)}
    dataset = dataset | {"time": "at", "split": "time", "time_features": [], "hash_rows": 2000}
    chosen = settings(labels=["click"], tasks={}, trainer={"epochs": 1, "batch_size": 64})
    with warnings.catch_warnings(action="ignore"):
        scores = recsys.fit(rows | {"seen": seen}, **chosen | {"dataset": dataset}).metrics["test"]
    assert scores["calibration"] == pytest.approx(1, abs=0.3)


def test_a_replayed_and_a_compiled_step_attend_as_an_eager_one(gpu):
    def train(**speed):
        trainer = {"epochs": 2, "batch_size": 64, "cuda_graph": False, "compile": False} | speed
        return recsys.fit(feed(1500).sort_by("at"), **with_histories(trainer=trainer), device=gpu)

    eager = train()
    assert_identical(train(cuda_graph=True).path, eager.path)
    compiled = train(cuda_graph=True, compile=True).metrics["test"]
    assert compiled["logloss"] == pytest.approx(eager.metrics["test"]["logloss"], abs=0.03)


def test_a_dry_run_and_rows_on_the_device_leave_a_run_as_it_is(device, monkeypatch):
    pytest.importorskip("triton")

    def train(with_them):
        monkeypatch.setattr(TrainStep, "can_dry_run", with_them)
        monkeypatch.setattr("recsys.data.cache.loader.free_memory", lambda _: 10**9 * with_them)
        trainer = {"epochs": 2, "batch_size": 32, "accumulation_steps": 2, "cuda_graph": device == "cuda"}
        return recsys.fit(feed(600).sort_by("at"), **with_histories(trainer=trainer), device=device).path

    if device == "cpu":
        monkeypatch.setattr(TrainStep, "feed_from_device", lambda step, loader: loader.keep_on(step.device))
    with mock.patch.object(TrainStep, "dry_run", autospec=True, side_effect=TrainStep.dry_run) as dry_run:
        assert_identical(train(True), train(False))
    dry_run.assert_called_once()


def test_a_run_goes_on_under_auto_as_if_it_had_begun_so():
    auto = {"epochs": "auto", "batch_size": 256, "patience": 1}
    recsys.fit(feed(500), **with_histories(trainer=auto), output_dir="whole", device="cpu")
    recsys.fit(feed(500), **with_histories(trainer=auto | {"epochs": 1}), output_dir="halves", device="cpu")
    recsys.fit(resume="halves", trainer={"epochs": "auto"}, verbose=False)
    assert_identical("halves", "whole")


@pytest.mark.parametrize(("line", "epochs"), [("", "auto"), ("trainer: {epochs: 2}", "2")])
def test_the_epochs_of_a_config_file_hold_under_labels(tmp_path, monkeypatch, line, epochs):
    def train(settings, code, verbose):
        raise ConfigError(f"epochs {settings.trainer.epochs}")

    monkeypatch.setattr("recsys.api.fitting.train", train)
    Path("mine.yaml").write_text(
        f"defaults: [train, _self_]\ndataset: {{name: custom, path: x, labels: [a]}}\n{line}"
    )
    outcome = run_command("train", tmp_path, "--config-dir", str(tmp_path), "--config-name=mine")
    assert outcome.err == f"error: epochs {epochs}\n"


def test_a_last_fit_on_all_rows_keeps_its_last_epoch(monkeypatch, capsys):
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", write_summary_plot)
    everything = {"valid_fraction": 0, "test_fraction": 0}
    run = recsys.fit(feed(300), **settings(everything, trainer={}, verbose=True), device="cpu")
    assert "300 train, 0 validation, 0 test" in capsys.readouterr().out
    assert (run.metrics["best_epoch"], run.metrics["valid"], run.metrics["test"]) == (2, None, None)
    assert recsys.load(run.export()).predict(feed(5)).shape == (5, 4)
    with pytest.raises(ConfigError, match="needs validation rows"):
        run.export(bits="auto")


def test_the_negative_rate_moves_the_odds_and_no_weight(fit, rows):
    plain, corrected = (fit(rows, dataset=SMALL["dataset"] | {"negative_rate": rate}) for rate in (1, 0.1))
    torch.testing.assert_close(weights(corrected.path), weights(plain.path), rtol=0, atol=0)
    kept = plain.predict(rows)
    np.testing.assert_allclose(corrected.predict(rows), kept / (kept + (1 - kept) / 0.1), rtol=1e-4)
    assert corrected.metrics["down_sampled"] == ["valid", "test"]
    assert 0.6 < corrected.metrics["test"]["calibration"] < 2  # The kept rows alone would give far less.
    corrected.export()  # It warns unless it finds the run's own scores again.


class Linear(nn.Module):
    def __init__(self, num_dense, num_sparse, embedding_dim, num_labels):
        super().__init__()
        self.layer = nn.Linear(num_sparse * embedding_dim, num_labels)

    def forward(self, dense, pooled):
        return self.layer(pooled)


def test_a_custom_tower_is_told_the_number_of_labels():
    run = recsys.fit(feed(300), **settings() | {"model": Linear}, device="cpu")
    assert run.predict(feed(5)).shape == (5, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": {"clicks": {}}}, "tasks.clicks names none of dataset.labels"),
        ({"tasks": {"ms": {"kind": "poisson"}}}, "tasks.ms.kind must be one of"),
        ({"tasks": {"ms": {"weight": -1}}}, "tasks.ms.weight must be finite"),
        ({"tasks": {label: {"weight": 0} for label in LABELS}}, "a weight above 0"),
        ({"labels": ["ms", "share"], "dataset": {"negative_rate": 0.5}}, "ms must be binary"),
        ({"trainer": {"select_by": "ms.auc"}}, "select_by must be one of rmsle"),
        ({"trainer": {"select_by": "gauc"}, "dataset": {}}, "needs dataset.group"),
        ({"trainer": {"epochs": "many"}}, "a whole number, or auto"),
        ({"trainer": {"epochs": "auto", "patience": None}}, "a number with epochs=auto"),
        ({"trainer": {"epochs": "auto"}, "dataset": {"valid_fraction": 0}}, "needs validation rows"),
        ({"model": {"name": "mmoe", "experts": 0}}, "model.experts must be from 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        recsys.fit(feed(5), **settings() | changes)


def test_an_artifact_with_histories_predicts_as_its_run():
    run = recsys.fit(feed(600), **with_histories(), device="cpu")
    later = feed(20, seed=1).drop_columns(LABELS).to_pydict() | {"at": [1_800_000_000] * 20}
    found = recsys.load(run.export(bits="auto", prune_below=2), device="cpu").predict(later)
    np.testing.assert_allclose(found[:, :3], run.predict(later)[:, :3], atol=0.1)
