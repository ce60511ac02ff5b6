"""The way of a lookup through the ranks, for each kind of sharding: ids out, vectors back, gradients out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import recsys.kernels.sharding.messages as m
from recsys.distributed.capacities import Capacities, Headers
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.distributed.routes import Routes, kind_of
from recsys.kernels.common.arguments import Bags, Trace, index_dtype
from recsys.kernels.sharding.messages import Message, RequestMap
from recsys.layers.base import TableSet
from recsys.layers.replicas import layout_of_sums
from recsys.ops.backends import backend_for
from recsys.ops.embedding import passes
from recsys.ops.embedding.gradient import Gradient
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.rows import Ids
from recsys.ops.layout import Table, layout_of
from recsys.ops.streams import sort_stream


class Parcel:
    """One call's ids on their way, and all that its vectors and gradients need to follow them."""

    sent: Message
    received: Message
    asked: RequestMap
    both_books: Tensor  # of those two messages
    is_reused = False  # whether its tensors are filled anew once it is dropped
    is_announced = False  # whether caches have been told of it
    # The books of both messages, on the host. A CUDA graph has none, and fills all the room instead.
    books: tuple[Headers, Headers] | None = None
    resident: Sequence[Tensor] | None = None  # with caches, what kernels take in place of the layer's weights

    def __init__(self, bags: Bags, capacities: Capacities, routes: Routes, routing: Any, fixed: bool) -> None:
        self.bags, self.capacities, self.routing, self.fixed = bags, capacities, routing, fixed
        self.sources, self.maps = routes.on(bags.ids.device)
        self.weighted = capacities.weighted
        self.arrived: dict[int, Any] = {}  # by kind
        self.origins: dict[int, Tensor] = {}  # by kind: the word that each id arrived in
        self.slots: dict[int, Tensor] = {}  # by kind with a cache: where the row of each id lies

    def note_origins(self, kind: int, count: int, *, always: bool = False) -> Tensor | None:
        if always or self.capacities.weighted:
            self.origins[kind] = self.received.frame.new_zeros(count)
        return self.origins.get(kind)


class Types(NamedTuple):
    output: torch.dtype
    message: torch.dtype | None
    sums: torch.dtype


def block_of(placement: Placement, rank: int) -> Table:
    """A rank's shard as the engine sees it."""
    spec, shard = placement.spec, placement.shard(rank)
    rows = range(spec.num_embeddings)[shard.region[0]]
    padding = -1 if spec.padding_idx is None else spec.padding_idx
    block = Table.from_spec(spec)._replace(
        rows=shard.rows,
        dim=shard.dim,
        padding_idx=rows.index(padding) if padding in rows else None,
        first_row=shard.first_row,
        first_column=shard.first_column,
        other_columns=spec.embedding_dim - shard.dim,
        row_step=shard.row_step,
        cache_rows=min(spec.cache_rows or 0, shard.rows) if shard.dim else 0,
    )
    # A row shard sees requests, and the rank that made them takes the mean or the maximum.
    return block._replace(num_features=1, mode="sum") if kind_of(placement) == m.ROWS else block


class Lane:
    """The tables of one kind of sharding.

    Attributes:
        members: Those that this rank serves, as indices into the layer's. There may be none.
        layout: Of their shards.
        tables: What optimizers see of them.
    """

    def __init__(self, kind: int, placements: Sequence[Placement], routes: Routes, ranks: Ranks) -> None:
        self.kind, self.routes, self.ranks, self.members = (
            kind,
            routes,
            ranks,
            routes.served[kind][ranks.rank],
        )
        blocks, replicated = [block_of(placements[at], ranks.rank) for at in self.members], kind == m.REPLICAS
        # Ids have been checked at their source.
        self.layout = layout_of(blocks, out_of_range="ignore", stacked=kind == m.ROWS)
        self.tables = TableSet(
            layout_of_sums(blocks) if replicated else self.layout,
            ranks=ranks,
            by_column=kind == m.COLUMNS,  # all ranks see the same ids, so row sums line up across them
            replicated=replicated,
        )


class BlockLane(Lane):
    """Whole tables, column shards or replicas. A rank pools all its senders' examples as one batch."""

    def pack(self, parcel: Parcel) -> None:
        parcel.routing.pack(parcel.maps[self.kind], parcel.sources, parcel.bags, parcel.sent)

    def unpack(self, parcel: Parcel) -> None:
        if not self.members:
            return
        senders, words = self.routes.senders(self.kind), parcel.received.words
        slots = self.layout.num_features
        examples = sum(parcel.capacities.batch_sizes[senders.start : senders.stop])
        room = len(senders) * parcel.capacities.room[self.ranks.rank][self.kind]
        offsets = words.new_empty(slots * examples + 1, dtype=torch.int32)
        bags = parcel.arrived[self.kind] = Bags(words.new_empty(room), offsets, None, examples, padded=True)
        origins = parcel.note_origins(self.kind, room)
        parcel.routing.merge(self.kind, slots, senders, parcel.received, bags, origins)

    def rows(self, parcel: Parcel) -> Tensor:
        """The ids that have arrived."""
        ids = parcel.arrived[self.kind].ids
        if parcel.books is None or (count := sum(parcel.books[1][self.kind])) == ids.shape[0]:
            return ids
        return ids[:count]

    def asked(self, parcel: Parcel, cache: Cache) -> tuple[Ids, Tensor | None]:
        """The rows that have been asked for, table by table, and their places if that is another order."""
        return cache.hash_map.ids_of(parcel.arrived[self.kind]._replace(ids=self.rows(parcel))), None

    def _sizes(self, parcel: Parcel) -> tuple[list[int], list[int]]:
        """The numbers that this rank pools for each rank, and that each rank pools for it."""
        widths, size = self.routes.widths[self.kind], parcel.bags.batch_size
        own = widths[self.ranks.rank]
        return [own * other for other in parcel.capacities.batch_sizes], [size * width for width in widths]

    def _dtype(self, types: Types) -> torch.dtype:
        """Each number is one of the output, so more bits than it has would change nothing."""
        asked = None if self.kind == m.REPLICAS else types.message
        widest = asked or types.sums
        return types.output if types.output.itemsize <= widest.itemsize else widest

    def forward(
        self,
        parcel: Parcel,
        weights: Sequence[Tensor],
        scales: Tensor | None,
        types: Types,
        output: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, Any]:
        """Fill this lane's columns of `output`, which is None if `is_output`. Also returns what to save."""
        saved = None
        if self.members:
            ids, (_, offsets, _, examples, padded) = self.rows(parcel), parcel.arrived[self.kind]
            own = None if scales is None else scales[parcel.origins[self.kind][: ids.shape[0]]]
            bags = Bags(ids, offsets, own, examples, padded)
            blocks, *saved = passes.pool(
                self.layout,
                weights,
                bags,
                self._dtype(types),
                traced=traced,
                side_stream=sort_stream.get(),
                slots=parcel.slots.get(self.kind),
            )
        else:
            blocks = parcel.sources.new_empty(0, dtype=self._dtype(types))
        if self.kind != m.REPLICAS:
            blocks = self.ranks.exchange(blocks.view(-1), *self._sizes(parcel))
        if output is None:
            # Detached, because autograd forbids in-place changes to an output that is a view.
            output = blocks.view(parcel.bags.batch_size, self.routes.output_dim)
            return output.detach() if output.dtype == types.output else output.to(types.output), saved
        parcel.routing.move(parcel.maps[self.kind], blocks, output, False)
        return output, saved

    def backward(
        self, parcel: Parcel, saved: Any, gradient: Tensor, types: Types
    ) -> tuple[Gradient, Tensor | None] | None:
        """The gradient of this rank's shards, summed over ranks, and the counts of its lookup."""
        served, own = self._sizes(parcel)
        dtype = types.sums if self.kind == m.REPLICAS else self._dtype(types)
        if self.routes.is_output(self.kind):
            blocks = (gradient if gradient.dtype == dtype else gradient.to(dtype)).view(-1)
        else:
            blocks = gradient.new_empty(sum(own), dtype=dtype)
            parcel.routing.move(parcel.maps[self.kind], blocks, gradient, True)
        if self.kind != m.REPLICAS:
            blocks = self.ranks.exchange(blocks, own, served)
        if not self.members:
            return None
        trace, counts, winners, order = saved
        served_gradient = blocks.view(parcel.arrived[self.kind].batch_size, self.layout.output_dim)
        return Gradient(
            self.layout, trace, served_gradient, winners, sorted=order, slots=parcel.slots.get(self.kind)
        ), counts


class RowLane(Lane):
    """Row shards. A rank answers each request with one vector."""

    def pack(self, parcel: Parcel) -> None:
        maps, bags = parcel.maps[m.ROWS], parcel.bags
        count, device = bags.ids.shape[0], bags.ids.device
        if not count:
            parcel.asked = RequestMap(*[bags.ids.int()] * 4)
            return
        keys, own_bags = parcel.routing.keys_of(maps, bags)
        keys, order = backend_for(device).sort(keys, self.ranks.size * maps.span)  # type: ignore[union-attr]
        parcel.asked = RequestMap(torch.empty_like(own_bags), own_bags, order, own_bags.new_empty(count + 1))
        parcel.routing.write_requests(maps, bags, keys, parcel.asked, parcel.sent, parcel.fixed)

    def unpack(self, parcel: Parcel) -> None:
        frame, room = parcel.received.frame, self.ranks.size * parcel.capacities.room[self.ranks.rank][m.ROWS]
        keys = frame.new_empty(room, dtype=index_dtype(self.layout.num_keys))
        trace = parcel.arrived[m.ROWS] = Trace(keys, frame.new_empty(room), None)
        origins = parcel.note_origins(m.ROWS, room, always=self.tables.cache is not None)
        parcel.routing.trace_requests(self.layout, parcel.received, trace, origins)

    def asked(self, parcel: Parcel, cache: Cache) -> tuple[Ids, Tensor | None]:
        keys, order = backend_for(cache.device).sort(self.rows(parcel), self.layout.num_keys)
        firsts = keys.new_tensor(self.layout.first_keys)
        rows = keys - firsts[torch.bucketize(keys, firsts, right=True) - 1]
        return Ids(rows, torch.searchsorted(keys, firsts)), order

    def rows(self, parcel: Parcel) -> Tensor:
        """The keys that have arrived, which for one table are its rows."""
        return parcel.arrived[m.ROWS].keys  # type: ignore[no-any-return]

    def _sizes(self, parcel: Parcel) -> tuple[list[int], list[int]]:
        room, unit = parcel.capacities.room, self.routes.unit
        if parcel.books is None:
            return [room[self.ranks.rank][m.UNITS] * unit] * len(room), [own[m.UNITS] * unit for own in room]
        own, served = ([units * unit for units in books[m.UNITS]] for books in parcel.books)
        return served, own

    def forward(
        self,
        parcel: Parcel,
        weights: Sequence[Tensor],
        scales: Tensor | None,
        types: Types,
        output: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, Any]:
        assert output is not None
        maps, (served, own), unit = parcel.maps[m.ROWS], self._sizes(parcel), self.routes.unit
        assert isinstance(maps, m.RowMaps)
        passes.check_weights(self.layout, range(len(weights)), weights, output.device)
        vectors = output.new_empty((sum(served) // unit, unit), dtype=types.message or types.sums)
        room = parcel.capacities.room[self.ranks.rank][m.ROWS : m.UNITS]
        message, slots = parcel.received, parcel.slots.get(m.ROWS)
        if slots is not None:
            asked = self.rows(parcel) < self.layout.num_keys
            words = message.words.index_put(
                (parcel.origins[m.ROWS][asked],), slots[asked].to(message.words.dtype)
            )
            message = message._replace(words=words)
        parcel.routing.serve(self.layout, message, weights, room, scales, vectors)
        vectors = self.ranks.exchange(vectors.view(-1), served, own).view(-1, unit)
        counts = winners = None
        if maps.has_mean:
            counts = output.new_empty(len(maps.sources) * len(output), dtype=torch.int32)
        if maps.has_max:
            winners = torch.empty_like(output, dtype=torch.int32)
        results = (output, counts, winners)
        parcel.routing.combine(maps, parcel.bags, parcel.asked, parcel.received.headers, vectors, results)
        trace, order = parcel.arrived[m.ROWS], None
        if traced and scales is not None:
            trace = trace._replace(scales=scales[parcel.origins[m.ROWS]])
        if traced and (beside := sort_stream.get()) is not None:
            with beside.branch(trace):
                order = backend_for(output.device).sort(trace.keys, self.layout.num_keys)
        return output, (trace, order, counts, winners)

    def backward(self, parcel: Parcel, saved: Any, gradient: Tensor, types: Types) -> tuple[Gradient, None]:
        (trace, order, *pooling), (served, own), unit = saved, self._sizes(parcel), self.routes.unit
        vectors = gradient.new_empty((sum(own) // unit, unit), dtype=types.message or types.sums)
        requests = sum(room[m.REQUESTS] for room in parcel.capacities.room)
        if len(gradient):
            parcel.routing.spread_gradient(
                parcel.maps[m.ROWS],
                parcel.asked,
                parcel.received.headers,
                requests,
                vectors,
                (gradient, *pooling),
            )
        vectors = self.ranks.exchange(vectors.view(-1), own, served)
        if parcel.is_reused:
            trace = Trace(trace.keys.clone(), trace.bags.clone(), trace.scales)
        slots = parcel.slots.get(m.ROWS)
        return Gradient(self.layout, trace, vectors.view(-1, unit), sorted=order, slots=slots), None


def lanes_of(placements: Sequence[Placement], routes: Routes, ranks: Ranks) -> list[BlockLane | RowLane]:
    return [
        (RowLane if kind == m.ROWS else BlockLane)(kind, placements, routes, ranks) for kind in routes.served
    ]
