"""A run that two ranks began, in checkpoint format 1. Every later release must resume it.

Commit f6c7129 wrote it, from generated rows, with tests/cli/test_train_checkpoint_v1.py.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.training_processes import metrics

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint_v1"


def losses(run):
    recorded = metrics(run)
    by_epoch = [
        loss for epoch in recorded["epochs"] for loss in (epoch["train_loss"], epoch["valid"]["logloss"])
    ]
    return [*by_epoch, recorded["test"]["logloss"]]


def test_it_resumes_to_the_recorded_losses(command, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    outcome = command("resume=run")
    assert outcome.status == 0, outcome.err
    assert "step-00000006" in outcome.out
    assert losses("run") == pytest.approx(json.loads(Path("losses.json").read_text()), abs=1e-5)


def test_a_setting_that_it_lacks_has_its_default(command, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  accumulation_steps: 1\n", ""))
    assert "accumulation_steps" not in config.read_text()
    assert command("resume=run").status == 0
    assert "accumulation_steps: 1" in config.read_text()


def test_a_new_run_starts_from_it(command, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    outcome = command("init_from=run", "dataset.path=rows.csv", "output_dir=new")
    assert outcome.status == 0, outcome.err
    assert losses("new")[0] < json.loads(Path("losses.json").read_text())[0]
