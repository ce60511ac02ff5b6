import gzip
import io
import tarfile
from importlib.resources import files

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet
import pytest
from omegaconf import OmegaConf

from recsys.data import DataError, DatasetConfig, prepare, read_batches
from recsys.data.sources.files import find_files, find_source
from tests.data.click_log import LOG, as_csv, as_json_lines, contents, custom, shown, whole
from tests.data.criteo_rows import HEADER, as_text, make_rows


def write(folder, contents_by_name):
    for name, content in contents_by_name.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def sizes(data):
    return len(data.train), len(data.valid), len(data.test)


def preset(name, **settings):
    stored = OmegaConf.create((files("recsys.conf") / "dataset" / f"{name}.yaml").read_text())
    return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(DatasetConfig), stored, settings))


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """Puts a dataset in the hub's cache, as an earlier download leaves it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / ".hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(repository, contents_by_name):
        folder, commit = tmp_path / ".hub" / f"datasets--{repository.replace('/', '--')}", "a" * 40
        write(folder, {"refs/main": commit})
        write(folder / "snapshots" / commit, contents_by_name)

    return put


@pytest.mark.parametrize("pattern", ["", "day_*", "**/*.*"])
def test_folders_and_globs_are_read_in_natural_order(tmp_path, pattern):
    parts = {"day_2.csv": as_csv(LOG[:15]), "day_10/a.jsonl": as_json_lines(LOG[15:]), "day_10/b.csv": ""}
    write(tmp_path / "log", parts | {"README.md": "notes", "_SUCCESS": "x", ".DS_Store": "x"})
    clean = prepare(custom(tmp_path / "clean.csv", as_csv()))
    assert contents(whole(prepare(custom(tmp_path / "log" / pattern)).train)) == contents(whole(clean.train))
    batches = read_batches(tmp_path / "log" / pattern, clean.encoder, labels=False)
    assert [len(batch) for batch in batches] == [15, 25]


def test_a_new_file_in_a_folder_is_noticed(tmp_path):
    write(tmp_path / "log [1]", {"a.csv": as_csv()})
    assert sizes(prepare(custom(tmp_path / "log [1]"))) == (32, 4, 4)
    write(tmp_path / "log [1]", {"b.csv": as_csv()})
    assert sizes(prepare(custom(tmp_path / "log [1]"))) == (64, 8, 8)


def test_given_splits_are_not_trained_on(tmp_path):
    write(
        tmp_path / "log", {"train.csv": as_csv(), "valid.csv": as_csv(LOG[:3]), "test.csv": as_csv(LOG[:5])}
    )
    held_out = {f"{name}_path": str(tmp_path / "log" / f"{name}.csv") for name in ("valid", "test")}
    assert sizes(prepare(custom(tmp_path / "log", **held_out))) == (40, 3, 5)
    same = str(tmp_path / "log" / "train.csv")
    assert "36 of the 40 test rows repeat training rows" in shown(custom(same, test_path=same))


def test_a_glob_that_matches_nothing(tmp_path):
    with pytest.raises(DataError, match=r"dataset\.path: .*\*\.csv holds no data files"):
        prepare(custom(tmp_path / "*.csv"))


def test_a_hub_dataset_keeps_its_splits(downloaded):
    parts = {"data/train-0.csv": as_csv(), "data/test-0.csv": as_csv(LOG[:5]), "README.md": "A card"}
    downloaded("someone/clicks", parts)
    data = prepare(custom("someone/clicks"))
    assert (data.source, sizes(data)) == ("someone/clicks", (36, 4, 5))
    assert sizes(prepare(custom("hf://datasets/someone/clicks/data/train-*"))) == (32, 4, 4)
    with pytest.raises(DataError, match="someone/else is not a local path, and cannot be fetched"):
        prepare(custom("someone/else"))


def test_a_card_declares_the_splits(downloaded):
    card = """---
configs:
- config_name: default
  data_files: [{split: train, path: march.csv}, {split: validation, path: april.csv}]
- config_name: other
  data_files: other.csv
---
"""
    parts = {"march.csv": as_csv(), "april.csv": as_csv(LOG[:3]), "other.csv": as_csv()}
    downloaded("someone/clicks", parts | {"README.md": card})
    assert sizes(prepare(custom("someone/clicks"))) == (36, 3, 4)
    downloaded("someone/clicks", {"README.md": card.replace("default", "first")})
    with pytest.raises(DataError, match="cannot tell the splits of someone/clicks; name its files"):
        prepare(custom("someone/clicks"))


def test_a_saved_data_set_keeps_its_splits(tmp_path):
    rows = datasets.Dataset.from_list(LOG)
    splits = {"train": rows, "validation": rows.select(range(3)), "extra": rows}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards=dict.fromkeys(splits, 2))
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"clicked": 1})  # It caches beside the rows.
    assert sizes(prepare(custom(tmp_path / "saved"))) == (36, 3, 4)
    clean, saved = (
        prepare(custom(tmp_path / "clean.csv", as_csv())),
        prepare(custom(tmp_path / "saved/train")),
    )
    assert contents(whole(saved.train)) == contents(whole(clean.train))


def test_criteo_kaggle_from_the_hub_or_unpacked(tmp_path, downloaded):
    rows = make_rows(140)
    parts = {
        "readme.txt": "About",
        "test.txt": as_text([row[1:] for row in rows]),
        "train.txt": as_text(rows),
    }
    write(tmp_path / "dac", parts)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        tar.add(tmp_path / "dac", ".")
    with pytest.raises(DataError, match="cannot be fetched"):
        prepare(preset("criteo_kaggle"))
    downloaded("Recommenders/criteo", {"dac.tar.gz": archive.getvalue()})
    fetched, local = (
        prepare(preset("criteo_kaggle")),
        prepare(preset("criteo_kaggle", path=str(tmp_path / "dac"))),
    )
    assert sizes(fetched) == (120, 10, 10)
    assert contents(whole(fetched.test)) == contents(whole(local.test))


def test_criteo_1tb_as_parquet_or_text(tmp_path, downloaded):
    rows, days = make_rows(100), {}
    names = [name.replace("I", "integer_feature_").replace("C", "categorical_feature_") for name in HEADER]
    for day, part in ((9, rows[:60]), (10, rows[60:])):
        columns = [pa.array([field or None for field in column]) for column in zip(*part, strict=True)]
        table = pa.table([c.cast(pa.int32()) for c in columns[:14]] + columns[14:], names)
        pa.parquet.write_table(table, buffer := io.BytesIO())
        days[f"data/day=2015-03-{day:02}/part-0.parquet"] = buffer.getvalue()
        write(tmp_path / "days", {f"day_{day}.gz": gzip.compress(as_text(part).encode())})
    downloaded("criteo/CriteoClickLogs", days)
    fetched = prepare(preset("criteo_1tb", hash_rows=1000))
    local = prepare(preset("criteo_1tb", hash_rows=1000, path=str(tmp_path / "days")))
    assert sizes(fetched) == (96, 2, 2)
    assert [table.kind for table in fetched.encoder.tables].count("hash") == 5
    assert contents(whole(fetched.train)) == contents(whole(local.train))


def test_a_link_that_leads_back_repeats_no_file(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day/rows.csv").write_text("clicked,user\n1,a\n")
    (tmp_path / "day/back").symlink_to(tmp_path)
    assert find_files(str(tmp_path)) == [tmp_path / "day/rows.csv"]
    (tmp_path / "day/again").symlink_to(tmp_path)
    for pattern in ("**", "**/*.csv", "d*/**/rows.csv"):
        assert find_files(str(tmp_path / pattern)) == [tmp_path / "day/rows.csv"]


def files_by_part(folder, names, pattern="", **settings):
    write(folder, dict.fromkeys(names, "clicked,item\n1,a\n"))
    config = custom(folder / pattern, **settings)
    found = find_source(config, config.side_tables).files
    return {part: [str(path.relative_to(folder)) for path in paths] for part, paths in found.items()}


@pytest.mark.parametrize("pattern", ["", "**"])
@pytest.mark.parametrize(
    "parts",
    [
        {"train": ["train.csv"], "test": ["test.csv"]},
        {"train": ["Train_1.csv.gz", "Train_2.csv.gz"], "valid": ["dev.tsv"], "test": ["TEST.csv"]},
        {"train": ["training/part-0.parquet"], "valid": ["val/part-0.parquet", "val/part-1.parquet"]},
        {"train": ["split=train/0.csv"], "test": ["split=test/0.csv"]},
        {"train": ["ml.train.inter"], "valid": ["ml.valid.inter"], "test": ["ml.test.inter"]},
        {"train": ["clicks.train"], "test": ["clicks.test"]},
        {"train": ["march.csv"], "test": ["test-00000-of-00001.parquet"]},
        {"train": ["control_group.csv", "latest.csv", "test_group.csv"]},
        {"train": ["arm=control/0.csv", "arm=test/0.csv"]},
        {"train": ["env=dev/0.csv", "env=live/0.csv"]},
        {"train": ["department=dev/0.csv", "department=hr/0.csv"]},
        {"train": ["asset_type=live/0.csv", "asset_type=test/0.csv"]},
        {"train": ["evalSet=train/0.csv"], "valid": ["evalSet=dev/0.csv"]},
        {"train": ["cvfold=train/0.csv"], "test": ["cvfold=test/0.csv"]},
        {"train": ["base_2026001/0.csv", "base_2026002/0.csv"]},
        {"train": ["clicks_dev.csv", "clicks_prod.csv"]},
        {"train": ["test-0.csv", "test-1.csv"]},
        {"train": ["books.csv", "license_plates.txt", "licenses.csv", "readme_clicks.parquet"]},
        {"train": ["_day=1/a.csv", "_day=2/a.csv"]},
    ],
    ids=lambda parts: parts["train"][0],
)
def test_names_show_the_splits_and_no_data_file_is_left_out(tmp_path, parts, pattern):
    beside = ["LICENSE", "license.txt", "README.txt", "_SUCCESS", "_temporary/0/a.csv", ".a.csv.crc"]
    beside += ["b.csv._COPYING_", "a.csv.metadata", "manifest"]
    names = [name for own in parts.values() for name in own]
    assert files_by_part(tmp_path / "test", [*names, *beside], pattern) == parts


def test_a_file_whose_use_is_unclear_is_named(tmp_path):
    names = ["train.csv", "test.csv", "items.csv"]
    with pytest.raises(DataError, match=r"not what \S+items\.csv is for; .*dataset\.test_path"):
        files_by_part(tmp_path, names)
    tables = {"items": {"path": str(tmp_path / "items.csv"), "key": "item"}}
    assert files_by_part(tmp_path, names, side_tables=tables) == {
        "train": ["train.csv"],
        "test": ["test.csv"],
    }
    with pytest.raises(DataError, match=r"not what \S+test\.csv is for"):
        files_by_part(tmp_path, names, test_path=str(tmp_path / "items.csv"))
    with pytest.raises(DataError, match=r"holds '_old\.csv'"):
        files_by_part(tmp_path / "log", ["new.csv", "_old.csv"])
    assert files_by_part(tmp_path / "log", [], "[!_]*") == {"train": ["new.csv"]}
