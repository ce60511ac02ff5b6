import errno
import json
import math
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from recsys.data import FeatureEncoder
from recsys.models.dropout import KeyedDropout
from recsys.training import loop
from recsys.training.checkpoint.stored import Checkpoint
from recsys.training.run_folder import held_run
from recsys.training.step import TrainStep
from tests.cli.training_processes import assert_identical, before_step, checkpoints, metrics, weights


def write_rows(name, count, first=0):
    lines = [f"{n % 3 % 2},{n * 0.37:.2f},u{n % 6},i{n * n % 11}\n" for n in range(first, first + count)]
    Path(name).write_text("clicked,price,user,item\n" + "".join(lines))


# 6 steps an epoch. A batch's bytes are no multiple of a cache line, which once made resuming inexact.
JOB = (
    "dataset=custom",
    "dataset.path=rows.csv",
    "dataset.label=clicked",
    "model.embedding_dim=4",
    "model.top_mlp=[8]",
    "trainer.batch_size=15",
)


@pytest.fixture
def run(command, device):
    """Runs the command beside `rows.csv`, and requires the exit status `status`."""
    write_rows("rows.csv", 100)

    def checked(*arguments, status=0):
        outcome = command(f"device={device}", *arguments)
        assert outcome.status == status, outcome.err
        if status:
            assert outcome.err.count("\n") == 1
        return outcome

    return checked


@pytest.fixture
def stop_at(run, monkeypatch):
    """Runs the command with a signal in the step of that number."""

    def stopped(step_number, *arguments, signal_number=signal.SIGTERM):
        with monkeypatch.context() as patch:
            send = before_step(step_number, lambda step: signal.raise_signal(signal_number))
            patch.setattr(TrainStep, "__call__", send)
            return run(*arguments, status=128 + signal_number)

    return stopped


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "settings",
    [
        ("optimizer=sgd", "tables.dtype=float16"),
        ("optimizer=adagrad", "tables.dtype=float64", "trainer.accumulation_steps=2", "trainer.epochs=4"),
        ("optimizer=adam", "tables.dtype=bfloat16", "seed=5"),
        ("optimizer=rowwise_adagrad", "+tables.per_table.item.mode=max"),
    ],
    ids=lambda settings: settings[0],
)
def test_a_stopped_run_resumes_exactly_with_its_own_settings(run, stop_at, settings):
    run(*JOB, *settings, "output_dir=whole")
    stop_at(1, *JOB, *settings, "output_dir=run")
    stop_at(6, "resume=run", signal_number=signal.SIGINT)
    stop_at(8, *JOB, *settings, "output_dir=run", "resume=run")
    assert not Path("run/metrics.json").exists()
    assert "step-00000008" in run("resume=run").out
    assert_identical("run", "whole")


def test_a_stop_during_validation_loses_no_step(run, monkeypatch):
    run(*JOB, "output_dir=whole")
    evaluate = loop.evaluate

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("recsys.api.ranking.evaluate", interrupted)
        run(*JOB, "output_dir=run", status=143)
        run("resume=run", status=143)
    assert checkpoints("run") == ["step-00000006"]
    run("resume=run")
    assert_identical("run", "whole")


def test_layers_that_draw_from_torchs_generator_resume_exactly(run, stop_at, monkeypatch):
    monkeypatch.setattr(KeyedDropout, "forward", torch.nn.Dropout.forward)
    run(*JOB, "output_dir=whole")
    stop_at(4, *JOB, "output_dir=run")
    run("resume=run")
    assert_identical("run", "whole")


def test_the_printed_override_resumes_a_folder_of_any_name(run, stop_at):
    outcome = stop_at(2, *JOB, r"""output_dir='a=b, "c" $(d) \${e}'""")
    (override,) = shlex.split(outcome.err.partition("continue with ")[2])
    run(override)
    assert Path('a=b, "c" $(d) ${e}', "metrics.json").exists()


def test_a_finished_run_can_be_lengthened_in_place_or_in_a_copy(run):
    run(*JOB, "trainer.epochs=3", "output_dir=whole")
    run(*JOB, "trainer.epochs=1", "output_dir=run")
    before = files("run")
    run("resume=run", "trainer.epochs=3", "output_dir=copy")
    assert files("run") == before
    run("resume=run", "trainer.epochs=3")
    run("resume=run")
    assert_identical("run", "whole")
    assert_identical("copy", "whole")
    assert "must be 3 or more" in run("resume=run", "trainer.epochs=2", status=1).err


def test_a_run_with_no_checkpoint_starts_again(run):
    run(*JOB, "output_dir=whole")
    Path("run").mkdir()
    shutil.copy("whole/config.yaml", "run")
    assert "from the beginning" in run("resume=run").out
    assert_identical("run", "whole")


def test_the_newest_few_and_the_best_are_kept(run):
    # With nothing learnt, no later epoch beats the first.
    frozen = ("optimizer.lr=0", "optimizer.dense_lr=0", "trainer.epochs=3")
    run(*JOB, *frozen, "checkpoint.every_steps=2", "checkpoint.keep=2", "output_dir=run")
    assert checkpoints("run") == ["step-00000006-epoch-1", "step-00000016", "step-00000018-epoch-3"]
    run("resume=run/checkpoints/step-00000016", "output_dir=other")
    assert_identical("other", "run")

    shutil.copytree("run/checkpoints/step-00000016", "alone")
    assert "epoch 1, the best so far, is gone" in run("resume=alone", "output_dir=third").out
    assert metrics("third")["best_epoch"] == 3


def test_without_every_steps_the_clock_decides(run, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    run(*JOB, "trainer.epochs=1", "output_dir=run")
    assert checkpoints("run") == ["step-00000004", "step-00000005", "step-00000006-epoch-1"]


def test_what_does_not_match_is_named_and_nothing_is_touched(run, stop_at):
    stop_at(2, *JOB, "output_dir=run")
    write_rows("other.csv", 100, first=1)
    before = files("run")
    for argument, message in [
        ("model.embedding_dim=8", "model.embedding_dim was 4 and is now 8"),
        ("model={top_mlp:[9]}", "model"),
        ("optimizer=adam", "optimizer.name was 'rowwise_adagrad' and is now 'adam'"),
        ("+tables.per_table.user.mode=max", "tables.per_table.user.mode was 'sum' and is now 'max'"),
        ("trainer.batch_size=16", "trainer.batch_size was 15 and is now 16"),
        ("seed=1", "seed was 0 and is now 1"),
        ("dataset.seed=1", "dataset.seed was 0 and is now 1"),
        ("dataset.path=other.csv", "on other rows"),
        ("output_dir=rows.csv", "never overwrites"),
    ]:
        assert message in run("resume=run", argument, status=1).err
    assert "continue that run with resume" in run(*JOB, "output_dir=run", status=1).err
    with held_run(Path("run")):
        assert "another process is still training" in run("resume=run", status=1).err
    assert files("run") == before

    Path("rows.csv").rename("moved.csv")
    run("resume=run", "dataset.path=moved.csv", "optimizer.lr=0.25", "+tables.per_table.user.sharding=row")
    assert OmegaConf.load("run/config.yaml").optimizer.lr == 0.25


def test_a_partitions_value_is_part_of_the_rows_once_it_is_read(run, stop_at):
    for day in 1, 2:
        Path(f"log/day={day}").mkdir(parents=True)
        write_rows(f"log/day={day}/rows.csv", 50, first=50 * day)
    for name, columns in ("unread", "[user,item]"), ("read", "[user,item,day]"):
        stop_at(2, *JOB, "dataset.path=log", f"dataset.categorical={columns}", f"output_dir={name}")
    Path("log").rename("moved")
    Path("moved/day=2").rename("moved/day=3")
    run("resume=unread", "dataset.path=moved")
    assert "partitions was" in run("resume=read", "dataset.path=moved", status=1).err
    Path("moved/day=3").rename("moved/day=2")
    run("resume=read", "dataset.path=moved")


def test_damage_to_any_file_is_named(run, stop_at):
    stop_at(4, *JOB, "checkpoint.every_steps=2", "output_dir=run")
    newest = Path("run/checkpoints/step-00000004")
    for path, content in files(newest).items():
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        for damaged in (flipped, content[:-20], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert f"{newest} is damaged: {path.relative_to(newest)}" in run("resume=run", status=1).err
        path.write_bytes(content)

    manifest = newest / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    assert "has format version 2" in run("resume=run", status=1).err
    newest.rename("aside")
    assert "step-00000002" in run("resume=run").out


def test_a_full_disk_leaves_the_last_checkpoint_usable(run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(*JOB, "output_dir=whole")
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", before_step(3, lambda step: patch.setattr(os, "fsync", full)))
        outcome = run(*JOB, "checkpoint.every_steps=2", "output_dir=run", status=1)
    assert "step-00000004: No space left on device" in outcome.err
    assert checkpoints("run") == ["step-00000002"]
    run("resume=run")
    assert_identical("run", "whole")


@pytest.mark.parametrize("weight", ["tower.head.bias", "tables.user"])
def test_a_non_finite_value_never_reaches_a_checkpoint(run, monkeypatch, weight):
    def spoil(step):
        # Row 0 is for unknown ids, which training never meets here, so no loss shows it.
        step.model.get_parameter(weight).data[0] = math.nan

    run(*JOB, "output_dir=whole")
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", before_step(9, spoil))
        outcome = run(*JOB, "checkpoint.every_steps=1", "checkpoint.keep=1", "output_dir=run", status=1)
    assert "diverged in epoch 2" in outcome.err
    assert checkpoints("run") == ["step-00000006-epoch-1", "step-00000008"]
    run("resume=run", "trainer.epochs=1", "output_dir=first_epoch")
    assert metrics("first_epoch")["epochs"] == metrics("whole")["epochs"][:1]
    run("resume=run")
    assert_identical("run", "whole")


def test_init_from_takes_the_model_and_the_encoder_to_new_rows(run):
    run(*JOB, "dataset.test_path=rows.csv", "trainer.epochs=2", "output_dir=monday")
    write_rows("tuesday.csv", 200, first=1000)
    before = files("monday")
    frozen = ("optimizer.lr=0", "optimizer.dense_lr=0", "model.dropout=0.1")
    run("init_from=monday", "dataset.path=tuesday.csv", "dataset.grow=false", *frozen, "output_dir=tuesday")
    assert files("monday") == before
    torch.testing.assert_close(weights("tuesday"), weights("monday"), rtol=0, atol=0)
    first, second = (FeatureEncoder.load(f"{day}/model/encoder").tables for day in ("monday", "tuesday"))
    assert [table.keys.tolist() for table in first] == [table.keys.tolist() for table in second]
    assert metrics("tuesday")["test"]["rows"] == 20
    assert [epoch["step"] for epoch in metrics("tuesday")["epochs"]] == [11, 22]
    for argument in ("model.embedding_dim=8", "optimizer=sgd", "dataset.min_count=7"):
        outcome = run("init_from=monday", "dataset.path=tuesday.csv", argument, status=1)
        assert argument.partition("=")[0] in outcome.err


def test_init_from_starts_the_schedule_again(run):
    def factors(name):
        latest = Checkpoint.open(Path(name, "checkpoints", checkpoints(name)[-1]))
        return [point.lr_factor for point in latest.progress.losses]

    run(
        *JOB, "trainer.epochs=2", "trainer.warmup_steps=19", "trainer.decay_fraction=0.5", "output_dir=monday"
    )
    run("init_from=monday", "dataset.path=rows.csv", "output_dir=tuesday")
    assert factors("tuesday") == factors("monday") == pytest.approx([6 / 20 / 3, 12 / 20 / 3])


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(run):
    frozen = ("optimizer.lr=0", "optimizer.dense_lr=0", "trainer.epochs=4", "trainer.patience=1")
    assert "No epoch after 1 was better" in run(*JOB, *frozen, "output_dir=run").out
    run("resume=run")
    assert len(metrics("run")["epochs"]) == 2
    run("resume=run", "trainer.patience=null")
    assert len(metrics("run")["epochs"]) == 4


def test_init_from_carries_the_optimizers_state(run, stop_at):
    # One batch holds all the rows, so an epoch after init_from is the second epoch of a longer run.
    settings = (*JOB, "optimizer=adam", "model.dropout=0", "trainer.batch_size=100", "device=cpu")
    settings += ("trainer.warmup_steps=0", "dataset.grow=false")
    run(*settings, "trainer.epochs=3", "output_dir=whole")
    run(*settings, "trainer.epochs=1", "output_dir=first")
    later = ("init_from=first", "dataset.path=rows.csv", "trainer.epochs=2", "device=cpu", "output_dir=later")
    stop_at(1, *later)
    assert Checkpoint.open(Path("later/checkpoints/step-00000001")).progress.history == []
    run(*later, "resume=later")
    found, expected = (
        [e["valid"]["logloss"] for e in metrics(name)["epochs"]] for name in ("later", "whole")
    )
    assert found == pytest.approx(expected[1:], abs=1e-6)
