"""Ending a rank whose peers have stopped answering.

A timeout on the collectives cannot do that, because ranks rightly wait for hours while one encodes a dataset.
So each rank also answers from a thread of its own, whatever its main thread is doing.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from recsys.errors import ConfigError

TIMEOUT_VARIABLE, DEFAULT_TIMEOUT = "RECSYS_PEER_TIMEOUT", 60.0
CHECKS_PER_TIMEOUT = 60
# What a rank reports in each beat. All hear the largest.
_FINISHED, _RUNNING, _FAILED = range(3)


def peer_timeout() -> float:
    """In seconds."""
    text = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ConfigError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, got {text!r}")


@contextmanager
def heartbeat(group: dist.ProcessGroup, timeout: float) -> Iterator[None]:
    """Exit the process if a rank of `group` is silent for `timeout` seconds. Nothing else may use `group`."""
    leaving, left, heard = threading.Event(), threading.Event(), threading.Event()
    state, interval = _RUNNING, min(timeout / CHECKS_PER_TIMEOUT, 1.0)

    def beat() -> None:
        with suppress(RuntimeError):  # A rank that has died is silent from then on.
            while True:
                message = torch.tensor([state], device="cpu")
                dist.all_reduce(message, dist.ReduceOp.MAX, group=group)
                heard.set()
                if message.item() != _RUNNING:
                    return
                leaving.wait(interval)

    def watch() -> None:
        # Checks are counted, and not seconds, so a job that is suspended as a whole goes on afterwards.
        missed = 0
        while not left.wait(interval):
            missed = 0 if heard.is_set() else missed + 1
            heard.clear()
            if missed * interval >= timeout:
                _give_up(dist.get_rank(group), timeout)

    beating, watching = (threading.Thread(target=work, daemon=True) for work in (beat, watch))
    beating.start()
    watching.start()
    try:
        yield
        state = _FINISHED
    except BaseException:
        state = _FAILED
        raise
    finally:
        leaving.set()
        try:
            beating.join()
        finally:
            left.set()
            # A thread that outlived this block could be the last to hold `group`. If it were still
            # freeing that when Python exits, the process would abort.
            watching.join()


def _give_up(rank: int, timeout: float) -> None:
    message = (
        f"error: rank {rank} ends because another rank has not answered for {timeout:g} s. The run's "
        "checkpoints are intact; stop any rank that is left, and continue with resume=RUN_FOLDER. If a rank "
        f"was only slow, raise {TIMEOUT_VARIABLE}\n"
    )
    with suppress(OSError):
        os.write(2, message.encode())
    # No exception can reach a main thread that waits in a collective.
    os._exit(1)
