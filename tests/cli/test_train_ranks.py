import math
import os
import random
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from recsys.api import starting
from recsys.training.checkpoint import blocks
from recsys.training.step import TrainStep
from tests.cli.training_processes import (
    TIMEOUT,
    TINY,
    assert_equal_to_rounding,
    assert_identical,
    before_step,
    checkpoints,
    finish_on_ranks,
    kill_at_file_operation,
    metrics,
    run_ranks,
    signal_at_step,
)

ROOT = Path(__file__).parents[2]
MIXED = tuple(
    f"+tables.per_table.C{number}.sharding={sharding}"
    for number, sharding in enumerate(["row", "column", "table", "replicated", "interleaved"] * 3, 1)
)
ONE_EPOCH = (*TINY, "trainer.epochs=1")


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cut_into_small_files(rank):
    blocks.FILE_BYTES = 2000


@pytest.mark.parametrize(
    "settings",
    [
        ("tables.scale_grad_by_freq=true",),
        ("optimizer=adam", "trainer.accumulation_steps=2", "trainer.max_grad_norm=0.1"),
    ],
    ids=["rowwise_adagrad", "adam"],
)
def test_two_ranks_train_as_one_and_resume_on_one_and_on_three(command, settings):
    assert command(*ONE_EPOCH, *settings, "output_dir=one").status == 0
    saving = (*MIXED, "checkpoint.every_steps=4", "checkpoint.keep=9", "output_dir=two")
    first, second = finish_on_ranks(2, *ONE_EPOCH, *settings, *saving, setup=cut_into_small_files)
    assert "2 ranks" in first.output
    assert "Epoch" not in second.output
    assert_equal_to_rounding("two", "one")

    resume = "resume=two/checkpoints/step-00000004"
    assert command(resume, "output_dir=on_one").status == 0
    assert_equal_to_rounding("on_one", "one")
    finish_on_ranks(3, resume, "tables.sharding=interleaved", "output_dir=on_three")
    assert_equal_to_rounding("on_three", "one")


def test_a_signal_to_one_of_three_ranks_saves_and_the_run_resumes_exactly():
    settings = (*ONE_EPOCH, *MIXED, "tables.dtype=bfloat16")
    finish_on_ranks(3, *settings, "output_dir=whole")
    exits = run_ranks(3, *settings, "output_dir=run", setup=partial(signal_at_step, 5, signal.SIGTERM, 2))
    assert [exit.status for exit in exits] == [143] * 3
    assert checkpoints("run") == ["step-00000005"]
    finish_on_ranks(3, "resume=run")
    assert_identical("run", "whole")


@pytest.mark.parametrize(("size", "kills"), [(1, 4), (2, 2)])
def test_kills_at_random_moments_change_nothing(size, kills):
    settings = (*TINY, "checkpoint.every_steps=3", "checkpoint.keep=1")
    finish_on_ranks(size, *settings, "output_dir=whole")
    job, draws = (*settings, "output_dir=killed", "resume=killed"), random.Random(0)
    for attempt in range(kills):
        victim = attempt % size
        moment = draws.randint(1, 3 if victim else 120)
        exits = run_ranks(size, *job, setup=partial(kill_at_file_operation, moment, "killed", victim))
        assert exits[victim].status == -signal.SIGKILL, exits
    last, *_ = finish_on_ranks(size, *job)
    assert "killed/checkpoints/step-" in last.output
    assert_identical("killed", "whole")
    assert checkpoints("killed") == checkpoints("whole")


def be_late_and_evaluate_in_pairs(rank):
    sys.modules["recsys.api.building"].MIN_EVALUATION_BATCH_SIZE = 1
    # One rank has more rows than this and the other has not, and both must count theirs in the histogram.
    sys.modules["recsys.metrics.pooled"].EXACT_ROWS = 2
    time.sleep(2 * rank)


def test_a_late_rank_shares_one_folder_and_five_rows_count_as_five(command):
    settings = (*ONE_EPOCH, "dataset.synthetic_rows=20", "trainer.batch_size=2")
    fractions = ("dataset.valid_fraction=0.25", "dataset.test_fraction=0.25")
    finish_on_ranks(2, *settings, *fractions, setup=be_late_and_evaluate_in_pairs)
    (run,) = Path("outputs").iterdir()
    assert metrics(run)["valid"]["rows"] == metrics(run)["test"]["rows"] == 5
    assert command(*settings, *fractions, "output_dir=one").status == 0
    assert_equal_to_rounding(run, "one")
    for split in ("valid", "test"):
        assert metrics(run)[split] == pytest.approx(metrics("one")[split], abs=1e-5)


def spoil_batch(spoil, rank):
    prefetch = TrainStep.prefetch

    def call(step, batches):
        if rank == 1 and step.count == 1:  # These are the next step's.
            spoil(batches[0][0])
        return prefetch(step, batches)

    TrainStep.prefetch = call


def bad_id(batch):
    # Through NumPy, or the batches that share this one's buffer would count as changed since their prefetch.
    batch.sparse.values.numpy()[0] = 10**6


def bad_number(batch):
    batch.dense.numpy()[0] = math.nan


def fill_the_disk(rank):
    def limit(step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    if rank == 1:
        TrainStep.__call__ = before_step(3, limit)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (partial(spoil_batch, bad_id), "id 1000000 is outside"),
        (partial(spoil_batch, bad_number), "training diverged"),
        (fill_the_disk, "cannot write the checkpoint run/checkpoints/step-00000004: File too large"),
    ],
    ids=["id", "loss", "disk"],
)
def test_a_fault_on_one_rank_ends_all_with_its_message(setup, message):
    for exit in run_ranks(2, *TINY, "checkpoint.every_steps=2", "output_dir=run", setup=setup):
        assert exit.status == 1
        assert message in exit.output
    assert checkpoints("run") == ["step-00000002"]


def find_other_rows(rank):
    prepare = starting.prepare
    starting.prepare = lambda config, **_: prepare(replace(config, synthetic_rows=300 + rank))


def test_ranks_with_different_rows_are_refused():
    for exit in run_ranks(2, *TINY, setup=find_other_rows):
        assert exit.status == 1
        assert "rank 1 has other ones" in exit.output
    assert not list(Path().iterdir())


@pytest.mark.skipif("RECSYS_TEST_DATA" not in os.environ, reason="RECSYS_TEST_DATA names no real data")
def test_real_clicks_give_the_same_log_loss_on_one_and_two_ranks(command):
    folder = Path(os.environ["RECSYS_TEST_DATA"], "criteo")
    files = (f"dataset.path='{folder}/train.tsv.gz'", f"dataset.test_path='{folder}/test.tsv.gz'")
    settings = (*files, "device=cpu", "trainer.epochs=1")
    assert command(*settings, "output_dir=one").status == 0
    finish_on_ranks(2, *settings, "output_dir=two")
    one, two = metrics("one")["test"], metrics("two")["test"]
    assert two["rows"] == 3999
    assert two["logloss"] == pytest.approx(one["logloss"], abs=0.002)


def torchrun(size, *arguments):
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launcher = (f"--nproc-per-node={size}", *rendezvous)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *launcher, ROOT / "scripts/train.py", *arguments],
        env=os.environ | loopback | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=2 * TIMEOUT)
        finally:
            process.terminate()  # Not a kill, which would leave its workers running.
    assert process.returncode == 0, output
    return output


def train_on_two_ranks(device):
    """Returns the arguments that resume from the middle of that run."""
    saving = ("checkpoint.every_steps=8", "output_dir=two")
    assert "2 ranks" in torchrun(2, *ONE_EPOCH, *MIXED, f"device={device}", *saving)
    return "resume=two/checkpoints/step-00000008", "output_dir=one"


def test_torchrun_starts_the_script_with_no_other_change(command):
    assert command(*train_on_two_ranks("cpu")).status == 0
    assert_equal_to_rounding("two", "one")


def test_two_ranks_share_a_gpu_over_gloo_and_one_resumes_over_nccl(gpu):
    torchrun(1, *train_on_two_ranks("cuda:0"), "trainer.cuda_graph=true")
    one, two = metrics("one"), metrics("two")
    assert two["backend"] == "triton"
    assert two["test"]["rows"] == 48
    # The tower runs in bf16 here, and each rank rounds its own part of a gradient.
    assert two["test"]["logloss"] == pytest.approx(one["test"]["logloss"], abs=0.005)
