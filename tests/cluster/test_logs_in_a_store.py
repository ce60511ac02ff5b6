"""Reading logs from a store, and keeping the cache there."""

import gzip
import io
import json
import lzma
import os
import random
import sys
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor

import deltalake
import numpy as np
import pyarrow as pa
import pytest

import recsys
from recsys import UserError, urls
from recsys.data import read_batches
from recsys.data.cache import preparation, staging
from recsys.data.readers.reading import open_files
from recsys.data.readers.row_file import Findings
from recsys.data.schema import CRITEO
from recsys.data.sources.files import find_files
from recsys.storage import list_files, upload
from tests.cluster.stores import KEY, SECRET, client_of, proxied, put
from tests.data.shop_log import ROWS, as_csv, as_parquet, edited, prepared, saved, seen_by_model
from tests.data.test_parts import RICH, SETTINGS, everything, in_processes, in_small_parts
from tests.inference.shop import run_command

DAYS = {f"day={day}/0.parquet": as_parquet(ROWS[50 * day - 50 : 50 * day]) for day in range(1, 13)}


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", text)
    return buffer.getvalue()


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.cluster)])
def test_a_store_changes_no_batch(store, tmp_path, monkeypatch, processes):
    files = {
        "log/0.csv": as_csv(RICH[:200]),
        "log/1.parquet": as_parquet(RICH[200:450], row_group_size=70),
        "log/2.csv.gz": gzip.compress(as_csv(RICH[450:500]).encode()),
        "log/3.csv.xz": lzma.compress(as_csv(RICH[500:550]).encode()),
        "log/4.zip": zipped(as_csv(RICH[550:])),
        "log/_SUCCESS": "",
        "log/.hidden/5.csv": "other,columns\n",
        "log-of-another/6.csv": "other,columns\n",
        "items.csv": "item,brand\n" + "".join(f"{at},b{at % 3}\n" for at in range(18)),
    }

    def result(top):
        side_tables = {"items": {"path": str(top / "items.csv"), "key": "item"}}
        return everything(prepared(top / "log", **SETTINGS, side_tables=side_tables))

    expected = result(saved(tmp_path, files))
    in_small_parts(monkeypatch, 2)
    monkeypatch.setattr(urls, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(urls, "_blocks", type(urls._blocks)())
    if processes:
        in_processes(monkeypatch)
    assert result(put(store, files)) == expected


@pytest.mark.parametrize(
    ("pattern", "days"),
    [
        ("day=2..10", range(2, 11)),
        ("day=11../*.parquet", [11, 12]),
        ("day=..2", [1, 2]),
        ("day=1*", [1, 10, 11, 12]),
        ("**/0.parquet", range(1, 13)),
    ],
)
def test_a_range_of_partitions(store, tmp_path, pattern, days):
    for top in saved(tmp_path, DAYS), put(store, DAYS):
        assert find_files(f"{top}/{pattern}") == [top / f"day={day}/0.parquet" for day in days]


@pytest.mark.parametrize(
    ("ends", "inside", "outside"),
    [
        ("09%3A00..10%3A00", ["09%3A00", "10%3A00"], ["08%3A00", "11%3A00"]),
        ("09:00..10:00", ["09%3A00", "10%3A00"], ["08%3A00", "11%3A00"]),
        ("2026-01-01..2026-01-02", ["2026-01-01-00", "2026-01-02-23"], ["2025-12-31-23", "2026-01-03-00"]),
        ("20260101..20260102", ["2026010100", "202601022359"], ["2025123123", "2026010300"]),
        ("2000..2010", ["2000", "2010"], ["200500"]),
        ("2..", ["02", "10"], ["1", "2_backup", "2.tmp", "latest"]),
        ("2026-01-02..2026-01-02", ["2026-01-02 09:00 UTC"], ["0", "2026-01-02_1", "20240101"]),
        ("2026-01..2026-02", ["2026-01-01", "2026-02-28"], ["2026-03-01"]),
        ("00..10", ["00", "0a", "10"], ["11"]),
        ("1.5..2", ["1.5", "2"], ["1", "2.5"]),
        ("b..c", ["b", "b2", "c"], ["a", "d"]),
    ],
)
def test_a_range_takes_the_values_of_its_own_kind(tmp_path, ends, inside, outside):
    saved(tmp_path, {f"at={value}/0.csv": "y\n" for value in inside + outside})
    assert {*find_files(f"{tmp_path}/at={ends}")} == {tmp_path / f"at={value}/0.csv" for value in inside}


@pytest.mark.parametrize(
    ("ends", "value"),
    [("2026-01-01..", "20251230"), ("..20250101", "2026-01-01"), ("2026010200..", "20260103010000")],
)
def test_a_range_in_another_form_is_refused(tmp_path, ends, value):
    with pytest.raises(UserError, match=f"in the form of at={value}"):
        find_files(f"{saved(tmp_path, {f'at={value}/0.csv': 'y'})}/at={ends}")


def test_files_that_databricks_has_replaced_or_not_committed_are_left_out(store, tmp_path):
    vacuumed, replaced, live, failed, begun = (f"part-{at}-tid-{at - (at > 2)}-c.csv" for at in range(5))
    marks = {"_committed_1": ([replaced], []), "_committed_2": ([live], [replaced, "first.csv"])}
    files = {mark: json.dumps({"added": added, "removed": gone}) for mark, (added, gone) in marks.items()}
    files |= dict.fromkeys([vacuumed, replaced, live, failed, begun, "first.csv"], "y\n") | {"_started_3": ""}
    files = {f"day=1/{name}": content for name, content in files.items()}
    for top in saved(tmp_path, files), put(store, files):
        assert [file.name for file in find_files(str(top))] == [vacuumed, live]
    (tmp_path / "day=1" / live).rename(compressed := tmp_path / "day=1" / f"{live}.gz")
    assert compressed in find_files(str(tmp_path))


def test_a_streams_output_is_what_its_log_lists(store, tmp_path):
    def batch(*parts):
        return "\n".join(["v1", *(json.dumps({"path": f"s3a://first/day=1/part-{at}.csv"}) for at in parts)])

    files = {f"day=1/{name}.csv": "y\n" for name in ("mine", "part-0", "part-1", "part-2", "part-3")}
    log = {"8": batch(0), "9.compact": batch(1), "10": batch(2), ".11.tmp": batch(3)}
    files |= {f"_spark_metadata/{name}": content for name, content in log.items()}
    for top in saved(tmp_path, files), put(store, files):
        with pytest.warns(match="lacks 2 of the parts"):
            assert [file.stem for file in find_files(f"{top}/day=1")] == ["mine", "part-1", "part-2"]


def test_other_folders_in_or_beside_a_streams_output_are_read(tmp_path):
    saved(
        tmp_path, {"stream/_spark_metadata/0": "v1", "stream/joined/part-0.csv": "y", "next/part-0.csv": "y"}
    )
    for folder in tmp_path / "stream/joined", tmp_path / "stream/../next":
        assert find_files(str(folder)) == [folder / "part-0.csv"]


def test_keys_that_reach_only_one_folder(store, monkeypatch):
    folder, client = put(store, DAYS) / "day=2", urls._file_system("s3", os.getpid())

    def within_the_folder(request, mark):
        def scoped(path, **options):
            if not f"{path}{mark}".startswith(f"{folder}/"):
                raise PermissionError("Forbidden")
            return request(path, **options)

        return scoped

    monkeypatch.setattr(client, "info", within_the_folder(client.info, ""))
    monkeypatch.setattr(client, "ls", within_the_folder(client.ls, "/"))
    with pytest.warns(match=f"no access to {store}/_delta_log"):
        assert find_files(str(folder)) == [folder / "0.parquet"]
    with pytest.raises(UserError, match="check the credentials"):
        find_files(f"{store}/day=3")


def test_a_scheme_in_capitals_names_the_store_too():
    assert urls.locate("S3://team/Runs") == urls.Url("s3://team/Runs")


def test_partitions_are_columns_and_only_those_in_range_are_read(minio, store):
    put(store, DAYS | {"day=__HIVE_DEFAULT_PARTITION__/0.parquet": as_parquet()})
    with proxied(minio) as requests:
        data = prepared(store / "day=11..", categorical=["day"])
    assert len(data.train) + len(data.valid) + len(data.test) == 100
    assert {table.name: table.num_embeddings for table in data.encoder.tables}["day"] == 3
    assert {path.split("/")[-2] for _, path, _ in requests if path.endswith("t")} >= {"day%3D11", "day%3D12"}
    assert not any("day%3D10" in path for _, path, _ in requests)
    listings = [path for _, path, _ in requests if "list-type" in path and "delimiter=%2F" not in path]
    assert listings
    assert all("day%3D1" in path for path in listings)


def test_a_delta_table_from_its_checkpoint_on(store, tmp_path):
    table, rows = tmp_path / "table", edited(shop=lambda at, row: "a b:c%20" if at < 300 else "d")
    for version, mode in (ROWS[:9], "error"), (rows[:300], "overwrite"), (rows[300:], "append"):
        with_shops = pa.Table.from_pylist([{"shop": "old"} | row for row in version])
        deltalake.write_deltalake(table, with_shops, mode=mode, partition_by="shop")
        if mode == "overwrite":
            deltalake.DeltaTable(table).create_checkpoint()
    (table / f"_delta_log/{0:020}.json").unlink()
    upload(table, store)
    expected = seen_by_model(prepared(tmp_path / "a.csv", as_csv(rows)))
    for top in table, store:
        assert seen_by_model(prepared(top, categorical=["shop"])) == expected
        assert len(find_files(f"{top}/shop=c..")) == 1


@pytest.mark.filterwarnings("ignore:column 'item' is unique")
def test_other_columns_are_not_fetched_and_no_byte_twice(minio, store):
    draw = np.random.default_rng(0)
    columns = {"y": draw.integers(2, size=60_000), "item": draw.integers(2**40, size=60_000)}
    needed = len(as_parquet(pa.table(columns), row_group_size=30_000))
    columns |= {f"other{at}": draw.random(60_000) for at in range(8)}
    put(store / "a.parquet", content := as_parquet(pa.table(columns), row_group_size=30_000))
    with proxied(minio) as requests:
        prepared(store / "a.parquet", categorical=["item"], ignore_others=True)
    assert needed <= sum(size for *_, size in requests) < 1.6 * needed < len(content) / 4


def test_readers_that_open_the_same_files_at_once_fetch_their_ends_once(minio, store):
    paths = find_files(str(put(store, DAYS)))
    with proxied(minio) as requests, ThreadPoolExecutor(3) as readers:
        found = readers.map(lambda _: [*open_files(paths, CRITEO, Findings())], range(3))
        assert list(map(len, found)) == [len(DAYS)] * 3
    assert sum(size for *_, size in requests) == sum(map(len, DAYS.values()))


@pytest.mark.cluster
def test_a_listing_of_over_a_thousand_objects(store):
    names = [f"{store}/{at}.csv" for at in range(1010)]
    urls._file_system("s3", os.getpid()).pipe(dict.fromkeys(names, b"y\n"))
    assert list(map(str, find_files(str(store)))) == names


def test_another_machine_finds_the_rows_in_the_cache(store, tmp_path, monkeypatch):
    def on_a_new_machine():
        monkeypatch.setenv("RECSYS_CACHE_DIR", str(tmp_path / str(random.random())))
        return everything(prepared(store / "a.csv", cache_dir=str(store / "cache")))

    put(store / "a.csv", as_csv())
    expected = on_a_new_machine()
    (records,) = (store / "cache").rglob("train.records")
    put(records, bytes(records.stat().st_size))
    assert on_a_new_machine() == expected
    monkeypatch.setattr(preparation, "build_entry", lambda *_, **__: pytest.fail("it was built again"))
    assert on_a_new_machine() == expected


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_file_that_changes_while_it_is_read(store, monkeypatch, name):
    save = as_csv if name == "a.csv" else as_parquet
    encoder, read_part = prepared(put(store / name, save(ROWS))).encoder, staging.read_part

    def changing(*arguments):
        put(store / name, save(ROWS[::-1]))
        urls._blocks.clear()
        return read_part(*arguments)

    monkeypatch.setattr(staging, "read_part", changing)
    with pytest.raises(UserError, match=f"{store / name} changed while it was read"):
        prepared(put(store / name, save(ROWS[1:])))
    assert sum(map(len, read_batches(store / name, encoder, labels=True))) == len(ROWS)


def test_mistakes_are_named(store, monkeypatch):
    renamed = [{"product" if name == "item" else name: value for name, value in row.items()} for row in ROWS]
    put(store, {"log/0.parquet": as_parquet(), "log/1.parquet": as_parquet(renamed), "empty/_SUCCESS": ""})
    for location, message in {
        "s3://no-such-bucket/log": "dataset.path: .*the bucket 'no-such-bucket' does not exist",
        store / "typo": "typo': no such file or folder",
        store / "empty": "empty holds no data files",
        store / "log/day=1..2": "holds no data files",
        store / "log": f"{store}/log/.\\.parquet: column '.*' is missing, and seems to be renamed",
        "nosuch://team/log": "cannot use nosuch://",
    }.items():
        with pytest.raises(UserError, match=message):
            prepared(location)
    # Before the log is read, which would fail.
    for place in {"output_dir": "s3://no-such-bucket/run"}, {"dataset": {"cache_dir": "s3://no-such-bucket"}}:
        with pytest.raises(UserError, match="the bucket 'no-such-bucket' does not exist"):
            recsys.fit(store / "log", label="y", **place)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    urls._file_system.cache_clear()
    with pytest.raises(UserError, match=r"install recsys with its extra \[s3\]"):
        prepared(store / "log")


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"},
        {"AWS_ACCESS_KEY_ID": f"{KEY}-wrong"},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
    ],
)
def test_wrong_credentials_are_named_but_not_shown(minio, store, variables):
    with (
        client_of(minio.port, **variables),
        pytest.raises(UserError, match="check the credentials") as caught,
    ):
        prepared(store / "log")
    shown = "".join(traceback.format_exception(caught.value))
    assert KEY not in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    "location",
    [
        f"s3://{KEY}:a/{SECRET}@team/a",
        f"s3://team/a?X-Amz-Signature={SECRET}",
        f"simplecache::s3://{KEY}:{SECRET}@team/a",
        f"https://{SECRET}@127.0.0.1:1/a",
    ],
)
@pytest.mark.parametrize("key", ["rows", "valid", "output_dir", "init_from", "resume"])
def test_credentials_in_a_url_are_refused(store, location, key):
    with pytest.raises(UserError, match="holds credentials") as caught:
        recsys.fit(**{"rows": store / "log", "label": "y", key: location})
    assert SECRET not in str(caught.value)
    assert list_files(store) == []


def test_credentials_in_a_setting_of_the_wrong_type_are_not_shown(tmp_path):
    outcome = run_command("train", tmp_path, f"dataset.path=[s3://{KEY}:a/b@{SECRET}@team/a,s3://team/b]")
    assert "['s3://***@team/a', 's3://team/b']" in outcome.err
    assert SECRET not in outcome.err


@pytest.mark.parametrize("key", ["dataset", "device", "trainer.epochs", "optimizer.lr", "trainer.mlflow"])
def test_credentials_in_a_setting_that_takes_no_url_are_not_shown(tmp_path, key):
    assert "s3://***@team/a" in run_command("train", tmp_path, f"{key}=s3://{KEY}:{SECRET}@team/a").err


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (f"s3://{KEY}:a/b@{SECRET}@team/a", "s3://***@team/a"),
        (f"HTTPS://{SECRET}@127.0.0.1/a", "HTTPS://***@127.0.0.1/a"),
        (f"az://team/a?sv=1&sig={SECRET}", "az://team/a?***"),
        *((text, text) for text in ("s3://team/day=?/a@b", "abfs://team@account/a", "is it?x=1", "a:b@c")),
    ],
)
def test_an_error_hides_a_urls_credentials_and_nothing_else(value, shown):
    with pytest.raises(UserError) as caught:
        recsys.fit("log.csv", label="y", device=value)
    assert str(caught.value).endswith(f"got {shown!r}")


@pytest.mark.parametrize("value", [SECRET, "s3://token@team/a", "s3://id:a@b/token@team/a", "team/a?token"])
def test_an_override_that_cannot_be_parsed_shows_no_secret(tmp_path, monkeypatch, value):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    error = run_command("train", tmp_path, f"dataset.path=({value}").err
    assert "cannot parse" in error
    assert SECRET not in error
    assert "token" not in error


def test_credentials_in_a_clusters_address_are_refused():
    with pytest.raises(UserError, match="holds credentials"):
        recsys.fit("log.csv", label="y", cluster={"name": "ray", "address": f"ray://a:{SECRET}@127.0.0.1:1"})
