from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recsys.training import world


@pytest.mark.parametrize(("other", "backend"), [("GPU-b", "nccl"), ("GPU-a", "gloo")])
def test_ranks_use_nccl_unless_they_share_a_gpu(monkeypatch, other, backend):
    store = dist.HashStore()
    monkeypatch.delenv("TORCHELASTIC_RESTART_COUNT", raising=False)
    monkeypatch.setattr(world, "_group_numbers", iter([0]))
    dist.PrefixStore("recsys/None/0", store).set("device/0", other)
    monkeypatch.setattr(world, "_rendezvous", lambda: (store, 1, 2))
    monkeypatch.setattr(world, "identify", lambda device: "GPU-a")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    with mock.patch.object(dist, "init_process_group") as initialize:
        world._init_process_group(torch.device("cuda:1"))
    assert initialize.call_args.args == (backend,)
