"""The processes of a run, and how they come to agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")

# Ranks wait while one of them encodes a dataset or writes the model. A dead peer is noticed at once anyway.
PATIENCE = timedelta(days=1)


class PeerError(RuntimeError):
    """Another rank has failed. The message is that rank's."""


@dataclass(frozen=True)
class World:
    """By default one process, for which nothing here costs anything. All ranks must make the same calls.

    Attributes:
        group: Carries messages between hosts, so that none of them waits for a GPU. None outside torchrun.
    """

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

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

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `values`, which are on the CPU."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values, group=self.group)
        return values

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


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join_world(device: torch.device, *, shared: bool) -> World:
    """Meet the other processes, if a launcher started this one. `shared`: some use the same GPU."""
    if not dist.is_available() or not (dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys()):
        return ALONE
    if not dist.is_initialized():
        # NCCL refuses two ranks on one GPU.
        dist.init_process_group("nccl" if device.type == "cuda" and not shared else "gloo")
    return _joined_world()


def leave_world(*, cleanly: bool) -> None:
    """After a failure NCCL is left as it is, since closing it would wait for ranks that may never come."""
    if dist.is_available() and dist.is_initialized() and (cleanly or dist.get_backend() == "gloo"):
        _joined_world.cache_clear()
        dist.destroy_process_group()


@cache  # The jobs of a sweep share their groups.
def _joined_world() -> World:
    group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
    return World(dist.get_rank(), dist.get_world_size(), group)
