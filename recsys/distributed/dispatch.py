"""Sending one call's ids to the ranks that own their rows."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.distributed.routes import Routes
from recsys.distributed.sorting import SortedIds
from recsys.kernels.arguments import Bags


class Header(NamedTuple):
    """What a rank tells each other rank first. Reading the headers is the call's one host sync."""

    batch_size: int
    trained_tables: int
    weighted: int  # 1 with per-sample weights, 2 if they need a gradient
    faulty: int
    column_ids: int
    owned_ids: int  # for the row shards and whole tables of the rank that is told


class Dispatch:
    """One rank's part in one call, both as a source of ids and as an owner of shards.

    Making one exchanges the headers. If a rank's input is faulty, all raise what its `explain` returns.
    """

    def __init__(
        self,
        ranks: Ranks,
        routes: Routes,
        source: SortedIds,
        per_sample_weights: Tensor | None,
        *,
        trained_tables: int,
        explain: Callable[[], Exception],
    ) -> None:
        self.ranks, self.routes, self.source = ranks, routes, source
        self.batch_size, size = source.lengths.shape[1], ranks.size
        weighted = 0
        if per_sample_weights is not None:
            weighted = 2 if per_sample_weights.requires_grad and torch.is_grad_enabled() else 1
        common = source.per_stop.new_tensor([self.batch_size, trained_tables, weighted])
        common = torch.cat([common, source.faulty.long()[None], source.per_stop[size, None]])
        outgoing = torch.cat([common.expand(size, -1), source.per_stop[:size, None]], 1)
        sizes = [len(Header._fields)] * size
        incoming = ranks.exchange(outgoing.flatten(), sizes, sizes)
        numbers = torch.cat([incoming, source.per_stop]).tolist()
        headers = [Header(*numbers[at : at + sizes[0]]) for at in range(0, sum(sizes), sizes[0])]

        for rank, header in enumerate(headers):
            if header.faulty:
                ranks.raise_from(rank, explain() if rank == ranks.rank else None, incoming.device)
        if len({header.trained_tables for header in headers}) > 1:
            raise RuntimeError(
                f"the ranks train {[header.trained_tables for header in headers]} tables in this call, so "
                "backward would hang; freeze the same tables, and use no_grad(), on all ranks or on none"
            )
        self._headers = headers
        self._first_examples = F.pad(incoming.view(size, -1)[:, 0].cumsum(0), (1, 0))
        self.batch_sizes = [header.batch_size for header in headers]
        self.weighted = any(header.weighted for header in headers)
        self.weights_need_gradient = any(header.weighted == 2 for header in headers)
        per_stop = numbers[sum(sizes) :]
        self._per_stop = [*per_stop, len(source.ids) - sum(per_stop)]
        self._sent = [count + per_stop[size] for count in per_stop[:size]]
        self._received = [header.owned_ids + header.column_ids for header in headers]

    def deliver(self, per_sample_weights: Tensor | None, dtype: torch.dtype) -> tuple[Bags, Bags, Bags]:
        """The bags for this rank's owned tables and column shards, over all ranks' examples in rank order,
        and the bags for its replicated tables, over its own examples. Weights travel as `dtype`."""
        *owned_ids, column_ids, local_ids, _ = self.source.ids.split(self._per_stop)
        *owned_lengths, column_lengths, local_lengths = self.source.lengths.split(self.routes.slot_counts)
        weights = local_weights = None
        if self.weighted:
            ordered = torch.ones_like(self.source.ids, dtype=dtype)
            if per_sample_weights is not None:
                ordered = per_sample_weights.to(dtype)[self.source.order]
            *owned_weights, column_weights, local_weights, _ = ordered.split(self._per_stop)
        local = Bags(local_ids, _offsets(local_lengths), local_weights, self.batch_size)
        if not self.routes.travels:
            return local, local, local

        ids, offsets = self._exchange_ids(
            [
                (lengths.flatten(), column_lengths.flatten(), ids, column_ids)
                for lengths, ids in zip(owned_lengths, owned_ids, strict=True)
            ]
        )
        if self.weighted:
            message = torch.cat([part for own in owned_weights for part in (own, column_weights)])
            weights = self.ranks.exchange(message, self._sent, self._received)[self._origins]
        examples, cut = sum(self.batch_sizes), sum(header.owned_ids for header in self._headers)
        bags = self.routes.slot_counts[self.ranks.rank] * examples
        return (
            Bags(ids[:cut], offsets[: bags + 1], None if weights is None else weights[:cut], examples),
            Bags(ids[cut:], offsets[bags:] - cut, None if weights is None else weights[cut:], examples),
            local,
        )

    def _exchange_ids(self, messages: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
        """Ids and offsets, feature by feature over all examples."""
        slots = self.routes.slot_counts[self.ranks.rank] + self.routes.slot_counts[self.ranks.size]
        expected = [(slots * size, ids) for size, ids in zip(self.batch_sizes, self._received, strict=True)]
        parts = self.ranks.exchange(
            torch.cat(list(chain.from_iterable(messages))),
            [sum(map(len, message)) for message in messages],
            [sum(sizes) for sizes in expected],
        ).split(list(chain.from_iterable(expected)))
        lengths = [part.view(slots, size) for part, size in zip(parts[::2], self.batch_sizes, strict=True)]
        offsets, ids = _offsets(torch.cat(lengths, 1)), torch.cat(parts[1::2])

        # The ids of one source and slot stay together. They arrive source by source, and go slot by slot.
        first_bags = torch.arange(slots, device=ids.device)[:, None] * sum(self.batch_sizes)
        bounds = offsets[first_bags + self._first_examples]
        ends = bounds[:, 1:].flatten().contiguous()
        arrival_ends = bounds.diff(dim=1).T.flatten().cumsum(0).view(self.ranks.size, slots).T.flatten()
        positions = torch.arange(len(ids), device=ids.device)
        self._origins = positions + (arrival_ends - ends)[torch.searchsorted(ends, positions, right=True)]
        return ids[self._origins], offsets

    def return_winners(self, winners: Tensor) -> Tensor:
        """Turn the owners' positions of maxima, `[all examples, columns]` with -1 for an empty bag, into the
        source's, `[ranks, batch, columns]` with the number of its ids for an empty bag."""
        device, size, width = winners.device, self.ranks.size, winners.shape[1]
        in_message = torch.cat([torch.arange(count, device=device) for count in self._received])
        places = F.pad(in_message[self._origins].int(), (0, 1), value=-1)[winners.long()]
        places = self.ranks.exchange(
            places.flatten(), [batch * width for batch in self.batch_sizes], [self.batch_size * width] * size
        ).view(size, self.batch_size, width)
        per_stop, num_ids = self.source.per_stop[:size], len(self.source.order)
        indices = (places + (per_stop.cumsum(0) - per_stop)[:, None, None]).where(places >= 0, num_ids)
        return F.pad(self.source.order, (0, 1), value=num_ids)[indices]

    def return_per_id(self, owned: Tensor, column: Tensor, local: Tensor) -> Tensor:
        """The way back of `deliver`: a number for each delivered id, summed into one for each of ours."""
        parts = [local]
        if self.routes.travels:
            served = torch.cat([owned, column])
            message = torch.empty_like(served).index_copy_(0, self._origins, served)
            *per_rank, shared = self._per_stop[: self.ranks.size + 1]
            returned = self.ranks.exchange(message, self._received, self._sent).split(
                [count for own in per_rank for count in (own, shared)]
            )
            parts = [*returned[::2], torch.stack(returned[1::2]).sum(0), local]
        ordered = F.pad(torch.cat(parts), (0, self._per_stop[-1]))
        return torch.empty_like(ordered).index_copy_(0, self.source.order, ordered)


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.flatten().cumsum(0), (1, 0))
