from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

CPU = torch.device("cpu")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    for module in ("chart", "report", "runner", "timing", "workloads"):
        import_module(f"bench.{module}")
    bench = import_module("bench")
    monkeypatch.setattr(bench.timing, "wall_time", lambda call, device: (call(0), 1.0)[1])
    monkeypatch.setattr(
        bench.runner, "PEER_MODULES", dict.fromkeys(bench.runner.PEER_MODULES, "not_installed")
    )
    return bench


def test_every_case_runs_and_an_absent_peer_is_reported(bench, tmp_path):
    workloads = {
        name: known.capped(50, 4) for name, known in (bench.workloads.MAIN | bench.workloads.DROP_IN).items()
    }
    contenders = ["recsys", "fbgemm", "torchrec", "torchrec-triton", "pytorch"]
    rows = list(bench.runner.measure(workloads, list(bench.runner.CASES), contenders, CPU))
    assert {row.case for row in rows if row.contender == "recsys" and row.wall_us} == set(bench.runner.CASES)
    assert {row.contender for row in rows if row.absent} == {"fbgemm", "torchrec", "torchrec-triton"}
    assert all(row.error < 1e-5 for row in rows if (row.case, row.contender) == ("forward", "pytorch"))
    assert bench.report.table(rows).count("absent") == sum(row.absent for row in rows)
    bench.chart.draw(tmp_path / "chart.png", [replace(row, gpu_us=1.0) for row in rows])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_contender_that_disagrees_is_not_timed(bench, monkeypatch):
    def wrong(job):
        entry = bench.lookups.pytorch(job)
        return entry._replace(result=lambda: entry.result() * 1.001)

    monkeypatch.setitem(bench.runner.CASES["forward"], "pytorch", wrong)
    workloads = {"kaggle": bench.workloads.MAIN["kaggle"].capped(50, 4)}
    with pytest.raises(AssertionError, match=r"pytorch differs by 0\.001 on kaggle forward"):
        list(bench.runner.measure(workloads, ["forward"], ["recsys", "pytorch"], CPU))


def test_the_floor_counts_each_distinct_row_once(bench):
    workload = bench.workloads.Workload((100, 100), 8, (3, 1), 10, float("inf"))
    ids, offsets, output, rows = 40 * 4, 21 * 4, 10 * 16 * 4, 2 * 8 * 4
    assert workload.floor_bytes("forward", workload.batches(CPU)[0]) == ids + offsets + output + rows


def test_a_simulated_share_sends_what_the_planner_expects(bench):
    import_module("bench.simulation")
    workload = bench.workloads.Workload((5000, 7000), 16, (1, 12), 64, 0)
    plan = bench.sharding.plan_for(workload, "row", 4)
    step, traffic = bench.simulation.share_of_a_step(workload, plan, CPU)
    assert len(traffic) == 3
    assert sum(sent for sent, _ in traffic) == pytest.approx(plan.bytes_per_step, rel=0.1)
    step(1)


def test_raw_ids_and_caches_are_timed_on_batches_that_bring_new_ids(bench, monkeypatch):
    script = import_module("benchmark_tables")
    monkeypatch.setattr(bench.timing, "wall_time", lambda call, device, warm: (call(0), 1.0)[1])
    wanted = [(case, "recsys") for case in script.CASES]
    rows = script.measure({"small": bench.workloads.Workload((900, 5), 4, (3, 1), 4, 0)}, wanted, CPU, 9)
    moved = {row.case: (row.new_rows > 0, row.evicted_rows > 0) for row in rows}
    assert moved == {
        "rows": (True, False),
        "plain": (False, False),
        "raw": (True, False),
        "cached": (True, True),
    }
