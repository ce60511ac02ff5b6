"""Columns that no setting names get the role that their values call for."""

import numpy as np
import pandas as pd
import pytest

import recsys
from recsys.data import DataError, DatasetConfig, prepare
from tests.data.click_log import whole
from tests.data.test_honest_splits import prepared

ROWS = 1000
RANDOM = np.random.RandomState(0)
CENTS = RANDOM.randint(100, 1_000_000, ROWS)
LABELS = (RANDOM.rand(ROWS) < np.where(CENTS > 500_000, 0.75, 0.25)).astype(int)
NOISE = RANDOM.randint(100, 1_000_000, ROWS)
HISTORIES = [RANDOM.randint(1, 500, RANDOM.randint(1, 7)).tolist() for _ in range(ROWS)]
VECTORS = RANDOM.randn(ROWS, 3).round(2)
WORDS = ["red", "big", "new", "sale", "eco", "soft", "warm", "kids"]


def schema_of(tmp_path, columns, suffix="csv", **settings):
    rows, path = pd.DataFrame({"y": LABELS, "item": NOISE % 40} | columns), tmp_path / f"log.{suffix}"
    getattr(rows, f"to_{suffix}")(path, index=False)
    return prepare(DatasetConfig(name="custom", path=str(path), label="y", **settings)).encoder.schema


def joined(lists, mark):
    return [mark.join(map(str, items)) for items in lists]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_whole_numbers_are_amounts_by_their_name_or_their_labels(tmp_path, suffix):
    amounts = {"cents": CENTS, "x7": CENTS, "playTimeMs": NOISE, "num_orders": NOISE, "views_7d": NOISE}
    amounts |= {"price": 5000 + NOISE % 5000, "credit_score": 600 + NOISE % 250, "x6": CENTS + 2_000_000}
    ids = {"user_id": CENTS, "customer": CENTS, "c2": NOISE, "row_of_log": CENTS.argsort().argsort()}
    ids |= {"time_ms": CENTS + 1_700_000_000_000, "clicks": CENTS % 5, "x8": CENTS // 10_000, "x9": CENTS}
    schema = schema_of(tmp_path, amounts | ids, suffix, hashed=["x9"])
    assert ({*schema.dense}, {*schema.categorical}) == ({*amounts}, {"item", *ids})
    assert "cents" in schema_of(tmp_path, amounts, suffix, categorical=["cents"]).categorical


def test_a_model_learns_from_the_order_of_whole_amounts(tmp_path):
    random = np.random.RandomState(1)
    rows = pd.DataFrame({"user": random.randint(60, size=8000), "cents": random.randint(100, 10**6, 8000)})
    rows["y"] = (random.rand(8000) < np.where(rows.cents > 500_000, 0.75, 0.25)).astype(int)
    run = recsys.fit(rows[:4000], test=rows[4000:], label="y", output_dir=str(tmp_path / "run"))
    assert run.metrics["test"]["auc"] > 0.72


def test_ids_with_a_point_are_ids(tmp_path):
    columns = {
        "browser": [f"{123456789 + own % 50}.{1699990010 + own % 50}" for own in NOISE],
        "diagnosis_code": [f"250.{own % 20}" for own in NOISE],
        "share": RANDOM.rand(ROWS) * 1e8,
        "te_user_id": RANDOM.rand(ROWS),
        "item": np.where(np.arange(ROWS) == 7, 3.5, NOISE % 40),
    }
    schema = schema_of(tmp_path, columns)
    assert (schema.dense, schema.categorical) == (
        ("share", "te_user_id"),
        ("browser", "diagnosis_code", "item"),
    )
    floats = dict.fromkeys(["user_id", "item", "orders_per_user"], np.where(NOISE % 9, NOISE % 50, np.nan))
    assert schema_of(tmp_path, floats, "parquet").categorical == ("item", "user_id")


@pytest.mark.parametrize("mark", [" ", "  ", "\t", "|", "^", ",", ", ", ";", "::", ">", "#"])
@pytest.mark.parametrize("named", [[], ["seen"]])
def test_lists_in_text_are_lists(tmp_path, mark, named):
    tags = [[WORDS[own % 8] for own in items] for items in HISTORIES]
    schema = schema_of(tmp_path, {"seen": joined(HISTORIES, mark), "tags": joined(tags, mark)}, lists=named)
    assert (schema.lists, schema.list_separator) == (("seen", "tags"), mark.strip(" ") or " ")


def test_a_few_long_lists_show_that_commas_are_not_decimal(tmp_path):
    tags = [[own % 60, own % 7, own % 9][: 3 if at < 5 else 1 + at % 2] for at, own in enumerate(NOISE)]
    assert schema_of(tmp_path, {"tag": joined(tags, ",")}).lists == ("tag",)


def test_printed_lists_and_vectors(tmp_path):
    columns = {"seen": list(map(str, HISTORIES)), "image": list(map(str, VECTORS.tolist()))}
    schema = schema_of(tmp_path, columns | {"text": list(map(str, VECTORS))})
    assert (schema.lists, schema.vectors) == (("seen",), {"image": 3, "text": 3})
    assert schema_of(tmp_path, {"image": joined(VECTORS, " ")}).vectors == {"image": 3}
    assert schema_of(tmp_path, {"image": VECTORS.tolist()}, "parquet").vectors == {"image": 3}
    with pytest.raises(DataError, match=r"'scores' holds lists of something other than ids"):
        schema_of(tmp_path, {"scores": [str([own / 7 for own in items]) for items in HISTORIES]})


@pytest.mark.parametrize(
    "form",
    [
        "{}|{}|{}",
        "{}\t{}\t{}",
        "{:6.2f} {:6.2f} {:6.2f}",
        "({}, {}, {})",
        "tensor([{}, {},\n  {}], dtype=torch.float64)",
        "DenseVector([{}, {}, {}])",
    ],
)
def test_vectors_are_read_however_they_are_printed(form):
    printed, typed = (
        prepared(pd.DataFrame({"y": LABELS, "item": NOISE % 40, "image": column}))
        for column in ([form.format(*vector) for vector in VECTORS], VECTORS.tolist())
    )
    assert whole(printed.train).dense.equal(whole(typed.train).dense)


@pytest.mark.parametrize("stray", ["1 204", "12k"])
def test_a_stray_value_does_not_turn_whole_amounts_into_ids(tmp_path, stray):
    with pytest.raises(DataError, match=f"line 9: column 'cents' holds '{stray}'"):
        schema_of(tmp_path, {"cents": [*CENTS[:7], stray, *CENTS[8:]]})


def test_text_with_marks_in_it_stays_one_id(tmp_path):
    columns = {
        "title": [f"The {'Very ' * (own % 3)}Story{own % 200} ({1990 + own % 200 % 9})" for own in NOISE],
        "city": [["Oslo", "New York", "Rio de Janeiro"][own % 3] for own in NOISE],
        "day": [f"Nov {own % 28 + 1}, 2023 1:05 PM" for own in NOISE],
        "postal": [f"SW{own % 9}A {own % 7}AA" for own in NOISE],
        "slot": [f"{own % 9}|{own % 7}" for own in NOISE],
    }
    assert {*schema_of(tmp_path, columns).categorical} == {"item", *columns}


def test_lists_with_two_separators_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"'seen' seems to hold lists joined by ' '.*dataset\.lists"):
        schema_of(tmp_path, {"seen": joined(HISTORIES, " "), "tags": joined(HISTORIES, "|")}, lists=["tags"])


@pytest.mark.parametrize("filler", [0, -1])
def test_padding_is_found_at_either_end(tmp_path, filler):
    after = [items + [filler] * (6 - len(items)) for items in HISTORIES]
    real = RANDOM.randint(filler, 9, (ROWS, 6)).tolist()
    columns = {"after": after, "before": [items[::-1] for items in after], "real": real}
    columns["ragged"] = [[*items, filler] for items in HISTORIES]
    expected = {"after": str(filler), "before": str(filler)}
    assert schema_of(tmp_path, columns, "parquet").padding == expected
    text = {name: joined(lists, "|") for name, lists in columns.items()}
    assert schema_of(tmp_path, text, lists=["after"], sequences=[["before", "item"]]).padding == expected


@pytest.mark.parametrize("filler", ["0", "00000", "-999", "PAD", "<unk>", "None"])
def test_padding_is_found_however_it_is_written_and_beside_longer_lists(tmp_path, filler):
    padded = joined([items + [filler] * (4 - len(items)) for items in HISTORIES], "|")
    assert schema_of(tmp_path, {"seen": padded}).padding == {"seen": filler}


def test_amounts_and_ids_of_a_public_log(public_data):
    outcomes = ["long_view", "is_like", "is_profile_enter"]
    path = str(public_data / "kuairand/train.parquet")
    config = DatasetConfig(name="custom", path=path, label="is_like", ignore=["is_click", *outcomes[::2]])
    schema = prepare(config).encoder.schema
    assert schema.dense == ("duration_ms", "play_time_ms")
    assert schema.categorical == ("tab", "time_ms", "user_id", "video_id")
