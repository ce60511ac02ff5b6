import json
import sys
from pathlib import Path

import pytest
import torch

from recsys.cli import quantize_export
from recsys.config.composing import Request
from recsys.inference import load
from recsys.models.description import ARCHITECTURES
from tests.cli.training_processes import assert_identical, metrics

JOB = ("dataset=custom", "dataset.path=rows.csv", "dataset.label=clicked", "trainer.batch_size=16")
CUSTOM = ("model=custom", "model._target_=tests.cli.custom_towers.Wide")
ROWS = {"price": [1.5, 1.5], "user": ["u0", "u1"]}


@pytest.fixture
def train(command, device):
    lines = [f"{n % 2},{n % 7}.5,u{n % 6}\n" for n in range(400)]
    Path("rows.csv").write_text("clicked,price,user\n" + "".join(lines))
    return lambda *arguments: command(*JOB, f"device={device}", *arguments)


@pytest.mark.parametrize(
    "model", [("model=dcn_v2",), ("model=dcn_v2", "model.cross_rank=null"), ("model=deepfm",)], ids=" ".join
)
def test_each_model_learns_and_is_loaded_again(train, device, model):
    assert train(*model, "trainer.epochs=1", "output_dir=run").status == 0
    assert metrics("run")["test"]["auc"] == 1
    never, always = load("run", device=device)(ROWS)
    assert never < 0.5 < always


@pytest.mark.parametrize(
    ("name", "matrices"),
    [
        ("dlrm_kaggle", "13x512 512x256 256x64 64x16 367x512 512x256 256x1"),
        ("dlrm_1tb", "13x512 512x256 256x64 415x512 512x512 512x256 256x1"),
        (
            "dcn_v2_mlperf",
            f"13x512 512x256 256x128 {'3456x512 512x3456 ' * 3}3456x1024 1024x1024 1024x512 512x256 256x1",
        ),
    ],
)
def test_the_published_shapes(name, matrices):
    model = Request.of({"model": {"name": name}}).from_scratch().model
    with torch.device("meta"):
        tower = ARCHITECTURES[model.name](num_dense=13, num_sparse=26, **model.tower_options())
    assert [f"{w.shape[1]}x{w.shape[0]}" for w in tower.parameters() if w.dim() == 2] == matrices.split()


def test_a_custom_tower_is_trained_resumed_exported_and_served(train, command, monkeypatch, device):
    assert train(*CUSTOM, "+model.args.width=3", "trainer.epochs=2", "output_dir=whole").status == 0
    assert train(*CUSTOM, "+model.args.width=3", "trainer.epochs=1", "output_dir=run").status == 0
    assert command("resume=run", "trainer.epochs=2").status == 0
    assert_identical("run", "whole")
    assert "model.args.width was 3" in command("resume=run", *CUSTOM, "+model.args.width=5").err

    monkeypatch.setattr(sys, "argv", ["recsys-quantize-export", "run=run", "output_dir=artifact"])
    quantize_export.main()
    assert load("artifact", device=device)(ROWS) == pytest.approx(load("run", device=device)(ROWS), abs=0.01)

    for path in (Path("run/model/model.json"), Path("artifact/manifest.json")):
        stored = json.loads(path.read_text())
        del stored["sha256"]
        stored["model"]["target"] = "tests.cli.custom_towers.factory"
        path.write_text(json.dumps(stored))
        with pytest.raises(ValueError, match=r"must be a subclass of torch\.nn\.Module"):
            load(path.parent)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (
            "model._target_=tests.cli.custom_towers.Narrow",
            "cannot import the tower tests.cli.custom_towers.Narrow",
        ),
        ("model._target_=tests.cli.custom_towers.factory", "must be a subclass of torch.nn.Module"),
        ("model._target_=tests.__main__.Wide", "must be named like package.module.Class"),
        ("model._target_=torch.nn.Linear", "must take num_dense, num_sparse, embedding_dim"),
        ("+model.args.depth=2", "unexpected keyword argument 'depth'"),
        ("+model.args.num_dense=2", "model.args.num_dense must be left out"),
        ("+model.args.width=wide", "cannot build the tower"),
        ("+model.args.squeeze=false", "must return logits [batch], but for 2 rows it gave [2, 1]"),
        ("model.dropout=0.5", "model.dropout is a setting of model=dlrm or"),
    ],
)
def test_a_wrong_custom_tower_is_named_and_leaves_no_run(train, argument, message):
    outcome = train(*CUSTOM, argument, "output_dir=run")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
    assert not Path("run").exists()
