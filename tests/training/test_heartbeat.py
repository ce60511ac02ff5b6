import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from unittest import mock

import pytest

from recsys.errors import ConfigError
from recsys.training.heartbeat import heartbeat, peer_timeout
from recsys.training.world import World
from tests.cli.training_processes import (
    TINY,
    checkpoints,
    finish_on_ranks,
    metrics,
    run_ranks,
    signal_at_step,
)

TIMEOUT = 3


def be_slow_on_rank_0_and_then_stop_rank_2(rank):
    os.environ["RECSYS_PEER_TIMEOUT"] = str(TIMEOUT)
    on_first, delays = World.on_first, [1.5 * TIMEOUT]

    def slowly(world, work):
        return on_first(world, lambda: time.sleep(delays.pop() if delays else 0) or work())

    World.on_first = slowly
    signal_at_step(3, signal.SIGSTOP, 2, rank)


def test_ranks_wait_for_a_busy_one_and_end_when_one_stops_answering(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    join, joined = BaseProcess.join, []

    def join_or_kill_the_last(process, timeout):
        joined.append(process)
        if len(joined) == 3:
            process.kill()
        join(process, timeout)

    settings = (*TINY, "trainer.epochs=1", "checkpoint.every_steps=2", "output_dir=run")
    with mock.patch.object(BaseProcess, "join", join_or_kill_the_last):
        *others, stopped = run_ranks(3, *settings, setup=be_slow_on_rank_0_and_then_stop_rank_2)
    assert stopped.status == -signal.SIGKILL
    for exit in others:
        assert exit.status == 1
        assert f"another rank has not answered for {TIMEOUT} s" in exit.output
    assert checkpoints("run") == ["step-00000002"]
    finish_on_ranks(2, "resume=run")
    assert len(metrics("run")["epochs"]) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_no_thread_outlives_the_heartbeat(fails):
    before = set(threading.enumerate())
    with mock.patch("torch.distributed.all_reduce"), suppress(KeyError), heartbeat(mock.Mock(), 60):
        assert len(set(threading.enumerate()) - before) == 2
        if fails:
            raise KeyError
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1min"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("RECSYS_PEER_TIMEOUT", text)
    with pytest.raises(ConfigError, match="RECSYS_PEER_TIMEOUT must be a positive number"):
        peer_timeout()
