"""Input and output distribution for each kind of sharding: ids out, vectors back, gradients out."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import recsys.kernels.sharding.messages as m
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import Bags, Trace, index_dtype
from recsys.kernels.sharding.messages import Message, RequestMap
from recsys.layers.base import TableSet
from recsys.layers.sharded.capacities import Capacities, Headers
from recsys.layers.sharded.replicas import layout_of_sums
from recsys.layers.sharded.routes import Routes, kind_of
from recsys.ops.backends import backend_for
from recsys.ops.embedding import passes
from recsys.ops.embedding.gradient import Gradient
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.rows import Ids
from recsys.ops.layout import Table, layout_of
from recsys.ops.streams import sort_stream


class RoutedIds:
    """One call's ids on their way, and all that its vectors and gradients need to follow them."""

    sent: Message
    received: Message
    requests: RequestMap
    device_headers: Tensor  # of those two messages
    # The same on the host. A CUDA graph has none, and sends vectors at full capacity instead.
    host_headers: tuple[Headers, Headers] | None = None
    is_reused = False  # whether its tensors are filled anew once it is dropped
    is_prefetching_rows = False  # whether the caches have been told of it

    def __init__(
        self, bags: Bags, capacities: Capacities, routes: Routes, routing: Any, is_captured: bool
    ) -> None:
        self.bags, self.capacities, self.routing, self.is_captured = bags, capacities, routing, is_captured
        self.sources, self.maps = routes.on(bags.ids.device)
        self.weighted = capacities.weighted
        self.arrived: dict[int, Any] = {}  # by kind
        self.origins: dict[int, Tensor] = {}  # by kind: the word that each id arrived in
        self.slots: dict[int, Tensor] = {}  # by kind with a cache: where the row of each id lies

    def note_origins(self, kind: int, count: int, *, always: bool = False) -> Tensor | None:
        if always or self.capacities.weighted:
            self.origins[kind] = self.received.frame.new_zeros(count)
        return self.origins.get(kind)


class Dtypes(NamedTuple):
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


class Exchange:
    """The all-to-alls of the tables of one kind of sharding.

    Attributes:
        members: Those that this rank serves, as indices into the layer's. There may be none.
        layout: Of their shards.
        tables: Those shards as optimizers see them.
    """

    def __init__(self, kind: int, placements: Sequence[Placement], routes: Routes, ranks: Ranks) -> None:
        self.kind, self.routes, self.ranks = kind, routes, ranks
        self.members = routes.served[kind][ranks.rank]
        placements = [placements[table] for table in self.members]
        blocks = [block_of(placement, ranks.rank) for placement in placements]
        # Ids have been checked at their source.
        self.layout = layout_of(blocks, out_of_range="ignore", stacked=kind == m.ROWS)
        updated = layout_of_sums(blocks) if kind == m.REPLICAS else self.layout
        self.tables = TableSet(updated, self.members, ranks, placements)
        self._indices: dict[Collection[int], list[int]] = {}

    def indices_of(self, tables: Collection[int]) -> list[int]:
        """Those of the layer's `tables` that are members, by their place in the layout."""
        if tables not in self._indices:
            self._indices[tables] = [index for index, table in enumerate(self.members) if table in tables]
        return self._indices[tables]


class BlockExchange(Exchange):
    """Whole tables, column shards or replicas. A rank pools all its senders' examples as one batch."""

    def pack(self, routed: RoutedIds) -> None:
        routed.routing.pack(routed.maps[self.kind], routed.sources, routed.bags, routed.sent)

    def unpack(self, routed: RoutedIds) -> None:
        if not self.members:
            return
        senders, words = self.routes.senders(self.kind), routed.received.words
        slots = self.layout.num_features
        examples = sum(routed.capacities.batch_sizes[senders.start : senders.stop])
        capacity = len(senders) * routed.capacities.limits[self.ranks.rank][self.kind]
        offsets = words.new_empty(slots * examples + 1, dtype=torch.int32)
        bags = routed.arrived[self.kind] = Bags(
            words.new_empty(capacity), offsets, None, examples, padded=True
        )
        origins = routed.note_origins(self.kind, capacity)
        routed.routing.merge(self.kind, slots, senders, routed.received, bags, origins)

    def rows(self, routed: RoutedIds) -> Tensor:
        """The ids that have arrived."""
        ids = routed.arrived[self.kind].ids
        if routed.host_headers is None or (count := sum(routed.host_headers[1][self.kind])) == ids.shape[0]:
            return ids
        return ids[:count]

    def requested_rows(self, routed: RoutedIds, cache: Cache) -> tuple[Ids, Tensor | None]:
        """The rows that have arrived, table by table, and their places if that is another order."""
        return cache.hash_map.ids_of(routed.arrived[self.kind]._replace(ids=self.rows(routed))), None

    def _sizes(self, routed: RoutedIds) -> tuple[list[int], list[int]]:
        """The numbers that this rank pools for each rank, and that each rank pools for it."""
        widths, size = self.routes.widths[self.kind], routed.bags.batch_size
        served = [widths[self.ranks.rank] * other for other in routed.capacities.batch_sizes]
        return served, [size * width for width in widths]

    def _dtype(self, dtypes: Dtypes) -> torch.dtype:
        """Each number is one of the output, so more bits than it has would change nothing."""
        widest = dtypes.sums if self.kind == m.REPLICAS else dtypes.message or dtypes.sums
        return dtypes.output if dtypes.output.itemsize <= widest.itemsize else widest

    def forward(
        self,
        routed: RoutedIds,
        weights: Sequence[Tensor],
        scales: Tensor | None,
        dtypes: Dtypes,
        output: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, Any]:
        """Fill these tables' columns of `output`, which is None if `is_output`. Also returns what to save."""
        saved = None
        if self.members:
            ids, (_, offsets, _, examples, padded) = self.rows(routed), routed.arrived[self.kind]
            per_id = None if scales is None else scales[routed.origins[self.kind][: ids.shape[0]]]
            bags = Bags(ids, offsets, per_id, examples, padded)
            blocks, *saved = passes.pool(
                self.layout,
                weights,
                bags,
                self._dtype(dtypes),
                traced=traced,
                side_stream=sort_stream.get(),
                slots=routed.slots.get(self.kind),
            )
        else:
            blocks = routed.sources.new_empty(0, dtype=self._dtype(dtypes))
        if self.kind != m.REPLICAS:
            blocks = self.ranks.all_to_all(blocks.view(-1), *self._sizes(routed))
        if output is None:
            # Detached, because autograd forbids in-place changes to an output that is a view.
            output = blocks.view(routed.bags.batch_size, self.routes.output_dim)
            return output.detach() if output.dtype == dtypes.output else output.to(dtypes.output), saved
        routed.routing.move(routed.maps[self.kind], blocks, output, False)
        return output, saved

    def backward(
        self, routed: RoutedIds, saved: Any, gradient: Tensor, dtypes: Dtypes
    ) -> tuple[Gradient, Tensor | None] | None:
        """The gradient of this rank's shards, summed over ranks, and the counts of its lookup."""
        served, requested = self._sizes(routed)
        dtype = dtypes.sums if self.kind == m.REPLICAS else self._dtype(dtypes)
        if self.routes.is_output(self.kind):
            blocks = (gradient if gradient.dtype == dtype else gradient.to(dtype)).view(-1)
        else:
            blocks = gradient.new_empty(sum(requested), dtype=dtype)
            routed.routing.move(routed.maps[self.kind], blocks, gradient, True)
        if self.kind != m.REPLICAS:
            blocks = self.ranks.all_to_all(blocks, requested, served)
        if not self.members:
            return None
        trace, counts, winners, order = saved
        served_gradient = blocks.view(routed.arrived[self.kind].batch_size, self.layout.output_dim)
        return Gradient(
            self.layout, trace, served_gradient, winners, sorted=order, slots=routed.slots.get(self.kind)
        ), counts


class RowExchange(Exchange):
    """Row shards. A rank answers each request with one vector."""

    def pack(self, routed: RoutedIds) -> None:
        maps, bags = routed.maps[m.ROWS], routed.bags
        count, device = bags.ids.shape[0], bags.ids.device
        if not count:
            routed.requests = RequestMap(*[bags.ids.int()] * 4)
            return
        keys, bag_of_id = routed.routing.keys_of(maps, bags)
        keys, order = backend_for(device).sort(keys, self.ranks.size * maps.span)  # type: ignore[union-attr]
        routed.requests = RequestMap(
            torch.empty_like(bag_of_id), bag_of_id, order, bag_of_id.new_empty(count + 1)
        )
        routed.routing.write_requests(maps, bags, keys, routed.requests, routed.sent, routed.is_captured)

    def unpack(self, routed: RoutedIds) -> None:
        frame = routed.received.frame
        capacity = self.ranks.size * routed.capacities.limits[self.ranks.rank][m.ROWS]
        keys = frame.new_empty(capacity, dtype=index_dtype(self.layout.num_keys))
        trace = routed.arrived[m.ROWS] = Trace(keys, frame.new_empty(capacity), None)
        origins = routed.note_origins(m.ROWS, capacity, always=self.tables.cache is not None)
        routed.routing.trace_requests(self.layout, routed.received, trace, origins)

    def requested_rows(self, routed: RoutedIds, cache: Cache) -> tuple[Ids, Tensor | None]:
        keys, order = backend_for(cache.device).sort(self.rows(routed), self.layout.num_keys)
        firsts = keys.new_tensor(self.layout.first_keys)
        rows = keys - firsts[torch.bucketize(keys, firsts, right=True) - 1]
        return Ids(rows, torch.searchsorted(keys, firsts)), order

    def rows(self, routed: RoutedIds) -> Tensor:
        """The keys that have arrived, which for one table are its rows."""
        return routed.arrived[m.ROWS].keys  # type: ignore[no-any-return]

    def _sizes(self, routed: RoutedIds) -> tuple[list[int], list[int]]:
        unit = self.routes.unit
        if routed.host_headers is None:
            sizes = [limits[m.UNITS] * unit for limits in routed.capacities.limits]
            return [sizes[self.ranks.rank]] * len(sizes), sizes
        requested, served = ([units * unit for units in headers[m.UNITS]] for headers in routed.host_headers)
        return served, requested

    def forward(
        self,
        routed: RoutedIds,
        weights: Sequence[Tensor],
        scales: Tensor | None,
        dtypes: Dtypes,
        output: Tensor | None,
        traced: bool,
    ) -> tuple[Tensor, Any]:
        assert output is not None
        maps, (served, requested), unit = routed.maps[m.ROWS], self._sizes(routed), self.routes.unit
        assert isinstance(maps, m.RowMaps)
        passes.check_weights(self.layout, range(len(weights)), weights, output.device)
        vectors = output.new_empty((sum(served) // unit, unit), dtype=dtypes.message or dtypes.sums)
        capacity = routed.capacities.limits[self.ranks.rank][m.ROWS : m.UNITS]
        message, slots = routed.received, routed.slots.get(m.ROWS)
        if slots is not None:
            is_used = self.rows(routed) < self.layout.num_keys
            words = message.words.index_put(
                (routed.origins[m.ROWS][is_used],), slots[is_used].to(message.words.dtype)
            )
            message = message._replace(words=words)
        routed.routing.serve(self.layout, message, weights, capacity, scales, vectors)
        vectors = self.ranks.all_to_all(vectors.view(-1), served, requested).view(-1, unit)
        counts = winners = None
        if maps.has_mean:
            counts = output.new_empty(len(maps.sources) * len(output), dtype=torch.int32)
        if maps.has_max:
            winners = torch.empty_like(output, dtype=torch.int32)
        results = (output, counts, winners)
        routed.routing.combine(maps, routed.bags, routed.requests, routed.received.headers, vectors, results)
        trace, order = routed.arrived[m.ROWS], None
        if traced and scales is not None:
            trace = trace._replace(scales=scales[routed.origins[m.ROWS]])
        if traced and (side_stream := sort_stream.get()) is not None:
            with side_stream.branch(trace):
                order = backend_for(output.device).sort(trace.keys, self.layout.num_keys)
        return output, (trace, order, counts, winners)

    def backward(
        self, routed: RoutedIds, saved: Any, gradient: Tensor, dtypes: Dtypes
    ) -> tuple[Gradient, None]:
        (trace, order, *pooling), (served, requested), unit = saved, self._sizes(routed), self.routes.unit
        vectors = gradient.new_empty((sum(requested) // unit, unit), dtype=dtypes.message or dtypes.sums)
        requests = sum(limits[m.REQUESTS] for limits in routed.capacities.limits)
        if len(gradient):
            routed.routing.spread_gradient(
                routed.maps[m.ROWS],
                routed.requests,
                routed.received.headers,
                requests,
                vectors,
                (gradient, *pooling),
            )
        vectors = self.ranks.all_to_all(vectors.view(-1), requested, served)
        if routed.is_reused:
            trace = Trace(trace.keys.clone(), trace.bags.clone(), trace.scales)
        slots = routed.slots.get(m.ROWS)
        return Gradient(self.layout, trace, vectors.view(-1, unit), sorted=order, slots=slots), None
