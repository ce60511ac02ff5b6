"""Processes that stay in one process group, and run one test function after another on every rank."""

import multiprocessing.connection
import os
import traceback
from datetime import timedelta
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from tests.conftest import HAS_GPU

COLLECTIVE_TIMEOUT, CALL_TIMEOUT = 120, 400


def _serve(connection, rank, size, store, backend):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while request := connection.recv():
        module, name, arguments = request
        try:
            torch.manual_seed(0)
            getattr(import_module(module), name)(*arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank} of {size}:\n{traceback.format_exc()}")
    dist.destroy_process_group()


class World:
    """Starts on first use, and again after a failure, which may have left its ranks out of step."""

    def __init__(self, folders, size, backend="gloo"):
        self.size, self._folders, self._backend = size, folders, backend
        self._processes, self._connections = [], []

    def _start(self):
        # Forking spares each rank the slow imports, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if HAS_GPU else "forkserver")
        context.set_forkserver_preload(["tests.conftest", "torch._dynamo"])
        store = self._folders.mktemp("world") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, store, self._backend)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def run(self, function, *arguments):
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function.__module__, function.__name__, arguments))
        waiting, failure = list(self._connections), None
        while waiting and not failure:
            ready = multiprocessing.connection.wait(waiting, CALL_TIMEOUT)
            try:
                failure = ready[0].recv() if ready else f"no answer in {CALL_TIMEOUT} s"
            except (EOFError, ConnectionError):
                failure = "a rank died"
            waiting = [connection for connection in waiting if connection not in ready[:1]]
        if failure:
            self.stop(patience=0)
            pytest.fail(failure, pytrace=False)

    def stop(self, patience=10):
        for connection in self._connections if patience else ():
            connection.send(None)
        for process in self._processes:
            process.join(patience)
            process.kill()
        self._processes, self._connections = [], []
