"""The capacity of the message of ids, on which all ranks agree. It follows from the calls made so far."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import recsys.kernels.sharding.messages as m
from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import MOST_IDS
from recsys.layers.sharded.routes import Routes

Headers = Sequence[Sequence[int]]  # by word, then by rank
# Capacity is given up when the largest batch has this many times fewer ids than the one it was made for.
SHRINKAGE = 4


class Capacities:
    """By default a message holds only its headers.

    Args:
        batch_sizes: Of each rank.
        limits: For each rank, the most that another may send it of each of the header's counts.
        weighted: 1 if a rank has per-sample weights, and 2 if they need a gradient.
        most_ids: In one rank's batch.

    Attributes:
        sizes: The words that go to each rank, and those that come from each.
    """

    def __init__(
        self,
        routes: Routes,
        batch_sizes: Sequence[int] = (),
        limits: Sequence[Sequence[int]] = (),
        weighted: int = 0,
        most_ids: int = 0,
    ) -> None:
        self._routes, self.weighted, self.most_ids = routes, weighted, most_ids
        self.batch_sizes = batch_sizes or [0] * routes.ranks
        self.limits = limits or [[0] * m.COUNTS] * routes.ranks
        sent, outgoing = self._frame([(routes.rank, other) for other in range(routes.ranks)])
        received, incoming = self._frame([(other, routes.rank) for other in range(routes.ranks)])
        self.sizes, self._frames = (sent, received), [outgoing, incoming]
        self._on: dict[torch.device, tuple[Tensor, ...]] = {}

    def _frame(self, pairs: Sequence[tuple[int, int]]) -> tuple[list[int], list[list[int]]]:
        """The size of the part from each sender to each server, and its row of the frame."""
        sizes, rows, end, units = [], [], 0, 0
        for sender, server in pairs:
            limits, examples = self.limits[server], self.batch_sizes[sender]
            row = [*limits, *[0] * (m.WIDTH - m.COUNTS)]
            row[m.EXAMPLES], row[m.FIRST_UNIT], row[m.PART] = examples, units, end
            end, units = end + m.HEADER, units + limits[m.UNITS]
            for kind, slots in self._routes.slots.items():
                row[m.SECTIONS + kind] = end
                if slots[server] and (kind != m.REPLICAS or sender == server):
                    end += limits[kind] + (
                        3 * limits[m.REQUESTS] if kind == m.ROWS else slots[server] * examples + 1
                    )
            sizes.append(end - row[m.PART])
            rows.append(row)
        return sizes, rows

    def frames(self, device: torch.device) -> tuple[Tensor, ...]:
        """Of the message that leaves, and of the one that arrives."""
        if device not in self._on:
            self._on[device] = torch.tensor(self._frames, device=device).unbind()
        return self._on[device]

    def are_excessive(self, headers: Headers) -> bool:
        return SHRINKAGE * max(headers[m.IDS]) < self.most_ids

    def fitted_to(self, headers: Headers, ranks: Ranks, device: torch.device) -> "Capacities":
        """Large enough for the call whose `headers` this rank has received. Every rank must call it."""
        batch_sizes, most_ids = list(headers[m.EXAMPLES]), max(headers[m.IDS])
        needed = [_with_headroom(count, headers) for count in range(m.COUNTS)]
        if batch_sizes == self.batch_sizes and not self.are_excessive(headers):
            needed, most_ids = list(map(max, needed, self.limits[ranks.rank])), max(most_ids, self.most_ids)
        limits = ranks.gather_numbers(needed, device)
        slots = [max(slots) for kind, slots in self._routes.slots.items() if kind in (m.WHOLE, m.COLUMNS)]
        counts = [count for row in limits for at, count in enumerate(row) if at != m.REPLICAS]
        if max(ranks.size * max(counts), sum(batch_sizes) * max(slots, default=0)) > MOST_IDS:
            raise ValueError(
                f"a rank serves at most {MOST_IDS} ids, bags or vectors in a call; split the batch"
            )
        return Capacities(self._routes, batch_sizes, limits, max(headers[m.WEIGHTED]), most_ids)


def _with_headroom(count: int, headers: Headers) -> int:
    most, by_rank = max(headers[count]), zip(headers[count], headers[m.EXAMPLES], strict=True)
    # Bags of fixed sizes are likely to stay so, and the lookup has faster rules for them.
    if count < m.ROWS and not any(ids % max(examples, 1) for ids, examples in by_rank):
        return most
    return most + most // 16 + 4 * math.isqrt(most)
