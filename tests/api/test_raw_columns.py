"""`dataset.raw`: from a column's cells to rows that a table finds for itself, and on to an artifact."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recsys
from recsys.config.dataset import DatasetSettings
from recsys.data import DataError, FeatureEncoder, Loader, prepare
from recsys.models import load_model
from tests.api.conftest import SMALL
from tests.cli.training_processes import assert_equal_to_rounding, finish_on_ranks

RAW = SMALL["dataset"] | {"raw": ["item"], "hash_rows": 500}


def renamed(rows):
    """The same rows with other items."""
    columns = rows.to_pydict()
    columns["item"] = [item + 100 for item in columns["item"]]
    return pa.table(columns)


def known_items(run):
    return set(load_model(run.path / "model").tables.known_ids("item").tolist())


@pytest.mark.parametrize("lists", [[], ["seen"]])
def test_all_64_bits_of_an_id_come_through_the_cache(tmp_path, lists):
    users, seen = [2**63 - 1, 2**63 - 2, -1, 2**63 - 1], [[-1, 7], [], [2**63 - 2], [7]]
    rows = pa.table(
        {"y": [0, 1, 0, 1], "tab": list("aabb"), "user": users, "seen": seen, "x": [1.5, 2, 3, 4]}
    )
    pq.write_table(rows, path := tmp_path / "rows.parquet")
    columns = {"lists": lists, "shared_tables": [["user", "seen"]]} if lists else {"ignore": ["seen"]}
    whole = {"split": "ordered", "valid_fraction": 0, "test_fraction": 0, "grow": False}
    data = prepare(
        DatasetSettings(name="custom", path=str(path), label="y", raw=["user"], **columns, **whole)
    )
    (batch,) = Loader(data.train, 4, shuffle=False).epoch(0)
    ids = dict(
        zip(batch.sparse.keys, batch.sparse.values.split(batch.sparse.lengths.sum(1).tolist()), strict=True)
    )
    first, second, third, again = ids["user"].tolist()
    assert first == again
    assert len({first, second, third}) == 3
    assert min(map(abs, (first, second, third))) > 2**32
    assert sorted(ids["tab"].tolist()) == [1, 1, 2, 2]
    if lists:
        assert ids["seen"][[0, 2]].tolist() == [third, second]
    assert torch.equal(data.encoder.encode(rows).sparse.values, batch.sparse.values)


def test_prediction_and_export_read_the_rows_that_training_gave(fit, rows):
    dataset = RAW | {"raw": ["item", "user"], "hash_rows": 40}
    run = fit(rows, dataset=dataset, trainer={"epochs": 1, "batch_size": 32})
    model, encoder = load_model(run.path / "model"), FeatureEncoder.load(run.path / "model/encoder")
    # The items leave room to spare, and the users have had to make way for each other.
    assert [len(model.tables.known_ids(name)) for name in ("item", "user")] == [12, 40]
    mixed = pa.concat_tables([rows, renamed(rows.slice(0, 50))])
    batch = encoder.encode(mixed)
    expected = model(batch.dense, batch.sparse).sigmoid().detach().numpy()
    np.testing.assert_allclose(run.predict(mixed), expected, atol=1e-5)
    np.testing.assert_allclose(recsys.load(run.export(prune_below=2)).predict(mixed), expected, atol=0.01)


def test_a_later_run_admits_new_ids_on_any_ranks(fit, rows):
    first = fit(rows, dataset=RAW, output_dir="monday", device="cpu")
    with pytest.warns(recsys.data.DataWarning, match="ids in column 'item' are unknown"):
        first.predict(renamed(rows))
    pq.write_table(renamed(rows), "tuesday.parquet")
    later = fit("tuesday.parquet", init_from=first, output_dir="one", device="cpu")
    assert len(known_items(later) - known_items(first)) == len(set(rows["item"].to_pylist()))
    assert known_items(first) < known_items(later)
    finish_on_ranks(2, "init_from=monday", "dataset.path=tuesday.parquet", "output_dir=two")
    assert_equal_to_rounding("one", "two")
    with pytest.raises(recsys.ConfigError, match=r"dataset\.raw"):
        fit(rows, init_from=first, dataset={"raw": []})


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"raw": ["iten"]}, "dataset.raw names 'iten'"),
        ({"hashed": ["history"]}, "both name the table of 'item'"),
    ],
)
def test_a_column_that_cannot_be_raw_is_named(fit, rows, dataset, message):
    with pytest.raises(DataError, match=message):
        fit(rows, dataset=RAW | dataset)
