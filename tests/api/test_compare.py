import json
import math
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import recsys
from recsys.data import DataError, DataWarning
from recsys.data.derive.seen_rows import SeenRows
from tests.api.logs import DAY, START, coin_flips
from tests.inference.shop import run_command

FIXTURE = Path(__file__).parents[1] / "fixtures/ranker_9761ea5"
SMALL = {"model": {"embedding_dim": 4, "bottom_mlp": [4], "top_mlp": [8]}, "device": "cpu", "verbose": False}
PLACES = ["$\\frac{$", "007", "a\x1b[2J\nb", "Zürich", None]
pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")


def day_log(day, rows=2000):
    log, draw = coin_flips(rows, day, user=60, item=40, page=500), np.random.default_rng([day, 1])
    odd = log["item"] % 2
    return log.assign(
        y=(draw.random(rows) < 0.2 + 0.6 * odd) * 1,
        like=np.where(draw.random(rows) < 0.3, np.nan, draw.random(rows) < 0.3 + 0.4 * odd),
        ms=np.exp(draw.normal(2 + odd)).round(),
        w=draw.uniform(0.5, 2, rows),
        at=START + day * DAY + 40 * np.arange(rows),
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`good` knows the item, and `blind` does not. Their labels differ, and so does the kind of `ms`."""
    dataset = {"weight": "w", "group": "user", "time": "at", "categorical": ["user", "page"]}

    def fit(name, log, labels, kind, features, **trainer):
        settings = {"dataset": dataset | {"categorical": features}, "tasks": {"ms": {"kind": kind}}} | SMALL
        trainer |= {"epochs": 2, "batch_size": 64}
        settings |= {
            "trainer": trainer,
            "optimizer": {"lr": 0.1, "dense_lr": 0.01},
            "output_dir": folder / name,
        }
        return recsys.fit(log, labels=labels, **settings)

    with (
        chdir(folder := tmp_path_factory.mktemp("models")),
        mock.patch("recsys.api.fitting.write_summary_plot"),
    ):
        features = ["user", "page"]
        good = fit("good", day_log(0), ["y", "like", "ms"], "log_regression", [*features, "item"])
        log = day_log(1).drop(columns=["item", "y"])
        return good, fit("blind", log, ["ms", "like"], "regression", features, select_by="like.gauc")


def test_the_values_are_those_of_evaluate_for_all_rows_and_for_a_slice(models):
    (good, blind), rows = models, day_log(2).assign(part=[1.0, 2.0] * 1000)
    with pytest.warns(DataWarning, match="compared only on 'like', 'ms'"):
        result = recsys.compare(good, blind, rows, slices="Part")
    assert (result["verdict"], result["select_by"]) == ("better", "like.auc")
    assert result["auc"] == result["tasks"]["like"]["auc"]
    # In other batches a prediction may round differently, which can break a tie.
    for found, part, error in ((result, rows, 1e-9), (result["slices"]["Part"]["2"], rows[1::2], 1e-4)):
        for side, model in (("new", good), ("old", blind)):
            expected, scores = model.evaluate(part)["tasks"]["like"], dict(found["tasks"]["like"])
            assert scores.pop("rows") == expected["rows"] < len(part)
            assert expected.keys() - scores.keys() == {"rows", "groups", "auc_undefined"}
            for name, score in scores.items():
                assert score[side] == pytest.approx(expected[name], rel=error)
                assert score["low"] < score["difference"] == score["new"] - score["old"] < score["high"]
    errors = np.log1p(blind.predict(rows)[:, 0].clip(0)) - np.log1p(rows["ms"])
    rmsle = result["tasks"]["ms"]["rmsle"]
    assert rmsle["new"] == pytest.approx(good.evaluate(rows)["tasks"]["ms"]["rmsle"])
    assert rmsle["old"] == pytest.approx(np.average(errors**2, weights=rows["w"]) ** 0.5, rel=1e-5)
    stream = pa.table(rows).to_reader(300)
    loaded = recsys.load(good, device="cpu")  # where the runs are, as a GPU rounds differently
    assert recsys.compare(loaded, blind.path, stream, slices=["Part"], device="cpu") == result


def test_copies_of_rows_within_their_groups_do_not_narrow_the_interval(models):
    rows = day_log(2, 500)
    once, thrice = (recsys.compare(*models, rows.loc[rows.index.repeat(count)]) for count in (1, 3))
    assert thrice["auc"] == pytest.approx(once["auc"], rel=1e-4)


def test_the_verdict_goes_by_the_score_that_the_new_model_was_selected_by(models, monkeypatch):
    monkeypatch.setattr("recsys.export.artifact.save_program", mock.Mock())  # It takes seconds.
    (good, blind), rows = models, day_log(2)
    for new in (blind, recsys.load(blind), blind.export(output_dir=blind.path.parent / "artifact")):
        result = recsys.compare(new, good, rows)
        assert (result["verdict"], result["select_by"]) == ("worse", "like.gauc")
    assert recsys.compare(good, blind, rows, select_by="ms.rmsle")["verdict"] == "better"
    result = recsys.compare(good, blind, rows, select_by="mean")
    like, ms = result["tasks"].values()
    assert result["mean"]["old"] == pytest.approx((like["auc"]["old"] - math.log(ms["rmsle"]["old"])) / 2)
    assert result["verdict"] == "better"
    assert recsys.compare(good, good, rows)["verdict"] == "undecided"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"select_by": "y.auc"}, "a label of both models"),
        ({}, {"select_by": "like.f1"}, r"have for 'like' \(auc, pr_auc, logloss, gauc, ndcg\)"),
        ({}, {"select_by": "ms.auc"}, r"have for 'ms' \(rmsle\)"),
        ({}, {"slices": ["country"]}, "a column of the rows"),
        ({"like": 0}, {}, "no interval for like.auc"),
        ({"user": 1}, {}, "no interval for like.auc"),
    ],
)
def test_what_cannot_be_compared_is_refused(models, changes, options, message):
    with pytest.raises(recsys.UserError, match=message):
        recsys.compare(*models, day_log(2, 200).assign(**changes), **options)


def test_rows_that_either_model_was_trained_on_are_refused_even_if_they_are_few(models):
    for day, name in enumerate(["new", "old"]):
        for rows in (pa.table(day_log(day)), pa.concat_tables(map(pa.table, [day_log(2), day_log(day)[:4]]))):
            with pytest.raises(DataError, match=f"the {name} model was trained on about (4|1,6..) of"):
                recsys.compare(*models, rows)
        # Its test rows, and other rows of its times.
        assert recsys.compare(*models, day_log(day)[-200:])["rows"]
        assert recsys.compare(*models, day_log(5).assign(at=day_log(day)["at"]))["rows"]


@pytest.mark.parametrize("kept", [0, 1])
def test_the_time_decides_where_too_few_fingerprints_are_kept(models, kept):
    new = recsys.load(models[0])
    new.encoder.seen_rows = new.encoder.seen_rows.sampled(kept) if kept else SeenRows()
    with pytest.raises(DataError, match=r"too few fingerprints .* 300 rows whose 'at' lies within its log"):
        recsys.compare(new, models[1], day_log(0)[:300])
    assert recsys.compare(new, models[1], day_log(2, 300))["rows"]
    new.encoder.event_log = replace(new.encoder.event_log, bounds=np.empty(0, np.int64))
    with pytest.warns(DataWarning, match="too few fingerprints"):
        recsys.compare(new, models[1], day_log(0)[:300])


def test_released_models_with_lagged_histories_are_compared():
    run, artifact, rows = (FIXTURE / name for name in ("run", "artifact", "wednesday.parquet"))
    with pytest.warns(DataWarning, match="does not record its trainer.select_by"):
        result = recsys.compare(artifact, run, rows)
    assert result["gauc"]["new"] == pytest.approx(recsys.evaluate(artifact, rows)["gauc"])
    with pytest.raises(recsys.ConfigError, match="no label to be compared on"):
        recsys.compare(run, FIXTURE / "worded", rows)


def test_a_retriever_is_refused():
    with pytest.raises(recsys.ConfigError, match=r"old must be a ranker's .* retrievers cannot be compared"):
        recsys.compare(
            FIXTURE / "run", FIXTURE.with_name("retriever_v1") / "run", FIXTURE / "wednesday.parquet"
        )


def test_models_that_read_a_label_differently_are_refused():
    old = recsys.load(FIXTURE / "worded")
    old.encoder.schema = old.encoder.schema.with_form({"positive": "view"})
    with pytest.raises(DataError, match="read different labels from 'action'"):
        recsys.compare(FIXTURE / "worded", old, FIXTURE / "wednesday.csv")


def test_the_command_exits_with_3_on_worse_and_keeps_text_and_earlier_files(models, tmp_path):
    day_log(2).assign(place=PLACES * 400).to_csv(tmp_path / "rows.csv", index=False)

    def command(new, old, *keys):
        return run_command("compare", tmp_path, f"new={new.path}", f"old={old.path}", "input=rows.csv", *keys)

    outcome = command(*models[::-1], "slices=[place]", "output=c.json")
    assert outcome.status == 3, outcome.err
    assert "worse, by like.gauc" in outcome.out
    assert all(f"place = {text} " in outcome.out for text in ("$\\frac{$", "007", r"a\x1b[2J\nb", "(empty)"))
    written = json.loads((tmp_path / "c.json").read_text())
    assert list(written["slices"]["place"]) == [*PLACES[:4], ""]
    picture = (tmp_path / "c.png").read_bytes()
    assert command(*models, "output=c.json").status == 0
    assert json.loads((tmp_path / "c.json").read_text())["verdict"] == "better"
    assert (tmp_path / "c.png").read_bytes() == picture != (tmp_path / "c_2.png").read_bytes()
    assert "no earlier comparison" in command(*models, f"output={models[0].path}/metrics.json").err
    (tmp_path / "photo.png").write_text("mine")
    assert "not an earlier chart" in command(*models, "chart=photo.png").err
