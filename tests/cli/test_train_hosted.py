import random
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recsys
from recsys.api import building
from recsys.models import load_model
from tests.cli.training_processes import (
    TINY,
    assert_equal_to_rounding,
    assert_identical,
    finish_on_ranks,
    run_ranks,
    signal_at_step,
)

SMALL = (
    *TINY[2:],
    "dataset=custom",
    "dataset.path=rows.csv",
    "dataset.label=clicked",
    "dataset.raw=[user]",
    "dataset.hash_rows=60",
    "trainer.batch_size=16",
    "trainer.epochs=1",
)


@pytest.fixture(autouse=True)
def _rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(0)
    lines = [f"{draw.randrange(2)},u{draw.randrange(120)},i{draw.randrange(120)}\n" for _ in range(400)]
    Path("rows.csv").write_text("clicked,user,item\n" + "".join(lines))


def test_raw_ids_and_caches_give_one_result_through_a_kill_and_on_any_ranks(command):
    assert command(*SMALL, "output_dir=plain").status == 0
    settings = (*SMALL, "tables.cache_fraction=0.1", "checkpoint.every_steps=5", "output_dir=run")
    (killed,) = run_ranks(1, *settings, setup=partial(signal_at_step, 13, signal.SIGKILL, 0))
    assert killed.status == -signal.SIGKILL
    for size, sharding in ((2, "auto"), (3, "interleaved")):
        settings = (f"tables.sharding={sharding}", f"output_dir={sharding}")
        finish_on_ranks(size, "resume=run/checkpoints/step-00000010", *settings)
        assert_equal_to_rounding(sharding, "plain")
    assert re.search(r"behind a cache of so many rows: item \(\d+\), user \(", command("resume=run").out)
    assert_identical("run", "plain")
    assert load_model("run/model").tables.counters("user")["evictions"] > 0


def test_the_trainer_caches_what_its_share_of_the_gpu_cannot_hold(gpu, monkeypatch, capsys):
    draw = random.Random(0)
    rows = {name: [f"id{draw.randrange(20_000)}" for _ in range(40_000)] for name in "ab"}
    rows["clicked"] = [draw.randrange(2) for _ in range(40_000)]
    settings = {
        "dataset": {"encoding": "hash", "hash_rows": 1_000_000},
        "model": {"embedding_dim": 16, "bottom_mlp": [8], "top_mlp": [16]},
        "optimizer": "adam",
        "trainer": {"epochs": 2, "batch_size": 512, "cuda_graph": True, "accumulation_steps": 2},
    }
    expected = recsys.fit(rows, "clicked", output_dir="plain", **settings).predict(rows)
    memory = building.device_memory
    monkeypatch.setattr(
        building, "device_memory", lambda on, *rest: memory(on, *rest) if on.type == "cpu" else 4e6
    )
    recsys.fit(rows, "clicked", output_dir="cached", **settings)
    assert capsys.readouterr().out.count("behind a cache") == 1
    assert_identical("cached", "plain")
    monkeypatch.setattr(
        "recsys.models.stored.device_memory", lambda on: memory(on) if on.type == "cpu" else 2e7
    )
    predictor = recsys.load("cached")
    assert predictor.model.tables.table("a").is_cpu
    assert (predictor.predict(rows) == expected).all()
    recsys.fit(resume="cached", trainer={"epochs": 3})


def cap_gpu_memory(size, rank):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def test_tables_of_twice_a_real_cap_reach_the_weights_of_a_run_with_none(gpu):
    """Two tables have rows of 1 kB, and more of them occur than fit under the cap."""
    rows, draw = 2**20, np.random.default_rng(0)
    columns = {name: draw.integers(2**40, size=rows) for name in "ab"}
    pq.write_table(pa.table(columns | {"clicked": draw.integers(2, size=rows)}), "rows.parquet")
    settings = (
        *("dataset=custom", "dataset.path=rows.parquet", "dataset.label=clicked", "dataset.encoding=hash"),
        *(f"dataset.hash_rows={rows}", "model.embedding_dim=256", "model.top_mlp=[16]"),
        *("trainer.batch_size=2048", "trainer.epochs=1"),
    )
    finish_on_ranks(1, *settings, "output_dir=plain")
    (capped,) = finish_on_ranks(1, *settings, "output_dir=capped", setup=partial(cap_gpu_memory, 2**30))
    assert "behind a cache" in capped.output
    assert_identical("capped", "plain")
