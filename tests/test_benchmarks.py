import json
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import recsys
from benchmarks import (
    daily,
    dense,
    embedding,
    id_map,
    inference,
    job,
    live,
    sharding,
    simulation,
    small_job,
    training,
)
from benchmarks.common import chart, runner, timing
from benchmarks.common.workloads import DROP_IN, MAIN, Workload
from benchmarks.retrieval import kernels as retrieval
from benchmarks.retrieval import quality, step
from tests.inference.shop import run_command
from tests.programs import find_program
from tests.retrieval.logs import events
from tests.retrieval.test_fitting import frame, prepared

CPU = torch.device("cpu")
TINY = {name: workload.capped(50, 4) for name, workload in (MAIN | DROP_IN).items()}
CONTENDERS = ["recsys", "fbgemm", "torchrec", "torchrec-triton", "pytorch"]
report = partial(runner.report, options=Namespace(device=CPU, json=None))


@pytest.fixture(autouse=True)
def _one_call_in_place_of_a_clock(monkeypatch):
    monkeypatch.setattr(timing, "wall_time", lambda call, device, warm=False: (call(0), 1.0)[1])
    monkeypatch.setattr(timing, "copy_rate", lambda device: 1.0)


@pytest.fixture
def run(tmp_path):
    def stored_rows(module, *arguments):
        module.main([*map(str, arguments), "--json", str(tmp_path / "rows.json")])
        stored = json.loads((tmp_path / "rows.json").read_text())
        assert "CPU" in stored["hardware"]
        assert torch.__version__.startswith(stored["versions"]["torch"])
        return stored["rows"]

    return stored_rows


def test_both_passes_make_one_row_with_ratios_to_our_time():
    ours, peer = ({"workload": "w", "case": "c", "contender": name} for name in ("recsys", "peer"))
    walls, profiles = [(ours, {"wall_us": 2.0}), (peer, {"wall_us": 6.0})], [(ours, {"gpu_us": 1.0})]
    assert report([*walls, *profiles, (peer, {"gpu_us": 4.0})]) == [
        ours | {"wall_us": 2, "gpu_us": 1},
        peer | {"wall_us": 6, "gpu_us": 4, "wall_ratio": 3, "gpu_ratio": 4},
    ]


def test_every_case_runs_and_an_absent_peer_is_reported(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(embedding, "PEER_MODULES", dict.fromkeys(embedding.PEER_MODULES, "not_installed"))
    rows = report(embedding.measure(TINY, list(embedding.CASES), CONTENDERS, CPU))
    assert {row["case"] for row in rows if row["contender"] == "recsys" and row["wall_us"]} == {
        *embedding.CASES
    }
    absent = [row["contender"] for row in rows if "wall_us" not in row]
    assert set(absent) == {"fbgemm", "torchrec", "torchrec-triton"}
    assert all(
        row["error"] < 1e-5 for row in rows if (row["case"], row["contender"]) == ("forward", "pytorch")
    )
    assert capsys.readouterr().out.count("absent") == len(absent)
    chart.draw(tmp_path / "chart.png", [row | {"gpu_us": 1.0} for row in rows])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_fbgemm_and_torchrec_give_our_results():
    pytest.importorskip("torchrec")
    workloads = {name: TINY[name] for name in ("kaggle", "ragged")}
    rows = report(embedding.measure(workloads, list(embedding.CASES), ["recsys", "fbgemm", "torchrec"], CPU))
    torch.distributed.destroy_process_group()
    compared = {row["case"] for row in rows if row.get("error", 1) <= 2e-3}
    assert compared == {"forward", "step", "step-fp16", "int8", "int4", "train"}


def test_a_contender_that_disagrees_is_not_timed(monkeypatch):
    def wrong(job):
        entry = embedding.pytorch(job)
        return entry._replace(result=lambda: entry.result() * 1.001)

    monkeypatch.setitem(embedding.CASES["forward"], "pytorch", wrong)
    with pytest.raises(AssertionError, match=r"pytorch differs by 0\.001 on forward"):
        list(embedding.measure({"kaggle": TINY["kaggle"]}, ["forward"], ["recsys", "pytorch"], CPU))


def test_the_floor_counts_each_distinct_row_once():
    workload = Workload((100, 100), 8, (3, 1), 10, float("inf"))
    ids, offsets, output, rows = 40 * 4, 21 * 4, 10 * 16 * 4, 2 * 8 * 4
    assert workload.floor_bytes("forward", workload.batches(CPU)[0]) == ids + offsets + output + rows


def test_raw_ids_and_caches_are_timed_on_batches_that_bring_new_ids():
    wanted = [(case, "recsys") for case in id_map.CASES]
    rows = report(id_map.measure({"small": Workload((900, 5), 4, (3, 1), 4, 0)}, wanted, CPU, 9))
    assert {row["case"]: (row["new_rows"] > 0, row["evicted_rows"] > 0) for row in rows} == {
        "rows": (True, False),
        "plain": (False, False),
        "raw": (True, False),
        "cached": (True, True),
    }


@pytest.mark.parametrize("step", [[], ["--whole-step"]])
def test_a_sharded_step_is_checked_against_a_plain_one(run, step):
    plain, sharded = run(sharding, "--device=cpu", "--workloads=kaggle", "--shardings=row", *step)
    assert (plain["sharding"], sharded["sharding"]) == ("plain", "row")
    assert sharded["error"] < 1e-5


def test_a_simulated_share_sends_what_the_planner_expects():
    workload = Workload((5000, 7000), 16, (1, 12), 64, 0)
    plan = sharding.plan_for(workload, "row", 4)
    step, traffic = simulation.share_of_a_step(workload, plan, CPU)
    assert len(traffic) == 3
    assert sum(sent for sent, _ in traffic) == pytest.approx(plan.bytes_per_step, rel=0.1)
    step(1)


def test_attention_agrees_with_its_padded_form(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    rows = run(dense, "--device=cpu", "--batch=8", "--mean=3", "--longest=9", "--fp32")
    assert [row["contender"] for row in rows] == ["recsys", "pytorch-padded"]


@pytest.mark.parametrize("name", training.MODELS)
def test_the_trainer_is_timed_on_the_tower_of_the_step_benchmark(name, tmp_path):
    model, tower = (
        training.Request.of({"model": training.MODELS[name]}).from_scratch().model,
        MAIN[name].tower,
    )
    assert ((*model.bottom_mlp, model.embedding_dim), tuple(model.top_mlp)) == (tower.bottom, tower.top)
    assert (model.cross_layers, model.cross_rank or 0) == (tower.cross_layers, tower.cross_rank)

    options = Namespace(workload=name, rows=32, device=CPU, folder=tmp_path, epochs=1, from_host=False)
    rows = report(training.measure(TINY[name], options))
    assert [(row["case"], row["rows"]) for row in rows] == [("step alone", 32), ("epoch 1", 32)]


def test_the_whole_job_runs_beside_duckdb(run, tmp_path, monkeypatch):
    def in_this_process(arguments, folder, time_process=job.time_process):
        if arguments[0] == "-c":
            return time_process(arguments, folder)
        outcome = run_command(Path(arguments[0]).stem, folder, *arguments[1:])
        assert outcome.status == 0, outcome.err
        return {"wall_s": 1.0}

    monkeypatch.setattr(job, "time_process", in_this_process)
    rows = {row["case"]: row for row in run(job, "--rows=2000", "--device=cpu", f"--scratch={tmp_path}")}
    assert [*rows] == [*job.cases("cpu")]
    assert rows["duckdb"]["times_duckdb"] == 1
    assert min(rows[name]["cache_gb"] for name in ("duckdb", "ingest")) > 0


def test_a_small_job_is_set_against_the_import_and_its_idle_rate(run, monkeypatch):
    def in_this_process(arguments, folder):
        if arguments[0] != "-c":
            assert run_command("train", folder, *arguments[1:]).status == 0
        return {"wall_s": len(arguments), "cpu_s": 1.0}

    monkeypatch.setattr(small_job, "time_process", in_this_process)
    monkeypatch.setattr(small_job, "ROWS", 300)
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", lambda *_, **__: None)
    _, idle, shared = run(small_job, "--repeats=1")
    assert idle["times_import"] == 2.5
    assert shared["of_idle_rate"] == shared["samples_per_s"] / idle["samples_per_s"]


def test_each_way_of_retraining_is_scored_on_the_next_day(run, tmp_path, monkeypatch):
    monkeypatch.setattr(recsys, "fit", partial(recsys.fit, trainer={"epochs": 1}))
    draw = partial(np.random.default_rng(0).integers, size=3000)
    log = {name: draw(size) for name, size in zip(daily.COLUMNS, (2, 50, 200, 3, 10**5), strict=True)}
    pq.write_table(pa.table(log | {"time_ms": np.arange(3000) // 1000 * 86_400_000}), tmp_path / "log")
    rows = run(daily, tmp_path / "log", "--seeds=1", "--device=cpu")
    auc = {(row["way"], row["day"]): row["auc"] for row in rows}
    assert [auc[way, "mean"] for way in daily.WAYS] == [auc[way, "1970-01-03"] for way in daily.WAYS]
    assert auc["growing", "1970-01-02"] == auc["from scratch", "1970-01-02"]
    assert len({auc[way, "mean"] for way in daily.WAYS}) == 3


def test_calls_and_requests_are_timed(run, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "ROUNDS", 1)
    (log := tmp_path / "log.csv").write_text(
        "clicked,user,price\n" + "".join(f"{n % 2},u{n % 7},{n * 37 % 101}.5\n" for n in range(100))
    )
    model = recsys.fit(
        log, label="clicked", trainer={"epochs": 1}, output_dir=tmp_path / "run", verbose=False
    )
    flags = ["--device=cpu", "--context=user", "--rows=5", "--repeats=2", "--http"]
    assert [(row["workload"], row["case"]) for row in run(inference, model.path, "--input", log, *flags)] == [
        ("one row", "call"),
        ("one row", "HTTP, clients: 1"),
        ("one row", "HTTP, clients: 32"),
        ("5 rows", "call"),
        ("5 rows", "HTTP, clients: 1"),
    ]


def test_sasrec_s_peer_is_the_same_model(run, tmp_path):
    events().rename(columns={"at": "position"}).to_parquet(log := tmp_path / "log.parquet")
    rows = run(step, log, "--device", "cpu", "--peers", "pytorch")
    assert [row["contender"] for row in rows] == ["recsys", "pytorch"]


def test_a_peer_s_lists_are_scored_on_the_held_out_events():
    log = prepared(frame("ua ub uc va vc vb"), time="at", split="last").encoder.events
    lists = torch.tensor(log.items[log.splits == 0]).repeat(10, 1).T.numpy()  # No target is in these.
    lists[0, 2] = log.items[2]
    assert quality.score(log, 2, lists) == {"recall": 0.5, "ndcg": 0.25}


def test_retrieval_agrees_with_its_peers(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(retrieval, "product_rate", lambda device: 1.0)
    rows = run(retrieval, "--device", "cpu", "--softmax", "9x70x8", "--top-k", "5x300x8", "--k", 4)
    assert [row["contender"] for row in rows] == [
        "recsys",
        "torch.compile",
        "recsys",
        "pytorch",
        "pytorch-bf16",
        "recsys-int8",
    ]
    assert (rows[0]["floor_us"], rows[3]["same_items"]) == (3 * 2 * 9 * 70 * 8, 1)
    monkeypatch.setattr(
        retrieval, "top_k", lambda queries, items, k: recsys.layers.top_k(queries, items[1:], k)
    )
    with pytest.raises(SystemExit, match="of the items"):
        run(retrieval, "--device", "cpu", "--softmax", "--top-k", "5x300x8", "--k", 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_killing_the_server_and_its_store_under_writes_loses_nothing(monkeypatch):
    monkeypatch.setattr("recsys.api.fitting.write_summary_plot", lambda *_, **__: None)
    sizes = "--rows 2000 --users 50 --items 500 --kills 2 --workers 1 --cases crashes"
    for row in live.main([*sizes.split(), "--valkey", find_program("valkey-server")]):
        assert (row["lost"], row["twice"], row["full_disk"]) == (0, 0, 503)
        assert row["batches"] > 3 * 4 * live.CLIENTS
        assert row["error"] < 1e-5
