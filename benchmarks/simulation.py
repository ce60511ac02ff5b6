"""Project a sharded step on many ranks from one rank's share of it, which is timed on one device.

The other ranks' messages are prepared beforehand.
"""

import gc
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks import sharding
from benchmarks.common import runner, timing
from benchmarks.common.runner import Options, Result, Row
from benchmarks.common.timing import Call
from benchmarks.common.workloads import Workload
from recsys import JaggedBatch
from recsys.distributed import Plan, costs
from recsys.distributed.ranks import Ranks

BATCHES = 2  # for each rank, used in turn


class Network(NamedTuple):
    bytes_per_us: float  # in each direction, for one GPU
    latency_us: float  # of a collective


# Assumed, not measured: 80% of an H100's 450 GB/s of NVLink, and of one 400 Gb/s adapter for each GPU.
NETWORKS = {"nvlink": Network(360e3, 15), "infiniband": Network(40e3, 40)}


class ThreadRanks(Ranks):
    """Threads stand in for ranks, and run one at a time.

    Attributes:
        traffic: For each collective, the bytes that went to other ranks, and those that came from them.
    """

    def __init__(self, rank: int, barrier: threading.Barrier, board: list[Any], turn: threading.Lock) -> None:
        self.rank, self.size = rank, barrier.parties
        self._barrier, self._board, self.turn = barrier, board, turn
        self.traffic: list[tuple[float, float]] = []
        self.alone = True  # while it is built or timed, no other thread answers
        self.prepared: Tensor | None = None  # the ids that arrive next
        self._vectors: dict[torch.dtype, Tensor] = {}

    @classmethod
    def team(cls, size: int) -> list["ThreadRanks"]:
        shared = (threading.Barrier(size, timeout=300), [None] * size, threading.Lock())
        return [cls(rank, *shared) for rank in range(size)]

    def run(self, work: Any, *arguments: Any) -> Any:
        """Call this in a thread for each of the team."""
        self.alone = False
        try:
            with self.turn:
                return work(*arguments)
        except BaseException:
            self._barrier.abort()
            raise
        finally:
            self.alone = True

    def _share(self, value: Any) -> list[Any]:
        self._board[self.rank] = value
        self.turn.release()
        try:
            self._barrier.wait()
            values = list(self._board)
            self._barrier.wait()
        finally:
            self.turn.acquire()
        return values

    def gather_numbers(self, numbers: Sequence[int], device: torch.device) -> list[list[int]]:
        return [list(numbers)] * self.size if self.alone else self._share(list(numbers))

    def all_to_all(
        self, message: Tensor, sent: Sequence[int], received: Sequence[int], into: Tensor | None = None
    ) -> Tensor:
        assert into is None, "only a prefetch gives one"
        size = message.element_size()
        self.traffic.append(
            ((sum(sent) - sent[self.rank]) * size, (sum(received) - received[self.rank]) * size)
        )
        if not self.alone:
            pieces = [parts[self.rank] for parts in self._share(message.clone().split(list(sent)))]
            assert list(map(len, pieces)) == list(received)
            return torch.cat(pieces)
        if not message.is_floating_point():
            assert self.prepared is not None
            return self.prepared
        if len(self._vectors.setdefault(message.dtype, message[:0])) < sum(received):
            self._vectors[message.dtype] = message.new_empty(sum(received)).normal_()
        return self._vectors[message.dtype][: sum(received)]

    def sum_(self, tensor: Tensor) -> Tensor:
        self.traffic.append((2 * (self.size - 1) / self.size * tensor.nbytes,) * 2)  # as a ring sends it
        return tensor if self.alone else tensor.copy_(torch.stack(self._share(tensor.clone())).sum(0))


def layer_on(ranks: ThreadRanks, workload: Workload, plan: Plan, device: Any, **options: Any) -> Any:
    with mock.patch.object(Ranks, "of", return_value=ranks):
        return sharding.tables_for(workload, sharding.AUTO, device, plan=plan, **options)


def share_of_a_step(
    workload: Workload, plan: Plan, device: torch.device, **options: Any
) -> tuple[Call, list[tuple[float, float]]]:
    """The step of the rank that the planner takes for the busiest, and its traffic in an eager one."""
    work = sum(costs.work(placement, plan._workload) for placement in plan._placements)
    busiest, team = int(torch.as_tensor(work).argmax()), ThreadRanks.team(plan.world_size)
    timed = team[busiest]
    layers = [
        layer_on(ranks, workload, plan, device if ranks is timed else "meta", **options) for ranks in team
    ]
    batches = [workload.batches(device, seed=ranks.rank, count=BATCHES) for ranks in team]

    def send_ids(layer: Any, local_batches: list[JaggedBatch]) -> list[Tensor]:
        tables, weights = layer._tables, layer._weights()
        inputs = [
            tables.input_of(layer, weights, (batch,))._replace(device=device) for batch in local_batches
        ]
        # The first round settles the capacities.
        return [tables.router.route(input).received.words for input in inputs * 2][BATCHES:]

    with ThreadPoolExecutor(len(team)) as pool:
        arriving = list(pool.map(ThreadRanks.run, team, [send_ids] * len(team), layers, batches))[busiest]
    gradient = workload.output_gradient(device)
    lookup = sharding.lookup_step(workload, layers[busiest], batches[busiest], gradient, prefetch=False)

    def step(index: int) -> None:
        timed.prepared, timed.traffic = arriving[index % BATCHES], []
        lookup(index)

    step(0)
    return step, timed.traffic


def _project(workload: Workload, kind: str, ranks: int, options: Options) -> Row:
    workload = replace(workload, batch_size=max(options.batch_size // ranks, 1))
    plan = sharding.plan_for(workload, kind, ranks)
    step, traffic = share_of_a_step(workload, plan, options.device, message_dtype=options.message_dtype)
    row = {"sent_mb": sum(sent for sent, _ in traffic) / 1e6, "planned_mean_mb": plan.bytes_per_step / 1e6}
    if options.device.type == "cuda":
        row |= timing.measure(step, options.device, profiled=True, apart="nccl")
        for name, network in NETWORKS.items():
            # No collective overlaps another.
            in_transit = sum(network.latency_us + max(sizes) / network.bytes_per_us for sizes in traffic)
            row[f"projected_{name}_us"] = row["gpu_us"] + in_transit
    return row


def measure(workloads: dict[str, Workload], options: Options) -> Iterator[Result]:
    for ranks, name, kind in product(options.ranks, workloads, options.shardings):
        case = {"workload": name, "sharding": kind, "ranks": ranks}
        yield case, _project(workloads[name], kind, ranks, options)
        gc.collect()


def main(arguments: list[str] | None = None) -> None:
    parser = runner.Parser(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--batch-size", type=int, default=65536, help="over all ranks")
    options, workloads, note = sharding.parse(parser, arguments)
    note = note and "The tables are scaled down."
    runner.report(measure(workloads, options), options, note)


if __name__ == "__main__":
    main()
