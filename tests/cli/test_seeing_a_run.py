import signal
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recsys.training.step import TrainStep
from tests.cli.training_processes import TINY, before_step, metrics


def read_events(run):
    return EventAccumulator(f"{run}/tensorboard").Reload()


def curve(run, tag):
    return [(event.step, event.value) for event in read_events(run).Scalars(tag)]


def test_a_resumed_run_has_the_scalars_of_an_uninterrupted_one(command, monkeypatch):
    job = (*TINY, "trainer.epochs=2")
    assert command(*job, "output_dir=whole").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", before_step(17, lambda _: signal.raise_signal(signal.SIGTERM)))
        assert command(*job, "output_dir=run").status == 143
    assert command("resume=run").status == 0

    losses, recorded = curve("run", "train/logloss"), metrics("run")
    assert losses == curve("whole", "train/logloss")
    assert [step for step, _ in losses] == [10, 13, 23, 26]
    first_epoch = (losses[0][1] * 320 + losses[1][1] * 65) / 385
    assert first_epoch == pytest.approx(recorded["epochs"][0]["train_loss"])
    for name in ("auc", "logloss", "normalized_entropy", "calibration", "pr_auc"):
        expected = [(epoch["step"], pytest.approx(epoch["valid"][name])) for epoch in recorded["epochs"]]
        assert curve("run", f"valid/{name}") == expected
        assert curve("run", f"test/{name}")[0][1] == pytest.approx(recorded["test"][name])
    (text,) = read_events("run").Tensors("data_source/text_summary")
    assert b"synthetic" in text.tensor_proto.string_val[0]


def test_a_run_outlives_its_scalars(command, monkeypatch):
    def refuse(*_):
        raise OSError("no room")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", refuse)
    outcome = command(*TINY, "trainer.epochs=1", "output_dir=run")
    assert (outcome.status, outcome.err) == (0, "warning: no more scalars go to run/tensorboard: no room\n")


@pytest.mark.filterwarnings("error::UserWarning:recsys", "ignore::recsys.data.DataWarning")
@pytest.mark.parametrize("last_label", [0, 1], ids=["both classes", "one class"])
def test_the_plot_takes_any_source_as_text(command, last_label):
    name = "点击 $a^_$.csv"
    lines = [f"{n % 2 if n < 80 else max(n % 2, last_label)},u{n % 6}\n" for n in range(100)]
    Path(name).write_text("clicked,user\n" + "".join(lines))
    job = ("dataset=custom", f"dataset.path='{name}'", "dataset.label=clicked", "dataset.split=ordered")
    outcome = command(*job, "trainer.epochs=1", "output_dir=run", plot=True)
    assert outcome.status == 0, outcome.err
    assert (metrics("run")["test"]["auc"] is None) == bool(last_label)
    with Image.open("run/summary.png") as plot:
        assert plot.text["data_source"].endswith(name)
