"""Runs that start from the day before, with vocabularies that grow."""

import os
import signal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recsys
from recsys.config.dataset import DatasetSettings
from recsys.data import FeatureEncoder, Loader, prepare
from recsys.data.encode.growth import _due_places
from recsys.training.checkpoint.blocks import read_by_rows
from recsys.training.checkpoint.stored import Checkpoint
from recsys.training.step import TrainStep
from recsys.training.stopping import StoppedError
from tests.cli.training_processes import (
    assert_equal_to_rounding,
    assert_identical,
    before_step,
    finish_on_ranks,
)

GROW = {"grow": True, "valid_fraction": 0.0, "test_fraction": 0.0}
pytestmark = pytest.mark.filterwarnings("error::recsys.data.DataWarning")


def day(users, times=6):
    """Even users click. Each has a tag of its own, and one that all share."""
    numbers = np.tile(list(users), times)
    tags = [[f"t{number}", "all"] for number in numbers]
    return pa.table({"clicked": 1 - numbers % 2, "user": [f"u{number}" for number in numbers], "tags": tags})


@pytest.fixture
def fit(fit):
    # These few rows are too easy: every column would be said to give the label away.
    def unwarned(*arguments, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("recsys.data.cache.preparation.misleading_columns", lambda *_: [])
            patch.setattr("recsys.data.cache.preparation.check_leakage", lambda *_, may_refuse: [])
            return fit(*arguments, **settings)

    return partial(unwarned, dataset=GROW, trainer={"epochs": 1, "batch_size": 16})


def rows_of(encoder, users):
    return encoder.encode(day(users, 1)).sparse.values[: len(users)].long()


def stored(run, users):
    """The row, optimizer state and count of each of these users, in the last checkpoint."""
    checkpoint = Checkpoint.open(max((run.path / "checkpoints").iterdir()))
    encoder, index = checkpoint.load_encoder(), checkpoint.tensors
    names = sorted(name for name in index if "tables.user" in name and index[name]["shape"])
    tensors = {name: torch.cat(list(read_by_rows(name, checkpoint.path, index))) for name in names}
    tensors["counts"] = torch.from_numpy(encoder.row_counts("user"))
    return {name: values[rows_of(encoder, users)] for name, values in tensors.items()}


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_old_ids_keep_all_and_new_ones_start_from_the_cold_row(fit, optimizer, monkeypatch):
    monkeypatch.setattr("recsys.training.checkpoint.grown.FILE_BYTES", 50)
    monday = fit(day(range(20)), optimizer=optimizer)
    monkeypatch.setattr("recsys.training.optimizers.Optimizers.step", lambda self, skip: None)
    tuesday = fit(day(range(15, 40)), init_from=monday)
    assert tuesday.metrics["ids"]["user"] == {"new": 20, "kept": 20, "forgotten": 0}
    assert tuesday.metrics["ids"]["tags"] == {"new": 20, "kept": 21, "forgotten": 0}

    before, after = (stored(run, [*range(20), 99]) for run in (monday, tuesday))
    assert before.pop("counts").tolist() == [5] * 20 + [20]
    assert after.pop("counts").tolist() == [5] * 15 + [11] * 5 + [40]
    assert len(before) > 1
    assert all(values[-1].any() for values in before.values())  # The cold row has been trained.
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    new = stored(tuesday, range(20, 40))
    assert new.pop("counts").tolist() == [5] * 20
    assert (new.pop("tables.user") == before["tables.user"][-1]).all()
    assert not any(values.any() for values in new.values())


def test_new_ids_are_learned_and_exported(fit):
    trainer, new = {"epochs": 6, "batch_size": 16}, day(range(20, 40), 1)
    monday = fit(day(range(20)), trainer=trainer, dataset=GROW | {"grow": False})
    with pytest.warns(recsys.data.DataWarning, match="unknown to the model"):
        fixed = fit(new, init_from=monday, dataset={})
    assert "ids" not in fixed.metrics
    grown = fit(day(range(20, 40)), valid=new, init_from=monday, trainer=trainer)
    assert grown.metrics["valid"]["auc"] == pytest.approx(1)
    exported = recsys.load(grown.export(prune_below=2))
    np.testing.assert_allclose(exported.predict(new), grown.predict(new), atol=0.02)


def test_ids_are_forgotten_after_so_many_runs_without_them(fit):
    runs, dataset = [fit(day(range(6)))], GROW | {"forget_after": 2}
    # Seen once, user 2 keeps its row, and user 9 gets none.
    for rows in ([day([0, 1]), day([2, 9], 1)], [day([0, 1])], [day([0, 1, 4])], [day([10, 11])]):
        runs.append(fit(pa.concat_tables(rows), init_from=runs[-1], dataset=dataset))
    found = [tuple(run.metrics["ids"]["user"].values()) for run in runs]
    assert found == [(6, 0, 0), (0, 6, 0), (0, 3, 3), (1, 2, 1), (2, 3, 0)]
    encoder = FeatureEncoder.load(runs[2].path / "model/encoder")
    assert (rows_of(encoder, range(10)) > 0).tolist() == [True] * 3 + [False] * 7
    torch.testing.assert_close(stored(runs[2], [2]), stored(runs[1], [2]), rtol=0, atol=0)


def test_the_same_rows_again_add_nothing(fit, capsys):
    fit(day(range(6)), init_from=fit(day(range(6))), verbose=True)
    assert "note: table user has 0 new ids, 6 kept and 0 forgotten" in capsys.readouterr().out


def test_a_growing_run_resumes_and_runs_on_any_ranks(fit, tmp_path, monkeypatch):
    fit = partial(fit, device="cpu", dataset={"grow": True, "forget_after": 1})
    fit(day(range(30)), output_dir="monday")
    pq.write_table(day(range(20, 50)), "tuesday.parquet")
    settings = {"init_from": "monday", "checkpoint": {"every_steps": 2}}
    assert fit("tuesday.parquet", output_dir="whole", **settings).metrics["ids"]["user"]["forgotten"] == 20

    with monkeypatch.context() as patch, pytest.raises(StoppedError):  # noqa: PT012
        patch.setattr(TrainStep, "__call__", before_step(3, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
        fit("tuesday.parquet", output_dir="stopped", resume="stopped", **settings)
    fit("tuesday.parquet", output_dir="stopped", resume="stopped", **settings)
    assert_identical("whole", "stopped")

    shardings = ("tables.sharding=interleaved", "+tables.per_table.tags.sharding=column")
    finish_on_ranks(3, "init_from=monday", "dataset.path=tuesday.parquet", "output_dir=three", *shardings)
    assert_equal_to_rounding("whole", "three")


def test_the_cold_row_does_not_learn_the_order_of_the_file(tmp_path):
    rows = pa.table({"y": [1] * 400 + [0] * 400, "user": [f"u{number % 200}" for number in range(800)]})
    pq.write_table(rows, path := tmp_path / "sorted.parquet")
    data = prepare(DatasetSettings(name="custom", path=str(path), label="y", **GROW))
    (batch,) = Loader(data.train, 800, shuffle=False).epoch(0)
    labels = batch.labels[batch.sparse.values == 0]
    assert len(labels) == 200
    assert 0.4 < labels.mean() < 0.6


def test_an_occurrence_is_found_however_the_rows_are_cut():
    ids, waits = np.array([1, 2, 1, 0, 3, 1, 2, 2, 3]), np.array([-1, 2, 0, -1])
    for cut in range(len(ids)):
        left = waits + 1
        due = [*_due_places(ids[:cut], left), *(cut + _due_places(ids[cut:], left))]
        assert sorted(due) == [1, 5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": {"forget_after": 2, "grow": False}}, "forget_after must be null unless dataset.grow"),
        ({"dataset": GROW | {"forget_after": 0}}, "forget_after must be at least 1"),
    ],
)
def test_what_cannot_grow_is_refused(fit, settings, message):
    with pytest.raises(recsys.ConfigError, match=message):
        fit(day(range(6)), **settings)


def test_a_padding_row_is_refused_only_once_ids_would_move(fit):
    monday = fit(day(range(6)), tables={"padding_idx": 2})
    with pytest.raises(recsys.ConfigError, match=r"padding_idx of table user must be 0 or null.*grow=false"):
        fit(day(range(8)), init_from=monday)
    assert "ids" not in fit(day(range(6)), init_from=monday, dataset={"grow": False}).metrics
