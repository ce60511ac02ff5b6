from functools import partial
from pathlib import Path

import pytest
from tqdm import tqdm

import recsys
from recsys.api import arguments
from tests.cli.training_processes import TINY, assert_identical, checkpoints, finish_on_ranks, run_ranks

# 60 steps an epoch.
LONG = {"epochs": 2, "batch_size": 8}


class Watch(recsys.Callback):
    """Keeps its calls, ends training at the call `ends`, and raises at the call `fails`."""

    def __init__(self, ends=None, fails=None):
        self.calls, self.values, self._ends, self._fails = [], {}, ends, fails

    def note(self, call, value=None):
        self.calls.append(call)
        self.values[call] = value
        if call == self._fails:
            raise LookupError("my bug")
        return call == self._ends

    def on_epoch_start(self, epoch):
        self.note(f"start {epoch}")

    def on_step(self, step, scalars):
        self.note(f"step {step}", scalars)

    def on_epoch(self, epoch, scores):
        return self.note(f"epoch {epoch}", scores)

    def on_end(self, run):
        self.note("end", (run, run.metrics))


class Vandal(recsys.Callback):
    def on_step(self, step, scalars):
        scalars.clear()

    def on_epoch(self, epoch, scores):
        scores.clear()


def test_a_callback_sees_the_whole_run_and_changes_nothing(fit, rows):
    watch, trainer = Watch(), {"epochs": 2, "batch_size": 32}
    run = fit(rows, trainer=trainer, callbacks=[Vandal(), watch])
    assert (
        ", ".join(watch.calls)
        == "start 1, step 10, step 15, epoch 1, start 2, step 25, step 30, epoch 2, end"
    )
    epochs = run.metrics["epochs"]
    assert [watch.values["epoch 1"], watch.values["epoch 2"]] == [epoch["valid"] for epoch in epochs]
    first, second = watch.values["step 10"], watch.values["step 15"]
    assert {name: type(value) for name, value in first.items()} == {"loss": float, "lr_factor": float}
    assert (2 * first["loss"] + second["loss"]) / 3 == pytest.approx(epochs[0]["train_loss"], abs=0.01)
    assert watch.values["end"] == (run, run.metrics)
    assert_identical(run.path, fit(rows, trainer=trainer).path)


def test_without_validation_there_are_no_scores(fit, rows):
    fit(rows, dataset={"valid_fraction": 0, "ignore": ["recency"]}, callbacks=[watch := Watch()])
    assert watch.values["epoch 1"] is None


def test_true_ends_training_and_a_resume_goes_on(fit, rows, capsys):
    trainer, later = {"epochs": 3, "batch_size": 64, "patience": None}, Watch()
    run = fit(rows, trainer=trainer, callbacks=[Watch(ends="epoch 1"), later], verbose=True)
    assert later.calls[-2:] == ["epoch 1", "end"]
    assert len(run.metrics["epochs"]) == 1
    assert run.metrics["test"]["rows"]
    assert "A callback ended training after epoch 1" in capsys.readouterr().out

    recsys.fit(resume=run, callbacks=[watch := Watch()], verbose=False)
    assert [call for call in watch.calls if "epoch" in call] == ["epoch 2", "epoch 3"]
    assert_identical(run.path, fit(rows, trainer=trainer).path)


def test_an_error_in_a_callback_loses_no_step(fit, rows):
    whole = fit(rows, trainer=LONG)
    saved = {
        "start 1": "step-00000001",
        "step 10": "step-00000027",
        "step 60": "step-00000060-epoch-1",
        "epoch 1": "step-00000060-epoch-1",
        "end": "step-00000120-epoch-2",
    }
    for call, checkpoint in saved.items():
        # Each resume takes the one run on to the next failure.
        watch = Watch(fails=call)
        if call == "epoch 1":
            Path("run").rename("earlier")
        with pytest.raises(LookupError, match="my bug\nThe run was saved; continue with resume='run'"):
            fit(rows, trainer=LONG, output_dir="run", resume="run", callbacks=[watch])
        assert (watch.calls[-1], checkpoints("run")[-1]) == (call, checkpoint)
    assert_identical("run", whole.path)
    assert_identical(recsys.fit(resume="earlier", verbose=False).path, whole.path)


@pytest.mark.parametrize("callbacks", [[Watch], Watch(), [print]], ids=["class", "no list", "function"])
def test_what_is_no_list_of_callbacks_is_refused(fit, rows, callbacks):
    with pytest.raises(recsys.ConfigError, match="callbacks must be a list of instances"):
        fit(rows, callbacks=callbacks)
    assert not list(Path().iterdir())


def test_the_progress_bar_counts_every_row_of_each_epoch(fit, rows, monkeypatch):
    bars = []
    monkeypatch.setattr(
        "recsys.training.reporting.console.progress_bar",
        lambda **options: bars.append(tqdm(**options)) or bars[-1],
    )
    fit(rows, trainer={"epochs": 2, "batch_size": 64}, verbose=True)
    assert [(bar.desc, bar.n, bar.disable) for bar in bars] == [
        (f"Epoch {epoch}/2", bars[0].total, True) for epoch in (1, 2)
    ]


def watch_on_rank_one(options, rank):
    if rank == 1:
        arguments.UserCode = partial(arguments.UserCode, callbacks=[Watch(**options)])


def test_one_rank_ends_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = (*TINY, "trainer.batch_size=8", "trainer.epochs=3", "output_dir=run", "resume=run")
    first, second = run_ranks(2, *job, setup=partial(watch_on_rank_one, {"fails": "step 10"}))
    assert (first.status, second.status) == (1, 1)
    assert "error: rank 1: my bug" in first.output
    assert "LookupError: my bug" in second.output
    assert checkpoints("run") == ["step-00000027"]

    finish_on_ranks(2, *job, setup=partial(watch_on_rank_one, {"ends": "epoch 1"}))
    assert len(recsys.Run("run").metrics["epochs"]) == 1
