import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from torchmetrics.functional.classification import binary_auroc

from recsys.data import DataError, DatasetConfig, FeatureEncoder, Loader, prepare
from recsys.data.cache import partition, preparation
from recsys.data.encode import fitting
from recsys.data.entries import build_once
from tests.data.criteo_rows import as_text, make_rows


@pytest.fixture
def config(tmp_path):
    (tmp_path / "rows.tsv").write_text(as_text(make_rows(100)))
    return DatasetConfig(path=str(tmp_path / "rows.tsv"), min_count=1, grow=False)


def whole(split):
    return next(Loader(split, len(split), shuffle=False).epoch(0))


def ids(split):
    return whole(split).sparse.values.view(-1, len(split)).long()


@pytest.fixture
def _unscaled(monkeypatch):
    monkeypatch.setattr(fitting, "fit_scaling", lambda sample: (0, 1, -1e9, 1e9, False))


def row_numbers(data):
    """Each split's rows of the file, recovered from the order of I1."""
    columns = [whole(split).dense[:, 0].tolist() for split in (data.train, data.valid, data.test)]
    ranked = sorted({value for column in columns for value in column})
    return [[ranked.index(value) for value in column] for column in columns]


@pytest.mark.usefixtures("_unscaled")
@pytest.mark.parametrize("chunk_rows", [33, 1000])
def test_random_splits_hold_each_row_once(config, monkeypatch, chunk_rows):
    monkeypatch.setattr(partition, "CHUNK_ROWS", chunk_rows)
    train, valid, test = row_numbers(prepare(replace(config, test_fraction=0.25)))
    assert (len(train), len(valid), len(test)) == (65, 10, 25)
    assert sorted(train + valid + test) == list(range(100))
    assert min(test) < 33 < 66 < max(test)
    assert row_numbers(prepare(replace(config, test_fraction=0.25, seed=1)))[2] != test


@pytest.mark.usefixtures("_unscaled")
def test_ordered_splits_keep_the_last_rows_for_testing(config, monkeypatch):
    monkeypatch.setattr(partition, "CHUNK_ROWS", 33)
    splits = row_numbers(prepare(replace(config, split="ordered")))
    assert splits == [list(range(80)), list(range(80, 90)), list(range(90, 100))]
    splits = row_numbers(prepare(replace(config, split="ordered", test_first=True, test_fraction=0.15)))
    assert splits == [list(range(75)), list(range(90, 100)), list(range(75, 90))]


@pytest.mark.usefixtures("_unscaled")
def test_with_a_test_file_validation_comes_out_of_the_training_file(config, tmp_path):
    (tmp_path / "test.tsv").write_text(as_text(make_rows(107)[100:]))
    train, valid, test = row_numbers(prepare(replace(config, test_path=str(tmp_path / "test.tsv"))))
    assert (len(valid), sorted(train + valid), test) == (10, list(range(100)), list(range(100, 107)))


@pytest.mark.parametrize("encoding", ["vocabulary", "hash"])
def test_row_counts_are_those_of_the_training_split(config, encoding):
    data = prepare(replace(config, encoding=encoding, hash_rows=50))
    for table, rows in zip(data.encoder.tables, ids(data.train), strict=True):
        expected = rows.bincount(minlength=table.num_embeddings)
        assert data.encoder.row_counts(table.name).tolist() == expected.tolist()


def test_held_out_rows_are_not_fitted_on(config):
    data = prepare(replace(config, split="ordered"))
    assert ids(data.train)[0].all()
    assert not ids(data.valid)[0].any()
    assert not ids(data.test)[0].any()
    assert whole(data.train).dense[:, 0].mean().item() == pytest.approx(0, abs=1e-6)


def test_the_cache_is_reused_also_with_its_own_saved_encoder(config, tmp_path, monkeypatch):
    first = prepare(config)
    first.encoder.save(tmp_path / "run")
    monkeypatch.setattr(preparation, "build_entry", lambda *args, **kwargs: pytest.fail("encoded again"))
    assert prepare(config).fingerprint == first.fingerprint
    assert prepare(config, encoder=FeatureEncoder.load(tmp_path / "run")).fingerprint == first.fingerprint


def test_a_given_encoder_is_not_refitted(config):
    encoder = prepare(replace(config, min_count=2)).encoder
    counts = encoder.row_counts("C2").tolist()
    data = prepare(config, encoder=encoder)
    assert data.encoder is encoder
    assert encoder.row_counts("C2").tolist() == counts
    assert not ids(data.train)[0].any()
    assert ids(prepare(config).train)[0].all()


def test_a_file_rewritten_with_its_old_size_and_time_is_read_again(config, tmp_path):
    before, status = prepare(config), os.stat(config.path)
    (tmp_path / "rows.tsv").write_text(as_text([["1", *row[1:]] for row in make_rows(100)]))
    os.utime(config.path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = prepare(config)
    assert whole(after.train).labels.all()
    assert [key for key, value in after.fingerprint.items() if value != before.fingerprint[key]] == [
        "content",
        "encoder",
    ]


def test_the_fingerprint_does_not_depend_on_paths(config, tmp_path):
    moved = replace(
        config, path=shutil.copy(config.path, tmp_path / "moved"), cache_dir=str(tmp_path / "other")
    )
    assert json.loads(json.dumps(prepare(moved).fingerprint)) == prepare(config).fingerprint
    assert (tmp_path / "other" / "encoded").is_dir()


@pytest.mark.parametrize("name", ["train.records", "test.records", "encoder.json", "entry.json"])
def test_a_damaged_cache_is_rebuilt(config, tmp_path, name):
    expected = prepare(config).fingerprint
    (path,) = tmp_path.glob(f"cache/encoded/*/{name}")
    content = path.read_bytes()
    for damaged in (content[:-8], content[:90] + bytes([content[90] ^ 1]) + content[91:]):
        path.write_bytes(damaged)
        assert prepare(config).fingerprint == expected
        assert path.read_bytes() == content


def test_an_unfinished_entry_is_never_used(tmp_path):
    def fill_the_disk(folder):
        (folder / "half").touch()
        raise OSError("No space left on device")

    entry = tmp_path / "entry"
    with pytest.raises(DataError, match=r"No space left.*dataset\.cache_dir"):
        build_once(entry, fill_the_disk)
    assert not entry.exists()
    (tmp_path / ".entry-abc" / "left by a killed process").mkdir(parents=True)
    build_once(entry, lambda folder: (folder / "whole").touch())
    assert sorted(path.name for path in entry.iterdir()) == ["entry.json", "whole"]
    assert not list(tmp_path.glob(".entry-*"))


def test_drafts_of_killed_builders_go_and_those_of_live_ones_stay(tmp_path):
    for name in (".killed-x1/killed", ".live-x2/live"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".killed-x1/.writer").touch()
    with FileLock(tmp_path / ".live-x2/.writer"):
        build_once(tmp_path / "entry", lambda folder: None)
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == [".live-x2", "entry"]


def test_simultaneous_calls_encode_once(config, monkeypatch):
    builds, build, barrier = [], preparation.build_entry, threading.Barrier(3)

    def counted_build(folder, **arguments):
        builds.append(folder)
        return build(folder, **arguments)

    def rank(_):
        barrier.wait()
        return len(prepare(config).train)

    monkeypatch.setattr(preparation, "build_entry", counted_build)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [80] * 3
    assert len(builds) == 1


@pytest.mark.parametrize("key", ["path", "test_path"])
def test_a_bad_path_never_falls_back_to_generated_rows(config, tmp_path, key):
    (tmp_path / "corrupt.gz").write_text("not gzip")
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("absent", f"dataset.{key}: cannot open .*absent"),
        ("pipe", f"dataset.{key}: .* is not a regular file"),
        ("corrupt.gz", "corrupt.gz cannot be read"),
    ]:
        with pytest.raises(DataError, match=message):
            prepare(replace(config, **{key: str(tmp_path / name)}))


def test_too_few_rows():
    assert len(prepare(DatasetConfig(name="synthetic", synthetic_rows=3)).train) == 1
    with pytest.raises(DataError, match="too few rows"):
        prepare(DatasetConfig(name="synthetic", synthetic_rows=2))


def test_generated_rows_repeat_for_a_seed(tmp_path):
    config = DatasetConfig(name="synthetic", synthetic_rows=300, split="ordered")
    first = prepare(config)
    assert (first.source, first.notice) == ("synthetic", None)
    assert torch.equal(ids(first.train), ids(prepare(replace(config, cache_dir=str(tmp_path))).train))
    assert not torch.equal(whole(first.train).labels, whole(prepare(replace(config, seed=1)).train).labels)


def click_rate_auc(data, features):
    """Test AUC of the summed, smoothed training click rates of each row's ids."""
    labels, train_ids, test_ids = whole(data.train).labels, ids(data.train), ids(data.test)
    scores = torch.zeros(len(data.test))
    for feature in features:
        counts = torch.from_numpy(data.encoder.row_counts(data.encoder.tables[feature].name))
        excess = train_ids[feature].bincount(labels - labels.mean(), minlength=len(counts))
        scores += (excess / (counts + 30))[test_ids[feature]]
    return binary_auroc(scores, whole(data.test).labels.long())


def test_the_generated_signal_is_in_the_ids():
    data = prepare(DatasetConfig(name="synthetic", synthetic_rows=20_000))
    assert click_rate_auc(data, range(26)) > 0.68
    assert click_rate_auc(data, range(26, 39)) < 0.6
    assert data.encoder.row_counts("I1_bucket")[0] > 0.3 * len(data.train)


def test_real_rows_keep_their_signal(public_data):
    folder = public_data / "criteo"
    data = prepare(DatasetConfig(path=str(folder / "train.tsv.gz"), test_path=str(folder / "test.tsv.gz")))
    assert (len(data.train), len(data.valid), len(data.test)) == (14_400, 1_600, 3_999)
    assert click_rate_auc(data, range(39)) > 0.72
