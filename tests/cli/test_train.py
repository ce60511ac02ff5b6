import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from recsys.data import DatasetConfig, FeatureEncoder, Loader, prepare
from recsys.models import load_model
from recsys.ops.backends import backend_name
from recsys.training.loop import evaluate

ROWS = 2000


@pytest.fixture
def train(command, device):
    """Trains on a few generated rows, and returns the run's folder."""

    def run(name, *arguments):
        small = ["dataset=synthetic", f"dataset.synthetic_rows={ROWS}", "trainer.epochs=1"]
        outcome = command(*small, f"device={device}", f"output_dir={name}", *arguments)
        assert outcome.status == 0, outcome.err
        return Path(name)

    return run


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def weights(run):
    return load_file(run / "model/weights.safetensors")


def test_without_the_hub_the_stand_in_is_learnt_and_announced(command, device):
    outcome = command("dataset=criteo_small", "dataset.synthetic_rows=20000", "trainer.epochs=1")
    assert outcome.status == 0, outcome.err
    (run,) = Path("outputs").iterdir()
    before, _, after = outcome.out.partition("Epoch 1/1")
    assert "SYNTHETIC DATA" in before
    assert "SYNTHETIC DATA" in after
    assert str(run / "model") in after
    for name in ("metrics.json", "config.yaml", "model/model.json"):
        assert OmegaConf.load(run / name).data_source == "synthetic"
    assert metrics(run)["backend"] == backend_name(torch.device(device))
    assert metrics(run)["test"]["rows"] == 2000
    assert metrics(run)["test"]["auc"] > 0.68


def test_the_best_epoch_is_the_one_saved_and_tested(train, device):
    run = train("run", "trainer.epochs=8", "optimizer.dense_lr=0.001", "dataset.min_count=2")
    recorded = metrics(run)
    aucs = [epoch["valid"]["auc"] for epoch in recorded["epochs"]]
    assert recorded["best_epoch"] == aucs.index(max(aucs)) + 1 < 8
    config = DatasetConfig(name="synthetic", synthetic_rows=ROWS, min_count=2)
    data = prepare(config, encoder=FeatureEncoder.load(run / "model/encoder"))
    model = load_model(run / "model", device=device)
    for name in ("valid", "test"):
        scores = evaluate(model, Loader(getattr(data, name), 64, shuffle=False), torch.device(device))
        assert scores.compute().logloss == pytest.approx(recorded[name]["logloss"], abs=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_seed_fixes_every_weight(train, dtype):
    first, again, other = (
        weights(train(name, f"seed={seed}", f"tables.dtype={dtype}"))
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert first["tables.C1"].dtype == getattr(torch, dtype)
    assert not torch.equal(other["tables.C1"], first["tables.C1"])


def test_accumulation_equals_a_larger_batch(train):
    # 1,600 rows end in a group of one short batch. The CPU keeps bf16 rounding out of the comparison.
    shared = ("device=cpu", "optimizer=sgd", "trainer.max_grad_norm=0.5")
    whole = train("whole", *shared, "trainer.batch_size=384")
    split = train("split", *shared, "trainer.batch_size=128", "trainer.accumulation_steps=3")
    assert metrics(split)["valid"]["logloss"] == pytest.approx(metrics(whole)["valid"]["logloss"], abs=1e-5)
    torch.testing.assert_close(weights(split)["tables.C1"], weights(whole)["tables.C1"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [("sgd", "float64"), ("adagrad", "float16"), ("rowwise_adagrad", "bfloat16"), ("adam", "float32")],
)
def test_each_optimizer_updates_the_tables(train, optimizer, dtype):
    settings = (f"optimizer={optimizer}", f"tables.dtype={dtype}", "trainer.max_grad_norm=1")
    trained, untrained = train("trained", *settings), train("untrained", *settings, "optimizer.lr=0")
    assert not torch.equal(weights(trained)["tables.C1"], weights(untrained)["tables.C1"])


def test_a_table_follows_the_shared_settings_unless_given_its_own(train):
    run = train(
        "run",
        "tables.mode=mean",
        "tables.padding_idx=0",
        "+tables.per_table.C1.scale_grad_by_freq=true",
        "+tables.per_table.C2={mode:max,padding_idx:null}",
    )
    specs = {
        s.name: (s.mode, s.padding_idx, s.scale_grad_by_freq) for s in load_model(run / "model").tables.specs
    }
    assert specs["C1"] == ("mean", 0, True)
    assert specs["C2"] == ("max", None, False)
    assert specs["C3"] == ("mean", 0, False)


def test_each_job_of_a_sweep_gets_a_folder(command):
    outcome = command("--multirun", "dataset=synthetic", f"dataset.synthetic_rows={ROWS}", "seed=1,2")
    assert outcome.status == 0, outcome.err
    runs = [path.parent for path in Path("outputs").glob("*/metrics.json")]
    assert sorted(OmegaConf.load(run / "config.yaml").seed for run in runs) == [1, 2]


def test_the_script_runs_from_any_folder_and_quotes_its_paths(tmp_path):
    root = Path(__file__).parents[2]
    arguments = [
        "dataset=synthetic",
        f"dataset.synthetic_rows={ROWS}",
        "trainer.epochs=1",
        "output_dir='a b;c'",
    ]
    result = subprocess.run(
        [sys.executable, root / "scripts/train.py", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "'a b;c/model'" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["a b;c"]


@pytest.mark.skipif("RECSYS_TEST_DATA" not in os.environ, reason="RECSYS_TEST_DATA names no real data")
def test_the_defaults_learn_real_clicks(command, device):
    folder = Path(os.environ["RECSYS_TEST_DATA"], "criteo")
    files = (f"dataset.path='{folder}/train.tsv.gz'", f"dataset.test_path='{folder}/test.tsv.gz'")
    outcome = command("dataset=criteo_small", *files, f"device={device}", "output_dir=run")
    assert outcome.status == 0, outcome.err
    assert "SYNTHETIC" not in outcome.out
    recorded = metrics(Path("run"))
    assert recorded["data_source"].endswith("train.tsv.gz")
    assert recorded["test"]["rows"] == 3999
    assert recorded["test"]["auc"] >= 0.75
