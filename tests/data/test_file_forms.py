import csv
import gzip
import io
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from recsys.data import DataError, DataWarning, prepare, read_batches
from recsys.data.readers import text
from recsys.data.streaming import read_columns
from tests.data.click_log import LOG, as_csv, as_json_lines, changed, contents, custom, whole

CLEAN = as_csv()
HEADER, BODY = CLEAN.split("\n", 1)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("log/rows.csv", content)
        archive.writestr("__MACOSX/log/._rows.csv", "")
    return buffer.getvalue()


def as_parquet(log=LOG):
    pa.parquet.write_table(pa.Table.from_pylist(log), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


def as_arrow(new_writer):
    table = pa.Table.from_pylist(LOG)
    with new_writer(
        buffer := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as writer:
        writer.write_table(table, max_chunksize=1)
    return buffer.getvalue()


SAME_ROWS = {
    "tabs.tsv": as_csv(delimiter="\t"),
    "semicolons.csv": as_csv(delimiter=";", lineterminator="\r\n"),
    "old_mac.csv": as_csv(lineterminator="\r"),
    "spaces.txt": as_csv(delimiter=" "),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "quoted_and_spaced.csv": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "bom_and_blanks.csv": "\ufeff\n" + as_csv(lineterminator="\n\n") + "  \n,,,,,",
    "title.csv": "Who clicked on what, and in which city, in March\nclicked\n\n" + CLEAN,
    "names.csv": " Clicked,User ID ,CITY,Price,Views,Tags\n" + BODY,
    "reversed.csv": as_csv([dict(reversed(row.items())) for row in LOG]),
    "index.csv": as_csv([{"": at} | row for at, row in enumerate(LOG)]),
    "trailing_separator.csv": as_csv(lineterminator=",\n"),
    "points.csv": as_csv(
        [row | {"views": float(row["views"]), "clicked": float(row["clicked"])} for row in LOG]
    ),
    "true_false.csv": as_csv([row | {"clicked": bool(row["clicked"])} for row in LOG]),
    "printed_lists.csv": as_csv([row | {"tags": str(row["tags"])} for row in LOG]),
    "ROWS.CSV.GZ": gzip.compress(CLEAN.encode()),
    "rows.csv.xz": lzma.compress(CLEAN.encode()),
    "rows.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "rows.zip": zipped(CLEAN),
    "rows.jsonl": as_json_lines(),
    "json_without_extension": as_json_lines(),
    "absent_keys.jsonl": as_json_lines(
        [{key: v for key, v in row.items() if v not in (None, [])} for row in LOG]
    ),
    "mixed_types.jsonl": as_json_lines(changed(1, user_id=str(LOG[1]["user_id"]), clicked=True)),
    "mixed_case.jsonl": as_json_lines().replace('"city"', '"City"', 3),
    "rows.feather": as_arrow(pa.ipc.new_file),
    "rows.arrow": as_arrow(pa.ipc.new_stream),
    "arrow_without_extension": as_arrow(pa.ipc.new_stream),
    "rows.parquet": as_parquet(),
    "parquet_without_extension": as_parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_resaved_files_train_and_predict_alike(tmp_path, monkeypatch, clean, name):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 700)
    expected = contents(whole(clean.train))
    assert contents(whole(prepare(custom(tmp_path / name, SAME_ROWS[name])).train)) == expected
    schema = clean.encoder.schema
    assert sum(map(len, read_batches(tmp_path / name, clean.encoder, labels=True))) == len(LOG)
    tables = read_columns(str(tmp_path / name), schema, schema.columns)
    rows = pa.concat_tables(tables, promote_options="permissive")
    assert len(rows) == len(LOG)
    assert contents(clean.encoder.encode(rows[: len(clean.train)])) == expected


FAULTS = [
    ("a.csv", "", "has no rows"),
    ("a.csv", HEADER, "has no rows"),
    ("a.csv", BODY, "line 1: column 'clicked' is missing among '0', .*dataset.columns"),
    ("a.csv", CLEAN + "1,2\n", "line 42: expected 6 columns separated by ',', found 2"),
    ("a.csv", CLEAN + '1,2,a,1.5,0,"red\n1,2,a,1.5,0,big\n', "line 42: a quote is not closed"),
    ("a.csv", CLEAN + '1,2,"a,1.5,0,\n1,2,"b,1.5,0,\n', "line 42: a quote is not closed"),
    ("a.csv", CLEAN + '1,2,a,1.5,0,"red', "line 42: a quote is not closed"),
    (
        "a.csv",
        as_csv(changed(0, city="two\nlines")) + "5,2,a,1.5,0,\n",
        "line 43: column 'clicked' holds '5'",
    ),
    ("a.csv", as_csv(changed(4, clicked=None)), "line 6: column 'clicked' holds an empty value"),
    ("a.csv", as_csv(changed(4, clicked=4)), "line 6: .*dataset.label_threshold"),
    ("a.csv", as_csv(changed(4, price="#DIV/0!")), "line 6: column 'price' holds '#DIV/0!'"),
    (
        "a.csv",
        as_csv([row | {"price": "12,5"} for row in LOG]),
        "line 2: column 'price' .*dataset.categorical",
    ),
    ("a.csv", as_csv([row | {"price": "$3"} for row in LOG]), r"line 2: column 'price' holds '\$3'"),
    ("a.csv", as_csv(changed(39, views=2.5)), "line 41: column 'views' holds '2.5'.*dataset.dense"),
    ("a.csv", as_csv(changed(1, tags=["a"] * 65_537)), "line 3: column 'tags' .* the limit is 65,536"),
    ("a.csv", CLEAN.replace("views", "city"), "line 1: column 'city' appears more than once"),
    ("a.csv", CLEAN.encode("latin-1"), "line 4: not UTF-8"),
    (
        "a.csv",
        ",".join(["clicked", *map("c{}".format, range(10_000))]),
        "10,001 columns; the limit is 10,000",
    ),
    ("a.jsonl", as_json_lines() + '\n{"clicked": 1,}\n', "line 42: expected one JSON object"),
    ("a.json", json.dumps(LOG), "line 1: expected one JSON object"),
    ("a.jsonl", as_json_lines(changed(2, city={"id": 1})), "line 3: column 'city' holds nested values"),
    ("a.jsonl", as_json_lines(changed(2, tags="red")), "line 3: column 'tags' holds a list on other lines"),
    ("a.parquet", as_parquet()[:-20], "cannot be read"),
    ("a.parquet", as_parquet(changed(20, clicked=2)), "row 21: column 'clicked' holds 2"),
    ("a.xlsx", zipped(""), "save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_names_file_line_and_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 700)
    with pytest.raises(DataError, match=rf"{name}.*{message}"):
        prepare(custom(tmp_path / name, content))


@pytest.mark.parametrize("block", [1, 10, 10_000])
def test_quotes_and_line_breaks_in_values_survive_any_block_size(tmp_path, monkeypatch, clean, block):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", block)
    path = tmp_path / "rows.csv"
    path.write_text(f'{HEADER}\n1,1,"a\n\nb",1,1,\n1,1,5" disk,1,1,\n1,1,"c\nd",1,1,\n')
    cities = pa.concat_tables(read_columns(str(path), clean.encoder.schema, ["city"]))["city"]
    assert cities.to_pylist() == ["a\n\nb", '5" disk', "c\nd"]


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize(("word", "column"), [(b"Paris", "city"), (b"big", "tags")])
def test_parquet_in_small_groups_is_read_alike_and_its_broken_text_is_named(
    tmp_path, clean, coded, word, column
):
    rows, path = pa.Table.from_pylist(LOG), tmp_path / "log.parquet"
    rows = rows.set_column(2, "city", rows["city"].dictionary_encode()) if coded else rows
    pa.parquet.write_table(rows, path, row_group_size=15, compression="none")
    assert contents(whole(prepare(custom(path)).train)) == contents(whole(clean.train))
    assert next(read_columns(str(path), clean.encoder.schema, ["city"]))["city"].type == pa.string()
    with pytest.raises(DataError, match=f"log.parquet, column '{column}', cannot be read: .*UTF8"):
        prepare(custom(path, path.read_bytes().replace(word, b"\xff" + word[1:])))


def test_files_with_no_header(tmp_path, clean):
    data = prepare(custom(tmp_path / "rows.csv", BODY, columns=HEADER.split(",")))
    expected = contents(whole(clean.train))
    assert contents(whole(data.train)) == expected
    unlabelled = "".join(line[2:] for line in BODY.splitlines(keepends=True))
    for content, labels in ((CLEAN, expected[-1]), (unlabelled, None)):
        (tmp_path / "new.csv").write_text(content, "utf-8")
        batch = next(read_batches(tmp_path / "new.csv", data.encoder, labels=True, max_rows=32))
        assert contents(batch) == [*expected[:-1], labels]
    with pytest.raises(DataError, match=r"line 1: this may be a row or column numbers"):
        prepare(custom(tmp_path / "rows.csv", "0,1,2\n1,5,6\n", columns=["clicked", "item", "tags"]))


def test_a_label_named_by_number_needs_a_numbered_header(tmp_path, clean):
    numbered = custom(tmp_path / "a.csv", f"0,1,2,3,4,5\n{BODY}", label="0", lists=["5"])
    assert contents(whole(prepare(numbered).train))[-1] == contents(whole(clean.train))[-1]
    with pytest.raises(DataError, match=r"line 1: this may be a row or a header.*dataset\.columns"):
        prepare(custom(tmp_path / "a.csv", "0,a,b\n1,c,d\n" * 5, label="0", lists=[]))


@pytest.mark.filterwarnings("error")
def test_prediction_takes_blank_labels_and_other_columns_and_names_a_missing_one(tmp_path, clean):
    path = tmp_path / "new.csv"
    path.write_text(as_csv([row | {"clicked": None, "note": "x"} for row in LOG]), "utf-8")
    (batch,) = read_batches(path, clean.encoder, labels=False)
    assert (len(batch), batch.labels) == (40, None)
    path.write_text(CLEAN.replace("city", "town"), "utf-8")
    with pytest.raises(DataError, match=r"new\.csv, line 1: column 'city' is missing"):
        list(read_batches(path, clean.encoder, labels=False))


def test_prediction_warns_of_respelt_ids(tmp_path, clean):
    path = tmp_path / "new.csv"
    log = [{key: v for key, v in row.items() if key != "clicked"} | {"city": "PARIS"} for row in LOG]
    path.write_text(as_csv(log))
    with pytest.warns(DataWarning) as caught:
        assert sum(map(len, read_batches(path, clean.encoder, labels=False))) == 40
    (unknown,) = (str(warning.message) for warning in caught)
    assert "100% of the ids in column 'city' are unknown" in unknown


def test_tables_in_memory_encode_as_their_text_does(clean):
    natural = pa.Table.from_pylist(LOG[:32])
    frame = natural.drop_columns("user_id").to_pandas().astype({"price": "float32", "views": "float64"})
    frame = frame.astype({"city": "category", "clicked": bool}).assign(tags=frame.tags.map("|".join))
    frame["user_id"] = pd.array([row["user_id"] for row in LOG[:32]], "Int64")
    for table in (natural, pa.Table.from_pandas(frame.rename(columns=str.upper))):
        assert contents(clean.encoder.encode(table)) == contents(whole(clean.train))
    assert len(clean.encoder.encode(natural[:0])) == 0
    assert clean.encoder.encode(pa.Table.from_pylist(LOG[:1])).sparse.lengths[:, 0].tolist() == [
        1,
        1,
        1,
        0,
        1,
    ]
