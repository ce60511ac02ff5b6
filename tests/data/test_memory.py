import io
import os
import pickle
import sys
from functools import partial

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from recsys.data import DataError, DatasetConfig, DataWarning, locate_rows, prepare, read_batches
from tests.data.click_log import LOG, as_csv, changed, contents, custom, whole

TABLE = pa.Table.from_pylist(LOG)
polars = partial(pytest.importorskip, "polars")
KINDS = {
    "arrow": lambda: TABLE,
    "record batch": lambda: TABLE.to_batches()[0],
    "dict": TABLE.to_pydict,
    "pandas": lambda: TABLE.to_pandas(integer_object_nulls=True).astype({"city": "category"}),
    "pandas with an index": lambda: TABLE.to_pandas(integer_object_nulls=True).set_index("views"),
    "polars": lambda: polars().from_arrow(TABLE).cast({"city": polars().Categorical}),
    "lazy polars": lambda: polars().from_arrow(TABLE).lazy(),
    "data set": lambda: datasets.Dataset(pa.Table.from_pylist(LOG[::-1])).select(range(39, -1, -1)),
    "streaming data set": lambda: datasets.Dataset(TABLE).to_iterable_dataset(),
    "generator": lambda: datasets.IterableDataset.from_generator(lambda: iter(LOG)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_in_memory_train_and_predict_as_their_file(clean, kind):
    data = prepare(custom(**locate_rows(KINDS[kind]())))
    assert data.encoder.digest() == clean.encoder.digest()
    assert contents(whole(data.train)) == contents(whole(clean.train))
    first, rest = read_batches(KINDS[kind](), clean.encoder, labels=True, max_rows=32)
    assert (contents(first), len(rest)) == (contents(whole(clean.train)), 8)


def test_integers_that_pandas_made_floats_are_still_ids(tmp_path):
    content = as_csv([row | {"user_id": row["user_id"] and row["user_id"] % 10} for row in LOG])
    from_frame = prepare(custom(**locate_rows(pd.read_csv(io.StringIO(content), dtype={"city": str}))))
    assert from_frame.encoder.digest() == prepare(custom(tmp_path / "a.csv", content)).encoder.digest()


def test_a_frame_of_real_rows_equals_its_file(public_data):
    path = public_data / "movielens" / "test.parquet"
    stored, *spooled = (
        prepare(DatasetConfig(name="custom", label="liked", lists=["genres"], **locate_rows(rows)))
        for rows in (path, pd.read_parquet(path), polars().read_parquet(path))
    )
    for data in spooled:
        assert data.encoder.digest() == stored.encoder.digest()
        assert contents(whole(data.test)) == contents(whole(stored.test))


def test_equal_rows_are_spooled_once(tmp_path):
    path = locate_rows(TABLE, cache_dir=tmp_path / "own")["path"]
    written = os.stat(path).st_ctime_ns
    assert path.startswith(str(tmp_path / "own"))
    assert locate_rows(pa.concat_tables([TABLE[:7], TABLE[7:]]), cache_dir=tmp_path / "own") == {"path": path}
    assert os.stat(path).st_ctime_ns == written
    assert locate_rows(TABLE[1:], cache_dir=tmp_path / "own") != {"path": path}


def test_declared_splits_yield_to_given_ones(tmp_path):
    parts = {"train": TABLE, "validation": TABLE[:3], "test": TABLE[:5]}
    splits = datasets.DatasetDict({name: datasets.Dataset(rows) for name, rows in parts.items()})
    data = prepare(custom(**locate_rows(splits)))
    assert (len(data.train), len(data.valid), len(data.test)) == (40, 3, 5)
    assert locate_rows(splits, test=tmp_path)["test_path"] == str(tmp_path)
    assert locate_rows("owner/name", valid="days/*.csv") == {"path": "owner/name", "valid_path": "days/*.csv"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"item": [1, "a"]}, "column 'item' is not of one type"),
        (pd.DataFrame([[1, 2]]), "column names must be text, got 0"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "column 'a' appears more than once"),
        ({"a": [1], "b": [1, 2]}, "column 'b' has 2 values, but 'a' has 1"),
        ({"a": [{}]}, "cannot be stored"),
        (TABLE[:0], "no rows"),
        (LOG, "a DataFrame or an Arrow table, got list"),
        (None, "got NoneType"),
        (datasets.DatasetDict(all=datasets.Dataset(TABLE)), "no split 'train'.*: all"),
    ],
)
def test_unusable_rows_are_refused(rows, message):
    with pytest.raises(DataError, match=message):
        locate_rows(rows)


def test_a_bad_row_is_placed_in_its_table_and_the_error_can_be_pickled(clean):
    bad = pa.Table.from_pylist(changed(35, clicked=7))
    with pytest.raises(DataError, match=r"^the valid table in memory, row 36: column 'clicked'"):
        prepare(custom(**locate_rows(TABLE, valid=bad)))
    with pytest.raises(DataError, match=r"^row 36") as caught:
        list(read_batches(bad, clean.encoder, labels=True))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_labels_are_read_only_if_wanted_and_there(tmp_path, clean):
    (tmp_path / "new.csv").write_text(as_csv(changed(35, clicked=7)), "utf-8")
    for rows, place in (
        (tmp_path / "new.csv", "line 37"),
        (pa.Table.from_pylist(changed(35, clicked=7)), "row 36"),
    ):
        batches = list(read_batches(rows, clean.encoder, labels=False, max_rows=32))
        assert [contents(batches[0]), len(batches[1])] == [[*contents(whole(clean.train))[:-1], None], 8]
        with pytest.raises(DataError, match=f"{place}: column 'clicked' holds"):
            list(read_batches(rows, clean.encoder, labels=True, max_rows=32))
    (batch,) = read_batches(TABLE.drop_columns("clicked"), clean.encoder, labels=True, max_rows=sys.maxsize)
    assert batch.labels is None


def test_no_rows_give_one_empty_batch(clean):
    assert [len(batch) for batch in read_batches(TABLE[:0], clean.encoder, labels=True)] == [0]
    with pytest.raises(DataError, match="'city' is missing"):
        list(read_batches(TABLE[:0].drop_columns("city"), clean.encoder, labels=True))


def test_unknown_ids_draw_one_warning(clean):
    rows = TABLE.to_pydict() | {"city": ["PARIS"] * 40}
    with pytest.warns(DataWarning, match="column 'city' are unknown") as caught:
        list(read_batches(rows, clean.encoder, labels=False, max_rows=20))
    assert len(caught) == 1


def test_a_batch_names_its_parts_and_fills_a_buffer(clean):
    first, second = read_batches(TABLE[:10], clean.encoder, labels=True, max_rows=5)
    assert (whole(clean.train).dense_keys, first.to("cpu").label_keys) == (("price",), ("clicked",))
    assert first.labels.tolist() == [0, 1, 0, 0, 1]

    before, buffer = contents(first), first.with_capacity(99)
    dense, values, *others = contents(buffer.copy_(second))
    assert [dense, values[: len(second.sparse.values)], *others] == contents(second)
    assert (len(values), contents(first)) == (99, before)
