"""A run that two ranks began, in checkpoint format 1. Every later release must resume it.

It was written by `python -m tests.cli.test_train_checkpoint_v1`. Once released, it is never written again.
"""

import json
import os
import shutil
import signal
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest

from recsys.cli import start
from tests.cli.training_processes import finish_on_ranks, metrics, run_ranks, signal_at_step

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
SETTINGS = (
    "dataset=custom",
    "dataset.path=rows.csv",
    "dataset.label=clicked",
    "dataset.split=ordered",
    "dataset.min_count=1",
    "dataset.dense_buckets=2",
    "model.embedding_dim=2",
    "model.bottom_mlp=[]",
    "model.top_mlp=[4]",
    "+tables.per_table.user.sharding=row",
    "+tables.per_table.item.sharding=column",
    "optimizer.dense_lr=0.05",
    "trainer.epochs=2",
    "trainer.batch_size=12",
    "device=cpu",
    "output_dir=run",
)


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


def stop_in_the_second_epoch(rank):
    # The rows are made up, and their absolute path is of no use to anyone.
    prepare = start.prepare
    start.prepare = lambda *arguments, **options: replace(prepare(*arguments, **options), source="synthetic")
    signal_at_step(6, signal.SIGTERM, 0, rank)


def write_fixture():
    rows = [f"{int(n % 5 < 2)},{n * 0.37:.2f},u{n % 5},i{n * n % 7}\n" for n in range(60)]
    Path("rows.csv").write_text("clicked,price,user,item\n" + "".join(rows))
    exits = run_ranks(2, *SETTINGS, setup=stop_in_the_second_epoch)
    assert [exit.status for exit in exits] == [143, 143], exits
    finish_on_ranks(2, "resume=run", "output_dir=finished")
    Path("losses.json").write_text(json.dumps(losses("finished")) + "\n")
    # The checksums would not survive a change of line endings.
    Path(".gitattributes").write_text("* -text\n")
    shutil.rmtree(FIXTURE, ignore_errors=True)
    shutil.copytree(".", FIXTURE, ignore=shutil.ignore_patterns("finished", "cache", ".lock"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["RECSYS_CACHE_DIR"] = str(Path(folder, "cache"))
        write_fixture()
