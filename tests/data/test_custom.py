import datetime
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys import TableSpec
from recsys.data import DataError, DatasetConfig, FeatureEncoder, Loader, prepare
from recsys.data.cache import partition, scanning
from recsys.data.cache import summary as summary_module
from tests.data.click_log import LOG, as_csv, as_json_lines, changed, contents, custom, shown, whole


def bags(batch):
    """The ids and weights of each row, by feature."""
    sparse = batch.sparse
    ids = sparse.values.tolist()
    items = ids if sparse.weights is None else list(zip(ids, sparse.weights.tolist(), strict=True))
    ends = sparse.offsets.tolist()
    every = [items[start:stop] for start, stop in itertools.pairwise(ends)]
    return {key: every[at * len(batch) : (at + 1) * len(batch)] for at, key in enumerate(sparse.keys)}


def test_roles_and_summary(tmp_path):
    data = prepare(custom(tmp_path / "a.csv", as_csv()))
    assert [re.split(r"  +", line) for line in data.table.splitlines()] == [
        ["Column", "Role", "Distinct", "Missing", "Table"],
        ["clicked", "label, 32.5% positive"],
        ["price", "dense", "36", "10.0%", "price_bucket: 17 rows"],
        ["city", "categorical", "5", "0.0%", "city: 6 rows"],
        ["user_id", "categorical", "4", "15.0%", "user_id: 6 rows"],
        ["views", "categorical", "4", "0.0%", "views: 5 rows"],
        ["tags", "list, mean 1.5 ids", "3", "25.0%", "tags: 4 rows"],
    ]
    assert data.bag_sizes == {"city": 1, "user_id": 1, "views": 1, "tags": 1.5, "price_bucket": 1}


def test_settings_override_roles(tmp_path):
    settings = {"dense": ["Views"], "categorical": ["price"], "ignore": ["user id"], "hashed": ["city"]}
    encoder = prepare(custom(tmp_path / "a.csv", as_csv(), hash_rows=9, **settings)).encoder
    assert (encoder.schema.dense, encoder.schema.categorical) == (("views",), ("city", "price"))
    assert [table.kind for table in encoder.tables] == ["hash", "vocabulary", "vocabulary", "buckets"]


def test_no_dense_feature_and_only_empty_bags(tmp_path):
    log = [{"clicked": row["clicked"], "tags": []} for row in LOG]
    data = prepare(config := custom(tmp_path / "a.jsonl", as_json_lines(log)))
    batch = next(Loader(data.train, 5, shuffle=True).epoch(0))
    assert (batch.dense.shape, bags(batch)) == ((5, 0), {"tags": [[]] * 5})
    assert "warning: column 'tags' has no values" in shown(config)


def test_a_rating_becomes_a_label(tmp_path):
    log = [row | {"clicked": at % 10 / 2} for at, row in enumerate(LOG)]
    data = prepare(custom(tmp_path / "a.csv", as_csv(log), label_threshold=3.5))
    assert whole(data.train).labels[:10].tolist() == [0] * 7 + [1] * 3


@pytest.mark.parametrize("world_size", [1, 3])
def test_weighted_bags_stay_with_their_rows(tmp_path, monkeypatch, world_size):
    monkeypatch.setattr(partition, "CHUNK_ROWS", 13)
    log = [
        {
            "clicked": row % 2,
            "item": row,
            "seen": [row, "", *range(row % 4)],
            "w": [row, 9, *[0.5] * (row % 4)],
        }
        for row in range(100)
    ]
    log = [row | {"other": [] if row["item"] % 3 else ["a", "b"]} for row in log]
    settings = {"list_weights": [["seen", "w"]], "shared_tables": [["item", "seen"]], "split": "random"}
    data = prepare(custom(tmp_path / "a.csv", as_csv(log), lists=["other"], **settings))
    assert [table.features for table in data.encoder.tables] == [("item", "seen"), ("other",)]
    row_of = [
        bag[0][0]
        for bag in bags(
            data.encoder.encode(
                pa.table({"item": range(100), "seen": [""] * 100, "w": [""] * 100, "other": [""] * 100})
            )
        )["item"]
    ]
    visited, counts = [], np.zeros(data.encoder.tables[0].num_embeddings, int)
    for rank in range(world_size):
        for batch in Loader(data.train, 13, shuffle=True, rank=rank, world_size=world_size).epoch(0):
            found = bags(batch)
            for item, seen, other in zip(found["item"], found["seen"], found["other"], strict=True):
                row = int(seen[0][1])
                assert item == [(row_of[row], 1)]
                assert seen == [(row_of[row], row), *((row_of[at], 0.5) for at in range(row % 4))]
                assert [weight for _, weight in other] == ([] if row % 3 else [1, 1])
                np.add.at(counts, [at for at, _ in item + seen], 1)
                visited.append(row)
    assert len(set(visited)) == len(visited) == 80
    assert data.encoder.row_counts("item").tolist() == counts.tolist()


def test_typed_ids_match_their_text(tmp_path):
    moment = datetime.datetime(2024, 1, 31, 9, 30)
    typed = {"a": [True], "b": [moment], "c": [moment.date()], "d": [2.5], "e": [[1, 20]], "f": [[1, 20]]}
    content = "clicked,a,b,c,d,e,f\n" + '1,TRUE,2024-01-31T09:30:00,2024-01-31,2.5,"[1, 20]",[ 1 20]\n' * 9
    data = prepare(custom(tmp_path / "a.csv", content, categorical=["d"], lists=["e", "f"]))
    batch = data.encoder.encode(pa.table(typed))
    assert len(batch.sparse.values) == 8
    assert batch.sparse.values.all()


def test_any_column_name_makes_a_table(tmp_path):
    names = ["user.id", "_x", "training", "price_bucket", "user:id", "%", "\x1b[0m"]
    log = [{"clicked": row["clicked"], "price": row["price"]} | dict.fromkeys(names, "a") for row in LOG]
    data = prepare(config := custom(tmp_path / "a.csv", as_csv(log), lists=[]))
    specs = [TableSpec(table.name, num_embeddings=2, embedding_dim=2) for table in data.encoder.tables]
    assert len({spec.name for spec in specs}) == len(names) + 1
    assert "\x1b" not in shown(config)


def test_warnings(tmp_path):
    random = np.random.RandomState(0)
    ratings = random.randint(1, 6, 400)
    columns = {
        "clicked": ratings >= 4,
        "rating": ratings,
        "dwell": ratings + random.rand(400),
        "row": range(400),
    }
    columns |= {"noise": random.rand(400), "user": random.randint(0, 150, 400), "tags": ["a"] * 400}
    columns |= {"genres": ["a|b"] * 400, "zone": random.randint(0, 3, 400) * 1.0}
    pa.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    summary = shown(custom(tmp_path / "a.parquet", dense=["dwell"], categorical=["rating"]))
    assert dict(re.findall(r"warning: column '(\w+)' (\w+ \w+ \w+)", summary)) == {
        "rating": "gives the label",
        "dwell": "gives the label",
        "row": "is unique per",
        "tags": "never holds two",
        "genres": "is read as",
    }
    assert "note: whole numbers are read as amounts in 'zone'" in summary


def test_large_counts_of_distinct_ids_are_estimated(tmp_path, monkeypatch):
    monkeypatch.setattr(summary_module, "_KEPT_HASHES", 1024)
    monkeypatch.setattr(scanning, "_MOST_PART_ROWS", 3000)
    content = "clicked,item\n" + "".join(f"{row % 3 % 2},{row % 10_000}\n" for row in range(20_000))
    summary = prepare(custom(tmp_path / "a.csv", content, lists=[], encoding="hash")).table
    assert int(re.search(r"~([\d,]+)", summary)[1].replace(",", "")) == pytest.approx(10_000, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": None}, "needs dataset.label"),
        ({"label": "click"}, "column 'click' is missing among 'clicked', 'user_id'"),
        ({"dense": ["age"]}, "dataset.dense names 'age', which is not one of 'clicked', "),
        ({"ignore": ["age"]}, "dataset.ignore names 'age'"),
        ({"hashed": ["price"]}, "dataset.hashed names 'price'"),
        ({"dense": ["tags"]}, "'tags' is in both dataset.dense and dataset.lists"),
        ({"ignore": ["clicked"]}, "'clicked' is in both dataset.label and dataset.ignore"),
        ({"shared_tables": [["city", "tags"], ["city", "views"]]}, "'city' more than once"),
        ({"list_weights": [["tags", "views"]]}, "line 2: column 'views' .* one weight for each id in 'tags'"),
        ({"lists": [], "ignore": ["user_id", "city", "price", "views", "tags"]}, "no column to learn from"),
    ],
)
def test_settings_that_do_not_fit_the_file(tmp_path, settings, message):
    with pytest.raises(DataError, match=message):
        prepare(custom(tmp_path / "a.csv", as_csv(), **settings))


def test_new_files_are_read_with_a_saved_encoders_roles(tmp_path):
    first = prepare(custom(tmp_path / "a.csv", as_csv(), dense=["views"], label_threshold=1))
    first.encoder.save(tmp_path / "encoder")
    encoder = FeatureEncoder.load(tmp_path / "encoder")
    assert encoder.schema == first.encoder.schema
    config = custom(tmp_path / "b.jsonl", as_json_lines(changed(1, clicked=5, new="x")), label=None, lists=[])
    assert contents(whole(prepare(config, encoder=encoder).train)) == contents(whole(first.train))
    with pytest.raises(DataError, match="the model's label is 'clicked'"):
        prepare(replace(config, label="views"), encoder=encoder)


def test_the_stored_format_keeps_the_released_keys(tmp_path):
    """Released encoders hold these keys and values, so none of them may change."""
    prepare(custom(tmp_path / "a.csv", as_csv(), ignore=["user_id", "views"])).encoder.save(
        tmp_path / "saved"
    )
    stored = json.loads((tmp_path / "saved" / "encoder.json").read_text())
    released = {
        "label": "clicked",
        "dense": ["price"],
        "categorical": ["city"],
        "lists": ["tags"],
        "list_separator": "|",
        "list_weights": {},
        "label_threshold": None,
        "headerless_columns": [],
        "criteo": False,
        "id_rules": 2,
    }
    assert {key: stored["schema"][key] for key in released} == released
    assert [table["kind"] for table in stored["tables"]] == ["vocabulary", "vocabulary", "buckets"]
    rows = pa.table({"price": [9.5] * 2, "city": ["Malmö", "New York, NY"], "tags": ["red|7", "big"]})
    assert FeatureEncoder.load(tmp_path / "saved").encode(rows).sparse.values.tolist() == [
        1,
        4,
        2,
        1,
        3,
        5,
        5,
    ]


PUBLIC_FORMS = [
    ("avazu_header.txt", {"label": "click"}, 100, r"warning: column 'id' is unique per row"),
    ("taobao_encoded.parquet", {"label": "clk"}, 100, r"clk +label, 4\.0% positive"),
    (
        "taobao_caret_lists.csv",
        {"label": "clk", "lists": ["click_sequence"], "list_separator": "^"},
        100,
        r"(?s)price +dense.*click_sequence +list",
    ),
    (
        "movielens_quoted_pipe_genres.txt",
        {"label": "rating", "label_threshold": 4, "lists": ["genres"]},
        200,
        r"rating +label >= 4",
    ),
]


@pytest.mark.parametrize(("name", "settings", "rows", "line"), PUBLIC_FORMS)
def test_public_forms(public_data, name, settings, rows, line):
    data = prepare(config := DatasetConfig(name="custom", path=str(public_data / "forms" / name), **settings))
    assert len(data.train) + len(data.valid) + len(data.test) == rows
    assert re.search(line, shown(config))
