"""Side tables, vectors, sequences and the size of each hashed table."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys.data import DataError, DatasetConfig, DataWarning, FeatureEncoder, prepare, read_batches
from recsys.data.encode.request import RequestEncoder
from tests.data.click_log import as_csv, as_json_lines, contents, whole

LOG = [{"click": at % 2, "item": [7, 8, 9, 404, None][at % 5]} for at in range(20)]
ITEMS = [
    {"item": 9, "maker": "x", "price": 1.5, "tags": ["red", "big"], "image": [0.5, -1.0]},
    {"item": 7, "maker": "y", "price": None, "tags": [], "image": [2.0, 0.25]},
    {"item": 8, "maker": "z", "price": 20.25, "tags": ["red"], "image": None},
]
MAKERS = [{"maker": "x", "land": "fr"}, {"maker": "y", "land": "se"}]


def by_hand(log=LOG, items=ITEMS):
    rows = [
        dict.fromkeys(ITEMS[0]) | next((own for own in items if own["item"] == row["item"]), {}) | row
        for row in log
    ]
    return [row | {"land": {"x": "fr", "y": "se"}.get(row["maker"])} for row in rows]


def save(path, rows):
    if path.suffix == ".parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(as_csv(rows) if path.suffix == ".csv" else as_json_lines(rows))
    return str(path)


def configure(folder, log=LOG, items=ITEMS, suffix="csv", **settings):
    tables = {
        "by_maker": {"path": save(folder / "makers.csv", MAKERS), "key": "maker"},
        "items": {"path": save(folder / f"items.{suffix}", items), "key": "Item"},
    }
    defaults = {
        "label": "click",
        "lists": ["tags"],
        "vectors": ["image"],
        "side_tables": tables,
        "min_count": 1,
    }
    return DatasetConfig(name="custom", path=save(folder / "log.csv", log), **defaults | settings)


def predicted(rows, encoder):
    (batch,) = read_batches(pa.Table.from_pylist(rows), encoder, labels=False)
    return contents(batch)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_join_gives_what_the_table_joined_by_hand_does(tmp_path, suffix):
    plain = prepare(configure(tmp_path, by_hand(), side_tables={}))
    data = prepare(configure(tmp_path, suffix=suffix))
    assert contents(whole(data.train)) == contents(whole(plain.train))
    data.encoder.save(tmp_path)
    (tmp_path / f"items.{suffix}").unlink()
    encoder = FeatureEncoder.load(tmp_path)
    assert (encoder.digest(), encoder.schema.inputs) == (data.encoder.digest(), ("item",))
    assert predicted(LOG, encoder) == predicted(by_hand(), plain.encoder)
    assert str(tmp_path) not in json.dumps(data.fingerprint)


def test_a_column_that_the_rows_bring_wins(tmp_path):
    log = [row | {"price": at + 0.5} for at, row in enumerate(LOG)]
    with pytest.raises(DataError, match=r"'price' is in the log and in the side table items.*items\.ignore"):
        prepare(configure(tmp_path, log))
    log = [
        row | {"price": own["price"] if at else 0.5}
        for at, (row, own) in enumerate(zip(LOG, by_hand(), strict=True))
    ]
    plain = prepare(configure(tmp_path, by_hand(log), side_tables={}))
    data = prepare(configure(tmp_path, log))
    assert contents(whole(data.train)) == contents(whole(plain.train))
    assert predicted(LOG, data.encoder) == predicted(by_hand(), plain.encoder)
    brought = [{"item": 404, "maker": "x", "image": [1, 2], "tags": ["big"]}]
    assert predicted(brought, data.encoder) == predicted(by_hand(brought), plain.encoder)


@pytest.mark.parametrize("attended", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_a_requests_lists_are_joined_and_attended_to_as_a_files_are(tmp_path, joined, attended):
    settings = {"sequences": [["tags", "maker"]]} if attended else {}
    source = {} if joined else {"log": by_hand(), "side_tables": {}}
    encoder = prepare(configure(tmp_path, **source, **settings)).encoder
    rows = by_hand([{"item": 9, "tags": tags} for tags in (["big", "", "new"], [], [None], ["red"])])
    columns = pa.Table.from_pylist(rows).to_pydict()
    ids, lengths, _ = RequestEncoder(encoder).encode(columns, {}, 4).repeated()
    (batch,) = read_batches(columns, encoder, labels=False)
    assert (ids.tolist(), lengths.tolist()) == (batch.sparse.values.tolist(), batch.sparse.lengths.tolist())
    assert lengths[encoder.layout.features.index("tags")].tolist() == [2, 2 * joined, 2 * joined, 1]


def test_a_key_need_not_be_a_feature_and_a_label_in_a_side_table_is_not_read(tmp_path):
    data = prepare(configure(tmp_path, items=[row | {"click": 1} for row in ITEMS], ignore=["item", "maker"]))
    assert list(data.encoder.sources) == ["price", "image", "land", "tags"]
    assert 0 < whole(data.train).labels.mean() < 1
    assert len({str(predicted([{"item": item}], data.encoder)) for item in (7, 8, 9, 404)}) == 4


def test_resuming_keeps_the_stored_rows_and_training_on_reads_the_files_again(tmp_path):
    first = prepare(configure(tmp_path))
    items = [*ITEMS, ITEMS[0] | {"item": 404}]
    config = configure(tmp_path, items=items)
    continued = prepare(config, encoder=first.encoder, add_counts=True)
    assert predicted([{"item": 404}], continued.encoder) == predicted(
        by_hand([{"item": 404}], items), first.encoder
    )
    assert contents(whole(continued.train)) != contents(whole(first.train))
    assert contents(whole(prepare(config, encoder=first.encoder).train)) == contents(whole(first.train))
    (tmp_path / "items.csv").unlink()
    assert prepare(config, encoder=first.encoder).fingerprint == first.fingerprint
    with pytest.raises(DataError, match=r"dataset\.side_tables\.items\.path: cannot open"):
        prepare(config)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"item": "7.0"}, r"items\.csv, line 5: column 'item' repeats the key '7.0' of .*items\.csv, line 3"),
        ({"item": None}, r"items\.csv, line 5: column 'item' holds an empty value, which is not a key"),
        ({"item": 1, "price": "low"}, r"items\.csv, line 5: column 'price' holds 'low'"),
        ({"item": 1, "image": [1, 2, 3]}, r"items\.csv, line 5: column 'image' .* a list of 2 numbers"),
        ({"item": 1, "image": [1, "inf"]}, r"items\.csv, line 5: column 'image' .* a finite number"),
    ],
)
def test_a_bad_row_names_its_file_line_and_column(tmp_path, row, message):
    with pytest.raises(DataError, match=message):
        prepare(configure(tmp_path, items=[*ITEMS, ITEMS[0] | row]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log": [{"click": 1, "other": 2}] * 5}, "key names 'maker', which is not one of 'click', 'other'"),
        ({"items": [row | {"land": 1} for row in ITEMS]}, "'land' is in the side tables items and by_maker"),
        ({"ignore": ["land"]}, "by_maker adds no column"),
        ({"weight": "price"}, "'price' must be in .* itself"),
        ({"dense": ["item"]}, "items.key needs single ids"),
        ({"side_tables": {"items": {"key": "item"}}}, r"side_tables\.items\.path must be"),
        (
            {"sequences": [["tags", "price"]], "dense": ["price"]},
            "in both dataset.dense and dataset.sequences",
        ),
        ({"sequences": [["tags", "item"]], "hash_sizes": {"tags": 5, "item": 6}}, "several sizes"),
        ({"hash_sizes": {"item": 0}}, r"hash_sizes\.item must be from 1"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        prepare(configure(tmp_path, **settings))


def test_a_vector_gives_scaled_dense_columns_and_no_table(tmp_path):
    data = prepare(configure(tmp_path, valid_fraction=0, test_fraction=0))
    assert data.encoder.sources["image"] == (("image[0]", "image[1]"), ())
    np.testing.assert_allclose(whole(data.train).dense[:3, 1:], [[1, 1], [0, 0], [-1, -1]], atol=1e-6)


def test_a_sequence_shares_the_table_of_its_query_and_each_table_has_its_own_size(tmp_path):
    config = configure(tmp_path, lists=[], sequences=[["tags", "item"]], hash_sizes={"tags": 50, "land": 9})
    encoder = prepare(config).encoder
    tables = {table.name: (table.kind, table.num_embeddings, table.features) for table in encoder.tables}
    assert (tables["item"], tables["land"]) == (("hash", 50, ("item", "tags")), ("hash", 9, ("land",)))
    assert tables["maker"][0] == "vocabulary"
    assert [vars(own) for own in encoder.sequences] == [{"name": "tags", "query": "item", "extras": ()}]
    assert encoder.sources["tags"][0] == ("tags_length",)


def test_a_trained_model_says_which_relations_it_cannot_follow(tmp_path):
    encoder = prepare(configure(tmp_path)).encoder
    with pytest.warns(DataWarning, match="dataset.sequences has no effect on 'tags'"):
        prepare(configure(tmp_path, sequences=[["tags", "item"]]), encoder=encoder)
