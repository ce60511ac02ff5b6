"""A score that a run reports is the one that its user gets. No model can predict a coin flip."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.data import DataError, DataWarning
from tests.api.logs import DAY, START, auc, coin_flips, plain_log

pytestmark = pytest.mark.filterwarnings("ignore::recsys.data.DataWarning")
CHANCE = pytest.approx(0.5, abs=0.07)


def test_the_split_follows_time_so_a_story_is_not_scored_by_its_own_future(default_fit):
    draw, times = np.random.default_rng(0), np.linspace(0, 10 * DAY, 6000).astype(int)
    stories = times // (3 * 3600) * 5 + draw.integers(5, size=6000)
    clicks = draw.random(6000) < draw.choice([0.1, 0.9], 1000)[stories]
    rows = pd.DataFrame({"story": stories, "at": START + times, "y": clicks}).sample(frac=1, random_state=0)
    leaky = default_fit(rows, dataset={"time": "at", "split": "random"}, trainer={"epochs": 3})
    assert leaky.metrics["test"]["auc"] > 0.8
    honest = default_fit(rows, dataset={"time": "at", "time_features": []})
    assert honest.metrics["test"]["auc"] == CHANCE


def test_a_mood_of_the_day_is_not_in_a_history_that_a_deployed_model_holds(default_fit):
    draw, times = np.random.default_rng(0), np.arange(8800) * DAY // 800
    rows = coin_flips(8800, user=40, item=30).assign(at=START + times)
    rows["y"] = draw.random(8800) < draw.choice([0.1, 0.9], (11, 40))[times // DAY, rows["user"]]
    log, tomorrow = rows[:8000], rows[8000:]
    settings = {
        "time": "at",
        "ignore": ["user"],
        "histories": {"seen": {"of": "item", "by": "user", "length": 5}},
    }
    run = default_fit(log, dataset=settings, trainer={"epochs": 2})
    assert run.metrics["test"]["auc"] == pytest.approx(auc(run, log[7200:]), abs=1e-6)
    assert run.evaluate(tomorrow)["auc"] == pytest.approx(auc(run, tomorrow), abs=1e-6)
    assert run.metrics["test"]["auc"] < 0.65
    fed = default_fit(log, dataset=settings | {"lag_seconds": 0}, trainer={"epochs": 2})
    assert min(fed.metrics["test"]["auc"], fed.evaluate(tomorrow)["auc"]) > 0.8


def test_a_click_that_is_logged_after_its_impression_is_not_told_by_a_rate(default_fit):
    shown = coin_flips(4000, user=300, item=300).assign(at=START + 200 * np.arange(4000))
    clicked = shown[shown["y"] == 1].assign(at=lambda rows: rows["at"] + 5)
    rows = pd.concat([shown.assign(y=0), clicked])
    run = default_fit(rows, dataset={"time": "at", "rates": {"pair": {"by": ["user", "item"]}}})
    assert run.metrics["test"]["auc"] == CHANCE


def test_an_item_does_not_earn_its_row_by_being_in_a_list_of_clicks(default_fit):
    rows = coin_flips(4000, user=50).assign(item=[f"i{at}" for at in range(4000)])
    clicks, seen = {}, []
    for user, item, y in rows[["user", "item", "y"]].itertuples(index=False):
        seen.append(clicks.setdefault(user, [])[-5:])
        clicks[user] += [item] * y
    run = default_fit(rows.assign(seen=seen), dataset={"shared_tables": [["item", "seen"]]})
    assert run.metrics["test"]["auc"] == CHANCE


def test_events_that_are_delivered_twice_are_not_scored_by_their_copies(default_fit):
    rows = coin_flips(3000, **dict.fromkeys("abcdef", 500))
    test = default_fit(pd.concat([rows, rows])).metrics["test"]
    assert (test["auc"], test["rows"]) == (pytest.approx(0.5, abs=0.1), 600)


def test_rows_that_were_trained_on_raise_no_score_unsaid(default_fit):
    rows = coin_flips(6000, **dict.fromkeys("abcdef", 300))
    with pytest.raises(DataError, match=r"500 of the 500 test rows repeat training rows.*dataset\.test_path"):
        default_fit(rows, test=rows[:500], dataset={"valid_fraction": 0})
    with pytest.warns(DataWarning, match="test rows repeat training rows, and so are left out"):
        first = default_fit(
            rows[:3000], test=rows[2500:3500], dataset={"valid_fraction": 0}, trainer={"epochs": 6}
        )
    assert (first.metrics["test"]["auc"], first.metrics["test"]["rows"]) == (CHANCE, 500)

    for model in (first, recsys.load(first.export())):
        with pytest.warns(DataWarning, match="was trained on about 1,000 of these 2,000 rows"):
            assert model.evaluate(rows[2000:4000])["trained_rows"] == 1000
        assert "trained_rows" not in model.evaluate(rows[3000:])

    with pytest.warns(DataWarning, match="repeat rows that the model was trained on, and so are trained on"):
        second = default_fit(rows, init_from=first, dataset={"valid_fraction": 0.1}, trainer={"epochs": 1})
    assert second.metrics["test"]["auc"] == pytest.approx(0.5, abs=0.1)
    resumed = recsys.fit(resume=second, output_dir="again", dataset={"cache_dir": "other"}, verbose=False)
    assert resumed.metrics["test"] == second.metrics["test"]
    with pytest.raises(DataError, match="rows that the model was trained on"):
        default_fit(rows[:3000], init_from=first)


def test_a_run_on_stand_in_rows_is_no_start_for_another(default_fit):
    run = recsys.fit(dataset={"synthetic_rows": 300}, trainer={"epochs": 1}, verbose=False)
    with pytest.raises(recsys.ConfigError, match="generated rows, which stood in for a failed download"):
        recsys.fit("real.tsv", init_from=run)


def test_rows_that_repeat_by_chance_are_split_like_any_others(default_fit):
    rows = coin_flips(4000, user=15, item=15)
    rows["y"] = np.random.default_rng(1).random((15, 15))[rows["user"], rows["item"]] < 0.5
    run = default_fit(rows)
    assert (run.metrics["test"]["rows"], run.metrics["test"]["auc"] > 0.95) == (400, True)


def test_new_items_are_learned_and_no_setting_is_needed_for_it(default_fit):
    first = default_fit(plain_log())
    assert first.metrics["test"]["auc"] > 0.7
    second = default_fit(plain_log(seed=1).assign(item=lambda rows: rows["item"] + 100), init_from=first)
    assert second.metrics["test"]["auc"] > 0.68
    last = default_fit(plain_log(seed=2), init_from=second, dataset={"valid_fraction": 0})
    assert len(last.metrics["epochs"]) == 2


def test_training_goes_on_until_an_interaction_is_learned(default_fit):
    rows, signs = coin_flips(6000, user=150, item=150), np.random.default_rng(1).choice([-1, 1], (2, 150))
    agree = signs[0, rows["user"]] == signs[1, rows["item"]]
    rows["y"] = np.random.default_rng(2).random(6000) < np.where(agree, 0.92, 0.08)
    assert default_fit(rows).metrics["test"]["auc"] > 0.88


def test_a_number_beyond_its_range_or_always_missing_does_no_silent_harm(default_fit):
    rows = plain_log().assign(rate=np.random.default_rng(1).uniform(1.0841, 1.0846, 4000))
    run, later = default_fit(rows, trainer={"epochs": 2}), plain_log(seed=3)
    usual = run.evaluate(later.assign(rate=rows["rate"]))["logloss"]
    assert run.evaluate(later.assign(rate=1.12))["logloss"] < usual + 0.1
    for empty in (later.assign(rate=None), later.assign(rate=None).to_dict("list")):
        with pytest.raises(DataError, match="'rate' is empty in 4,000 of 4,000 rows, and never was"):
            run.predict(empty)
    assert len(run.predict(later.assign(rate=None)[:20])) == 20
    assert len(run.predict(later.assign(rate=None)[:99].to_dict("list"))) == 99
    with pytest.raises(DataError, match="'rate' is empty in 100 of 100 rows"):
        run.predict(later.assign(rate=None)[:100].to_dict("list"))
    assert len(run.predict(later, context={"rate": None})) == 4000


@pytest.mark.parametrize(
    "settings", [{"ignore": ["E-mail"]}, {"ignore_others": True, "categorical": ["item"]}]
)
def test_an_ignored_column_is_never_written_and_the_cache_is_its_owners(default_fit, settings):
    rows = plain_log().assign(email=[f"someone{at}@example.com" if at else 0 for at in range(4000)])
    run = default_fit(rows, dataset=settings | {"cache_dir": "cache"}, trainer={"epochs": 1})
    default_fit(plain_log(seed=1).assign(email="other@example.com"), init_from=run)
    spooled = list(Path("cache").glob("rows/*/*.parquet"))
    assert len(spooled) == 2
    assert all(pd.read_parquet(path)["email"].isna().all() for path in spooled)
    kept = [path for path in (Path("cache"), *Path("cache").rglob("*")) if path.suffix != ".lock"]
    assert not any(path.stat().st_mode & 0o077 for path in kept)
