"""Looking up tables that are spread over ranks: an id router, and this rank's shards as plain tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recsys.devices import HOST
from recsys.distributed.placement import Placement
from recsys.distributed.ranks import Ranks
from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import compute_dtype
from recsys.layers.base import TableLayer, TableSet
from recsys.layers.id_mapper import MappedCall
from recsys.layers.initialization import VALUES_PER_BLOCK
from recsys.layers.sharded import autograd
from recsys.layers.sharded.exchanges import BlockExchange, Dtypes, RoutedIds, RowExchange, block_of
from recsys.layers.sharded.raw_ids import map_raw_ids
from recsys.layers.sharded.router import IdRouter, LookupInput
from recsys.ops.faults import NoRoomError, raise_reported
from recsys.ops.id_map.cache import Cache
from recsys.ops.layout import Layout, layout_of
from recsys.torch_private import never_compiled


class ShardedTables:
    """`LocalTables` over ranks, which must all make the same calls. `layout` is that of the whole tables.

    Attributes:
        blocks: This rank's shard of each table, which may be empty.
        sets: Those shards, in a set for each kind of sharding.
    """

    called_with: Sequence[int] = ()

    def __init__(
        self, layout: Layout, placements: Sequence[Placement], ranks: Ranks, message_dtype: torch.dtype | None
    ) -> None:
        self.layout, self.placements, self.ranks = layout, placements, ranks
        self._message_dtype = message_dtype
        self.blocks = [block_of(placement, ranks.rank) for placement in placements]
        self.router = IdRouter(layout, placements, ranks)
        self.sets = [exchange.tables for exchange in self.router.exchanges if exchange.members]
        # Whole tables on other ranks, which optimizers must accept all the same.
        served = {table for tables in self.sets for table in tables.members}
        if absent := [table for table in range(len(placements)) if table not in served]:
            empty = layout_of(self.blocks[table] for table in absent)
            self.sets.append(TableSet(empty, absent, ranks, [placements[table] for table in absent]))

    def _cached(self) -> list[tuple[BlockExchange | RowExchange, Cache]]:
        exchanges = self.router.exchanges
        return [(exchange, cache) for exchange in exchanges if (cache := exchange.tables.cache) is not None]

    @staticmethod
    def input_of(layer: TableLayer, weights: Sequence[Tensor], arguments: tuple[Any, ...]) -> LookupInput:
        batch = arguments[0]
        tensors = (batch.values, batch.offsets, batch.weights) if isinstance(batch, JaggedBatch) else ()
        return LookupInput(
            (*arguments, *tensors),
            partial(layer._bags, *arguments),
            layer._device if layer._mapped else weights[0].device,
            layer._trained(weights),
        )

    # Its collectives and its wait for the headers have no place in a compiled graph.
    @never_compiled
    def lookup(
        self, layer: Any, *arguments: Any, before_pooling: Callable[[RoutedIds], None] | None = None
    ) -> Tensor:
        weights = layer._weights()
        routed = self.router.route(input := self.input_of(layer, weights, arguments))
        if before_pooling is not None:
            before_pooling(routed)
        for tables in self.sets:
            tables.pending.drop_lapsed()
            if tables.cache is not None:
                weights = list(map(tables.cache.resident, weights))
        dtype = weights[0].dtype
        call = autograd.Call(
            self.router,
            routed,
            weights,
            Dtypes(layer.output_dtype or dtype, self._message_dtype, compute_dtype(dtype)),
            *input.trained,
            layer.sparse,
            layer._stand_in() if input.trained.fused else None,
        )
        # Read anew, because a prefetch may have run without autograd.
        weighted = routed.bags.per_sample_weights is not None
        return autograd.lookup(call, input.read().per_sample_weights if weighted else None)

    def lookup_mapped(self, layer: Any, batch: JaggedBatch, call: MappedCall) -> Tensor:
        device = call.mapper.device(call.weights)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "sharded tables with raw ids or a cache wait for the device, so no CUDA graph can hold them"
            )
        if call.raw is not None:
            batch = map_raw_ids(layer, batch, call, self.ranks)
        fetch = partial(self._fetch, call, device) if call.mapper.has_caches else None
        return self.lookup(layer, batch, before_pooling=fetch)

    def _fetch(self, call: MappedCall, device: torch.device, routed: RoutedIds) -> None:
        """Each shard has its own cache. If one overflows, all ranks raise."""
        for exchange, cache in self._cached():
            rows, order = exchange.requested_rows(routed, cache)
            slots = call.slots(exchange.tables, rows)
            routed.slots[exchange.kind] = (
                slots if order is None else torch.empty_like(slots).index_put_((order,), slots)
            )
        error = None
        try:
            raise_reported(device, wait=True)
        except NoRoomError as caught:
            error = caught
        refusals = [refused for (refused,) in self.ranks.gather_numbers([error is not None], device)]
        if any(refusals):
            self.ranks.raise_from(refusals.index(1), error, device, NoRoomError)
        call.commit()

    def prefetch(self, layer: Any, *arguments: Any) -> None:
        # Raw ids travel as rows, which only their call gives them. And tensors that are made under inference
        # mode do not count their changes, so the call could not tell whether the ids are still the same.
        if not (any(tables.raw_tables for tables in self.sets) or torch.is_inference_mode_enabled()):
            self.router.prefetch(self.input_of(layer, layer._weights(), arguments))
            self.prefetch_deferred(layer)

    def prefetch_deferred(self, layer: Any, batch: JaggedBatch | None = None) -> None:
        """Fetch the rows of the next prefetched call, unless the caches hold those of an earlier one."""
        cached = self._cached()
        if cached and not cached[0][1].is_ahead and (routed := self.router.upcoming()) is not None:
            for exchange, cache in cached:
                rows, _ = exchange.requested_rows(routed, cache)
                layer._mapper.prefetch(exchange.tables, layer._weights(), lambda rows=rows: rows)

    def read_rows(self, table: int, rows: Tensor, read_shard: Callable[[Tensor], Tensor]) -> Tensor:
        """Rows of a whole table. Every rank fills in what its shard has of all ranks' rows."""
        ranks, placement = self.ranks, self.placements[table]
        if (shard := placement.shard(ranks.rank)).replicated:
            return read_shard(rows)
        counts = [count for (count,) in ranks.gather_numbers([len(rows)], rows.device)]
        wanted = ranks.all_gather(rows, counts) - shard.first_row
        is_local = (wanted >= 0) & (wanted % shard.row_step == 0) & (wanted < shard.rows * shard.row_step)
        local = read_shard(wanted[is_local] // shard.row_step)
        values = local.new_zeros((len(wanted), placement.spec.embedding_dim))
        values[is_local, shard.region[1]] = local
        return ranks.sum_(values).split(counts)[ranks.rank]

    def gather(self, table: int, weight: Tensor) -> Tensor:
        """A copy of a whole table, from each rank's `weight`."""
        if (placement := self.placements[table]).sharding == "replicated":
            return weight.clone()
        full = weight.new_empty(self.layout.shapes[table], device=HOST if placement.spec.cache_rows else None)
        full[placement.shard(self.ranks.rank).region] = weight
        for rank in range(self.ranks.size):
            # In blocks, because a table on the host may travel through the GPU.
            for block in full[placement.shard(rank).region].split(8 * VALUES_PER_BLOCK // full.shape[1] + 1):
                self.ranks.broadcast_(block, rank)
        return full
