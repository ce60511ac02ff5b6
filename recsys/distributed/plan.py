"""Where each table of a collection lives."""

from dataclasses import dataclass, replace

import torch

from recsys.devices import format_bytes
from recsys.distributed import costs
from recsys.distributed.placement import Placement, Shard


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan_sharding`. It prints as a table."""

    _placements: tuple[Placement, ...]
    _workload: costs.Workload

    @property
    def world_size(self) -> int:
        return self._placements[0].world_size

    @property
    def shardings(self) -> dict[str, str]:
        """Each table's sharding, by name."""
        return {placement.spec.name: placement.sharding for placement in self._placements}

    @property
    def memory(self) -> list[int]:
        """Bytes of weights and optimizer state on each rank."""
        per_table = [costs.memory(placement, self._workload).tolist() for placement in self._placements]
        return [sum(per_rank) for per_rank in zip(*per_table, strict=True)]

    @property
    def bytes_per_step(self) -> float:
        """What a rank sends to others for the tables in a training step, averaged over ranks."""
        return sum(costs.traffic(placement, self._workload) for placement in self._placements)

    def shard(self, name: str, rank: int) -> Shard:
        """The block of the table `name` that `rank` holds."""
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank {rank} is outside the range [0, {self.world_size})")
        for placement in self._placements:
            if placement.spec.name == name:
                return placement.shard(rank)
        raise KeyError(f"there is no table {name!r}; the tables are {tuple(self.shardings)}")

    def _for_dtype(self, dtype: torch.dtype) -> "Plan":
        return Plan(self._placements, replace(self._workload, dtype=dtype))

    def __repr__(self) -> str:
        lines = [("table", "sharding", "rank", "rows", "dim", "largest shard", "sent per step")]
        lines += [
            (
                placement.spec.name,
                placement.sharding,
                str(placement.owner) if placement.sharding == "table" else "all",
                f"{placement.spec.num_embeddings:,}",
                str(placement.spec.embedding_dim),
                format_bytes(costs.memory(placement, self._workload).max()),
                format_bytes(costs.traffic(placement, self._workload)),
            )
            for placement in self._placements
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligns = "<<>>>>>"
        table = [
            "  ".join(
                f"{cell:{align}{width}}" for cell, align, width in zip(line, aligns, widths, strict=True)
            )
            for line in lines
        ]
        memory = self.memory
        summary = (
            f"World size {self.world_size}: a rank holds {format_bytes(min(memory))} to "
            f"{format_bytes(max(memory))}, and sends {format_bytes(self.bytes_per_step)} in a step of "
            f"{self._workload.batch_size:,} examples."
        )
        return "\n".join([*table, summary])
