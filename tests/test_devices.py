import os
import threading

import pytest
import torch

from recsys import devices, host


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "800000 100000"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (
            "2:memory:/docker/a\n1:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
    ],
)
def test_the_cores_are_those_of_the_affinity_and_the_quota(own, files, cores, tmp_path, monkeypatch):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert host.available_cores() == cores
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host.available_cores() == max(cores // 2, 1)
    assert host.available_cores(sharers=1) == cores


@pytest.fixture
def four_cores(monkeypatch):
    """And torch's own choice of threads for them, with nothing in the environment."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(torch, "get_num_interop_threads", lambda: 4)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("quota", "before", "variable", "within"),
    [(2, 4, None, 2), (8, 4, None, 4), (2, 3, None, 3), (2, 1, None, 1), (2, 4, "OMP_NUM_THREADS", 4)],
)
def test_threads_fit_the_quota_unless_the_user_chose(
    four_cores, monkeypatch, quota, before, variable, within
):
    monkeypatch.setattr(host, "_cpu_quotas", lambda: [quota])
    torch.set_num_threads(before)
    if variable:
        monkeypatch.setenv(variable, str(before))
    with devices.threads_that_fit():
        assert torch.get_num_threads() == within
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("threads", "policy", "teams"), [(4, None, 1), (2, None, 4), (1, None, 0), (4, "ACTIVE", 0)]
)
def test_idle_teams_outnumber_the_cores_only_within_the_block(
    four_cores, monkeypatch, threads, policy, teams
):
    def idle_teams():
        return sum(thread.name.startswith("recsys-idle") for thread in threading.enumerate())

    torch.set_num_threads(threads)
    if policy:
        monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    with devices.without_spinning():
        assert idle_teams() == teams
    assert idle_teams() == 0
