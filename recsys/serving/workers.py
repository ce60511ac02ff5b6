"""Several workers on one socket, and their supervisor. Neither outlives the other.

uvicorn's own supervisor ends with status 0 when its workers cannot start, restarts for ever those that crash
as they start, and leaves them running when it is killed.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import uvicorn

from recsys.errors import UserError

GRACE_SECONDS = 30  # For the requests in flight, once a worker is told to stop.
_HUNG_SECONDS = 120
_log = logging.getLogger(__name__)


class _Worker:
    """Once its model is warm, its event loop sends a heartbeat every second."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, clean_up: Callable[[], None]) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._heartbeats, sending = spawn.Pipe(duplex=False)
        self.process = spawn.Process(target=_work, args=(config, listener, sending, clean_up))
        self.last_heard: float | None = None
        with sending:
            self.process.start()

    def listen(self) -> None:
        """Take in its heartbeats, and kill it if they have stopped."""
        with suppress(EOFError, BrokenPipeError):  # It is ending.
            while self._heartbeats.poll():
                self._heartbeats.recv_bytes()
                self.last_heard = time.monotonic()
        if self.last_heard is not None and time.monotonic() - self.last_heard > _HUNG_SECONDS:
            self.process.kill()


def supervise(config: uvicorn.Config, listener: socket.socket, clean_up: Callable[[], None]) -> None:
    """Keep `config.workers` running until an exception, such as a signal's, and then stop them.

    Args:
        clean_up: What the workers do in this process's place, if it is killed.
    """
    workers: list[_Worker] = []
    failed_starts = 0
    try:
        while True:
            while len(workers) < config.workers:
                workers.append(_Worker(config, listener, clean_up))
            wait([worker.process.sentinel for worker in workers], timeout=0.5)
            for worker in list(workers):
                was_starting, status = worker.last_heard is None, worker.process.exitcode
                worker.listen()
                if was_starting and worker.last_heard is not None:
                    failed_starts = 0
                if status is None:
                    continue
                workers.remove(worker)
                failed_starts += worker.last_heard is None
                if failed_starts >= config.workers:
                    raise UserError(
                        f"{failed_starts} workers in a row ended before they could answer, the last with "
                        f"status {status}; the log above says why, or else they may have run out of memory"
                    )
                _log.warning("worker %d ended with status %d; starting another", worker.process.pid, status)
    finally:
        listener.close()
        for worker in workers:
            worker.process.terminate()
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()


def _work(
    config: uvicorn.Config, listener: socket.socket, heartbeats: Connection, clean_up: Callable[[], None]
) -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None

    def end_with_the_supervisor() -> None:
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(2 * GRACE_SECONDS)
        os._exit(1)

    async def beat() -> None:
        with suppress(BrokenPipeError):
            heartbeats.send_bytes(b".")

    # uvicorn raises the signal again once it has stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    config.configure_logging()
    config.callback_notify, config.timeout_notify = beat, 0
    try:
        threading.Thread(target=end_with_the_supervisor, daemon=True).start()
        uvicorn.Server(config).run([listener])
    finally:
        if not supervisor.is_alive():
            clean_up()
