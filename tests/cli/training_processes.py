"""The training command in processes of its own, set up as by torchrun but started faster."""

import json
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
from contextlib import chdir
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from recsys.cli.train import main
from recsys.training.step import TrainStep
from tests.conftest import HAS_GPU

TIMEOUT = 120
# 13 steps an epoch. The last batch has one row, so that some ranks get none.
TINY = (
    "dataset=synthetic",
    "dataset.synthetic_rows=481",
    "dataset.min_count=2",
    "dataset.dense_buckets=0",
    "model.embedding_dim=2",
    "model.bottom_mlp=[4]",
    "model.top_mlp=[8]",
    "trainer.batch_size=32",
    "device=cpu",
)


class Exit(NamedTuple):
    status: int
    output: str


def run_ranks(size, *arguments, setup=None):
    """Each rank's `Exit`. `setup(rank)` runs in each process first. One process runs with no group."""
    context = multiprocessing.get_context("forkserver")
    preloaded = ["torch._dynamo", "torch.utils.tensorboard", "recsys.api.fitting", "recsys.cli.train"]
    # Without a GPU the sharding tests share this server, and need Triton's interpreter set up first.
    context.set_forkserver_preload(preloaded if HAS_GPU else ["tests.conftest", *preloaded])
    # Asking for CUDA's devices through NVML leaves the server fit to be forked.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with chdir(Path(__file__).parents[2]):  # The server finds `tests` only through its working folder.
        multiprocessing.forkserver.ensure_running()
    environment = dict(os.environ)
    if size > 1:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=TIMEOUT))
        environment |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
        }
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        processes = [
            context.Process(target=_run_rank, args=(rank, environment, arguments, setup, log), daemon=True)
            for rank, log in enumerate(logs)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        try:
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            exits = [Exit(p.exitcode, log.read_text()) for p, log in zip(processes, logs, strict=True)]
        finally:
            for process in processes:
                process.kill()
    assert None not in [exit.status for exit in exits], f"a rank hangs: {exits}"
    return exits


def finish_on_ranks(size, *arguments, setup=None):
    exits = run_ranks(size, *arguments, setup=setup)
    assert [exit.status for exit in exits] == [0] * size, "\n".join(exit.output for exit in exits)
    return exits


def _run_rank(rank, environment, arguments, setup, log):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["recsys-train", *arguments]
    if setup is not None:
        setup(rank)
    with patch("recsys.api.fitting.write_summary_plot"):
        main()


def before_step(step_number, action):
    """A `TrainStep.__call__` that runs `action(step)` before the step of that number, from 1."""
    take_step = TrainStep.__call__

    def call(step, *arguments):
        if step.count + 1 == step_number:
            action(step)
        return take_step(step, *arguments)

    return call


def signal_at_step(step_number, signal_number, victim, rank):
    if rank == victim:
        TrainStep.__call__ = before_step(step_number, lambda step: os.kill(os.getpid(), signal_number))


def kill_at_file_operation(number, folder, victim, rank):
    """`kill -9` just before this process's `number`-th operation on a file in `folder`."""
    seen = 0

    def count(event, arguments):
        nonlocal seen
        # Ranks that have yet to meet wait for each other until their launcher ends them.
        started = dist.is_initialized() or "WORLD_SIZE" not in os.environ
        if (
            started
            and event in ("open", "os.rename", "os.mkdir", "shutil.rmtree")
            and folder in str(arguments[0])
        ):
            seen += 1
            if seen == number:
                os.kill(os.getpid(), signal.SIGKILL)

    if rank == victim:
        sys.addaudithook(count)


def metrics(run):
    """Without the timings."""
    recorded = json.loads(Path(run, "metrics.json").read_text())
    for epoch in recorded["epochs"]:
        del epoch["samples_per_second"]
    return recorded


def weights(run):
    return load_file(Path(run, "model/weights.safetensors"))


def checkpoints(run):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def assert_identical(run, other):
    assert metrics(run) == metrics(other)
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def assert_equal_to_rounding(run, other):
    found, expected = (
        [(m["test"]["logloss"], e["train_loss"], e["valid"]["logloss"]) for e in m["epochs"]]
        for m in (metrics(run), metrics(other))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=2e-4)
