import gc
from unittest import mock

import pytest
import torch

from recsys.cuda_graphs import GraphPool


@pytest.mark.parametrize("waits", [False, True])
def test_a_replay_reads_its_inputs_anew(gpu, waits):
    values, stream = torch.ones(1, device=gpu), torch.cuda.Stream()
    assert (values * 2).item() == 2
    with torch.cuda.stream(stream):
        graph = GraphPool(stream if waits else None).capture(lambda: values * 2)
    torch.cuda.synchronize()
    values.fill_(4)
    assert graph.replay().item() == 8


def test_a_graph_that_becomes_garbage_does_not_end_the_capture_of_another(gpu):
    stream = torch.cuda.Stream()
    held = [GraphPool(stream).capture(lambda: torch.zeros(1, device=gpu))]

    def make_garbage():
        garbage = [held.pop()]
        garbage.append(garbage)
        del garbage
        held.extend([] for _ in range(5 * gc.get_threshold()[0]))  # Enough to set off the collector.
        return torch.ones(1, device=gpu)

    graph = GraphPool(stream).capture(make_garbage)
    assert gc.isenabled()
    gc.collect()
    assert graph.replay().item() == 1


def test_work_that_fails_ends_its_capture_and_lets_the_collector_run_again():
    with mock.patch.object(torch, "cuda") as cuda, pytest.raises(KeyError, match="False"):
        GraphPool().capture(lambda: {}[gc.isenabled()])
    cuda.CUDAGraph.return_value.capture_end.assert_called_once()
    assert gc.isenabled()
