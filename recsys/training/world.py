"""The processes of a run, and how they come to agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from recsys.devices import identify
from recsys.errors import UserError
from recsys.training.heartbeat import heartbeat, peer_timeout

Value = TypeVar("Value")

# Ranks wait while one of them encodes a dataset or writes the model. The heartbeat notices a silent one.
COLLECTIVE_TIMEOUT = timedelta(days=1)
_group_numbers = count()


class PeerError(UserError, RuntimeError):
    """Another rank has failed. The message is that rank's."""


@dataclass(frozen=True)
class World:
    """By default one process, for which nothing here costs anything. All ranks must make the same calls.

    Attributes:
        group: Carries messages between hosts, so that none of them waits for a GPU. None outside torchrun.
        data_group: Likewise for rows, which another thread sends.
    """

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None
    data_group: "dist.ProcessGroup | None" = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def can_be_captured(self) -> bool:
        """Whether a CUDA graph can hold a step's collectives. Those of gloo pass through the host."""
        return self.group is None or "nccl" in dist.get_backend_config()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, in the order of ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def largest(self, *numbers: int) -> list[int]:
        """For each of `numbers`, the largest that any rank gave."""
        if self.size == 1:
            return list(numbers)
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, group=self.group)
        return message.tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all. It must hold no collective."""
        try:
            yield
        except Exception as error:
            self.gather(str(error) or type(error).__name__)
            raise
        for rank, message in enumerate(self.gather("")):
            if message:
                raise PeerError(f"rank {rank}: {message}")

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0, and give every rank its result or its failure."""
        result: Any = None
        with self.together():
            if self.is_first:
                result = work()
        return self.gather(result)[0]


ALONE = World()


@contextmanager
def joined_world(device: torch.device) -> Iterator[World]:
    """Meet the other processes, if a launcher started this one. A group that the caller has made stays."""
    if not dist.is_available() or not (dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys()):
        yield ALONE
        return
    owns_group, timeout = not dist.is_initialized(), peer_timeout()
    if owns_group:
        _init_process_group(device)
    groups: list[Any] = [dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) for _ in range(3)]
    world = World(dist.get_rank(), dist.get_world_size(), groups[0], groups[2])

    def close() -> None:
        for group in [None] if owns_group else groups:
            dist.destroy_process_group(group)

    try:
        with heartbeat(groups[1], timeout) if world.size > 1 else nullcontext():
            yield world
    except BaseException:
        # Closing NCCL would wait for ranks that may never come.
        if not owns_group or dist.get_backend() == "gloo":
            close()
        raise
    close()


def _init_process_group(device: torch.device) -> None:
    shared, rank, size = _rendezvous()
    # The launcher's store outlives a run, and a restarted process.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    store = dist.PrefixStore(f"recsys/{restarts}/{next(_group_numbers)}", shared)
    store.set(f"device/{rank}", identify(device))
    # NCCL refuses two ranks on one GPU.
    is_apart = len({store.get(f"device/{other}") for other in range(size)}) == size
    backend = "nccl" if device.type == "cuda" and is_apart and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


@cache  # Where rank 0 serves the store, it must do so from one run to the next.
def _rendezvous() -> tuple["dist.Store", int, int]:
    return next(dist.rendezvous("env://"))
