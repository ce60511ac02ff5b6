import itertools
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import recsys
from recsys.api.ranking import Ranking
from recsys.config.settings import TrainerSettings
from recsys.metrics import Scores
from recsys.training import averaging
from recsys.training.checkpoint.stored import Checkpoint
from recsys.training.progress import EpochResult, Progress
from recsys.training.step import TrainStep
from recsys.training.stopping import EarlyStopping
from tests.cli.training_processes import assert_identical, before_step, finish_on_ranks, weights
from tests.inference.shop import shop_rows

# Four steps an epoch. The second epoch and the third are averaged.
SETTINGS = {
    "label": "clicked",
    "dataset": {"ignore": ["recency"]},
    "model": {"embedding_dim": 4, "bottom_mlp": [4], "top_mlp": [8]},
    "trainer": {"epochs": "auto", "batch_size": 64, "patience": 5},
    "checkpoint": {"keep": 9},
    "verbose": False,
}


def begin_early(rank=None, set_value=setattr):
    set_value(averaging, "_LEAST_BEST_EPOCH", 1)
    set_value(recsys.config.settings, "MOST_AUTO_EPOCHS", 3)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", lambda *arguments, **options: None)
    begin_early(set_value=monkeypatch.setattr)
    return lambda name, **more: (
        recsys.fit(shop_rows(320), **{"device": "cpu"} | SETTINGS | more, output_dir=name).path
    )


def after(run, epoch):
    (folder,) = run.glob(f"checkpoints/*-epoch-{epoch}")
    return folder, load_file(folder / "rank-0-0.safetensors")


def test_the_first_averaged_epoch_keeps_half_of_a_bolder_one(train):
    run, fixed = train("auto"), SETTINGS["trainer"] | {"epochs": 1}
    assert Checkpoint.open(after(run, 3)[0]).progress.averaged_from == 2
    bold = train("bold", trainer=fixed)
    recsys.fit(
        resume=bold, trainer={"epochs": 2}, optimizer={"lr": 0.28, "weight_decay": 0.002}, verbose=False
    )
    first, whole, found = after(bold, 1)[1], after(bold, 2)[1], after(run, 2)[1]
    for name in (name for name in found if name.startswith(("tables.", "tower."))):
        torch.testing.assert_close(found[name], (first[name] + whole[name]) / 2)


@pytest.mark.parametrize("place", ["step", "validation"])
def test_an_averaged_epoch_resumes_exactly(train, monkeypatch, place):
    def stop(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)

    def stop_and_evaluate(*arguments, validate=Ranking.validate):
        if next(epochs) == 2:
            stop()
        return validate(*arguments)

    epochs = itertools.count(1)

    with monkeypatch.context() as patched:
        if place == "step":
            patched.setattr(TrainStep, "__call__", before_step(6, stop))
        else:
            patched.setattr(Ranking, "validate", stop_and_evaluate)
        with pytest.raises(KeyboardInterrupt):
            train("stopped")
    assert_identical(recsys.fit(resume="stopped", verbose=False).path, train("whole"))


def test_ranks_and_a_cache_average_as_one_plain_process(train):
    plain = train("plain", checkpoint={"keep": 9, "every_steps": 3})
    assert_identical(train("cached", tables={"cache_fraction": 0.9}), plain)
    finish_on_ranks(
        2,
        "resume=plain/checkpoints/step-00000006",
        "output_dir=two",
        "tables.sharding=interleaved",
        setup=begin_early,
    )
    torch.testing.assert_close(weights("two"), weights(plain), rtol=0, atol=2e-4)


def test_a_replayed_step_takes_up_the_new_weight_decay(train, gpu):
    eager, replayed = (
        train(str(graph), device=gpu, trainer=SETTINGS["trainer"] | {"cuda_graph": graph})
        for graph in (False, True)
    )
    assert_identical(replayed, eager)


def test_patience_counts_anew_once_averaging_begins():
    def is_finished(epochs, averaged_from):
        history = [EpochResult(1, 1, 0.5, 1.0, None)] * epochs
        progress = Progress(history=history, best_epoch=6, averaged_from=averaged_from)
        return EarlyStopping(progress, TrainerSettings()).is_due()

    assert [is_finished(8, None), is_finished(8, 8), is_finished(9, 8)] == [True, False, True]


def test_auto_waits_out_the_first_epochs_of_a_small_log_while_nothing_is_learned():
    def is_finished(auc, epochs=3, step=60, **settings):
        history = [EpochResult(1, 1, 0.5, 1.0, Scores(auc, 0.7, 100))] * epochs
        return EarlyStopping(
            Progress(step, history=history, best_epoch=1), TrainerSettings(**settings)
        ).is_due()

    assert not is_finished(0.52)
    assert all([is_finished(0.7), is_finished(0.52, 10), is_finished(0.52, step=500)])
