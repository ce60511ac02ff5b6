import errno
import logging
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from unittest import mock

import pytest
import torch

from recsys.config.commands import ServeSettings
from recsys.serving.reloading import Models, Served
from recsys.storage import StorageError
from tests.serving.servers import ROW, score_of, serving, wait_for, with_bias


def test_the_old_model_answers_until_a_new_one_is_whole(artifact, run, tmp_path, caplog, monkeypatch):
    live, new = shutil.copytree(artifact, tmp_path / "live"), with_bias(artifact, tmp_path / "new", 1)
    weights, done = (new / "weights.safetensors").read_bytes(), Event()
    with serving(live, poll_seconds=0.02) as client, ThreadPoolExecutor() as pool:
        # Polling the captured stderr instead would lose a line that arrives as it is emptied.
        monkeypatch.setattr(logging.getLogger("recsys.serving.reloading"), "handlers", [caplog.handler])
        served = {}

        def ask():
            answer = client.predict([ROW])
            return answer["model"], *answer["predictions"]["probability"]

        def keep_asking():
            answers = set()
            while not done.wait(0.005):
                answers.add(ask())
            return answers

        def is_refused(cause):
            model, score = list(served.items())[-1]
            wait_for(lambda: re.search(f"keeping model {model}: .*{cause}", caplog.text))
            assert ask() == (model, score)

        def is_switched_to(folder):
            wait_for(lambda: ask()[0] not in served)
            model, score = ask()
            assert score == score_of(folder)
            assert score not in served.values()  # Or one model could answer for another unseen.
            served[model] = score_of(folder)

        asking = pool.submit(keep_asking)
        try:
            is_switched_to(artifact)
            (live / "weights.safetensors").unlink()
            shutil.copytree(new, live, ignore=shutil.ignore_patterns("weights.*"), dirs_exist_ok=True)
            is_refused("weights.safetensors")
            (live / "weights.safetensors").write_bytes(weights[: len(weights) // 2])
            is_refused(f"{live} is damaged: weights.safetensors has {len(weights) // 2:,} bytes")
            (live / "weights.safetensors").write_bytes(weights)
            is_switched_to(new)
            shutil.copytree(with_bias(artifact, tmp_path / "nan", float("nan")), live, dirs_exist_ok=True)
            is_refused("predicts NaN")
            shutil.rmtree(live)
            live.symlink_to(run)
            is_switched_to(run)
        finally:
            done.set()
        assert asking.result()
        assert [(model, score) for model, score in asking.result() if score != served[model]] == []
        wait_for(lambda: client.metric("recsys_reloads_total", outcome="switched") == 2)
        assert client.metric("recsys_model_info", model=list(served)[-1]) == 1


@pytest.fixture
def models(artifact, tmp_path):
    """Makes a worker's view of `live`, which has the artifact, and does not wait between attempts."""
    live, settings = shutil.copytree(artifact, tmp_path / "live"), ServeSettings(poll_seconds=1e-9)

    def start():
        worker = Models(live, tmp_path / "scratch", "cpu", settings)
        worker.start()
        return worker

    return start


@pytest.fixture
def deploy(artifact, tmp_path):
    """Copies another model over `live`, and gives its score."""

    def copy(bias):
        new = with_bias(artifact, tmp_path / f"bias{bias}", bias)
        shutil.copytree(new, tmp_path / "live", dirs_exist_ok=True)
        return score_of(new)

    return copy


def answer_of(worker):
    return worker.current.predictor({name: [value] for name, value in ROW.items()}).item()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks a worker")
@pytest.mark.parametrize("during", ["shutil.copyfile", "recsys.serving.reloading.Predictor.warm_up"])
@pytest.mark.parametrize("bias", [1, float("nan")])
def test_the_copy_of_a_killed_worker_is_never_used(models, deploy, tmp_path, during, bias):
    worker = models()
    old, new = answer_of(worker), deploy(bias)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            with mock.patch(during, side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
                worker.refresh()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert answer_of(models()) == old
    assert (worker.refresh(), answer_of(worker)) == (("switched", new) if bias == 1 else ("refused", old))
    assert [copy.name for copy in (tmp_path / "scratch/models").iterdir()] == [worker.current.id]


@pytest.mark.parametrize(
    "failing", ["shutil.copyfile", "pathlib.Path.write_text", "recsys.serving.reloading.open_model"]
)
def test_a_model_that_found_no_room_is_served_once_there_is_some(models, deploy, failing):
    workers = models(), models()
    old, new = answer_of(workers[0]), deploy(1)
    for worker in workers:  # The second finds the copy, and can only fail to load it.
        if worker is workers[0] or "open_model" in failing:
            with mock.patch(failing, side_effect=OSError(errno.ENOSPC, "No space left on device")):
                assert [worker.refresh() for _ in range(3)] == ["refused", None, None]
            assert answer_of(worker) == old
        assert (worker.refresh(), answer_of(worker)) == ("switched", new)


def test_a_bad_model_is_tried_ever_less_often_and_a_full_disk_every_sixteen_polls(artifact, tmp_path):
    def polls_with_an_attempt(name, error):
        worker, tried = Models(artifact, tmp_path / name, "cpu", ServeSettings()), []
        worker.current = Served("old", None)
        for poll in range(70):
            with (
                mock.patch("time.monotonic", return_value=poll),
                mock.patch("shutil.copyfile", side_effect=error) as copy,
            ):
                worker.refresh()
            tried += [poll] * copy.called
        return tried

    assert polls_with_an_attempt("bad", StorageError("damaged")) == [0, 2, 6, 14, 30, 62]
    assert polls_with_an_attempt("full", OSError(errno.ENOSPC, "full")) == [0, 2, 6, 14, 30, 46, 62]


@pytest.mark.parametrize(
    "lost", ["scratch", "scratch/tried", "scratch/published", "scratch/models/*/weights.*"]
)
def test_cleaning_the_temporary_folder_stops_neither_a_start_nor_a_reload(models, deploy, tmp_path, lost):
    def clean():
        (path,) = tmp_path.glob(lost)
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    first = models()
    clean()
    second = models()
    assert (second.refresh(), answer_of(second)) == (None, answer_of(first))
    clean()
    new = deploy(1)
    assert [(each.refresh(), answer_of(each)) for each in (first, second)] == [("switched", new)] * 2
    assert (tmp_path / "scratch").stat().st_mode & 0o077 == 0


def test_a_scratch_folder_that_is_now_another_user_s_is_not_followed(models, deploy, monkeypatch):
    worker = models()
    deploy(1)
    monkeypatch.setattr(os, "geteuid", lambda: 2**20, raising=False)
    assert worker.refresh() == "refused"
