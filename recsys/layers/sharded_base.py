"""What the sharded layers share: making a plan and its shards, and routing a call around the engine."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recsys.devices import HOST, device_memory
from recsys.distributed.ddp import HoldsShards, protect_shards_from_ddp
from recsys.distributed.planner import Plan, check_fit, plan_sharding
from recsys.distributed.ranks import Ranks
from recsys.distributed.shard_state import as_shard, own_part
from recsys.kernels.common.arguments import Bags, compute_dtype
from recsys.layers import sharded_lookup
from recsys.layers.base import TableLayer, TableSet, is_fused
from recsys.layers.courier import Courier, Order
from recsys.layers.initialization import VALUES_PER_BLOCK, draw_seed
from recsys.layers.interop import adapt_torch
from recsys.layers.lanes import Parcel, Types, block_of
from recsys.ops.layout import Layout, Table, layout_of
from recsys.tables import TableSpec
from recsys.torch_private import as_plain_tensors, never_compiled

MESSAGE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
PlanLike = Plan | str | Mapping[str, str] | None


class ShardedLayer(TableLayer, HoldsShards):
    """`_tables` describes the whole tables, and serves the lookup itself when there are no `_ranks`."""

    plan: Plan
    _tables: TableSet
    _names: tuple[str, ...]  # of the parameters

    def _place(
        self,
        specs: Sequence[TableSpec],
        layout: Layout,
        request: tuple[PlanLike, Any, torch.dtype | None],
        device: Any,
        dtype: torch.dtype | None,
    ) -> list[tuple[int, int]]:
        """Settle the plan, and return the shapes of this rank's shards. Allocates none of them.

        `request` has the plan, the process group and the type of the messages.
        """
        plan, group, self._message_dtype = request
        protect_shards_from_ddp()
        like = torch.empty(0, device=device, dtype=dtype)
        self._ranks = ranks = Ranks.of(group)
        self._rank, size = (0, 1) if ranks is None else (ranks.rank, ranks.size)
        memory = device_memory(like.device)
        if ranks is not None:
            # Before anything can raise, so that a rank with other arguments does not leave the rest waiting.
            given: object = plan._placements if isinstance(plan, Plan) else plan
            given = sorted(given.items()) if isinstance(given, Mapping) else given
            fingerprint = zlib.crc32(repr((specs, given, like.dtype, self._message_dtype)).encode())
            fingerprints, memories = zip(
                *ranks.gather_numbers([fingerprint, memory or 0], like.device), strict=True
            )
            if differing := [rank for rank, other in enumerate(fingerprints) if other != fingerprints[0]]:
                raise ValueError(f"the ranks {differing} were given other tables, dtype or plan than rank 0")
            memory = min(filter(None, memories), default=None)

        if self._message_dtype not in MESSAGE_DTYPES:
            raise TypeError(f"message_dtype must be one of {MESSAGE_DTYPES}, got {self._message_dtype}")
        if not isinstance(plan, Plan):
            plan = plan_sharding(
                specs, world_size=size, memory_per_device=memory, dtype=like.dtype, overrides=plan
            )
        elif plan.world_size != size:
            raise ValueError(f"the plan is for a world size of {plan.world_size}, but the layer's is {size}")
        elif (planned := list(plan.specs)) != list(specs):
            raise ValueError(f"the plan is for other tables: {planned}, not {list(specs)}")
        self.plan = plan = plan._for_dtype(like.dtype)
        check_fit(plan, memory, None if like.is_meta else device_memory(HOST))
        if ranks is not None:
            adapt_torch()
            self._courier = Courier(layout, plan._placements, ranks)
            # Whole tables on other ranks, which optimizers must accept all the same.
            served = {table for lane in self._courier.lanes for table in lane.members}
            absent = [table for table in range(len(specs)) if table not in served]
            blocks = [block_of(plan._placements[table], ranks.rank) for table in absent]
            self._absent = TableSet(layout_of(blocks), ranks=ranks), absent
        shards = [placement.shard(self._rank) for placement in plan._placements]
        return [(shard.rows, shard.dim) for shard in shards]

    def _weights(self) -> list[Tensor]:
        return [self._parameters[name] for name in self._names]  # type: ignore[misc]

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        weights = self._weights()
        if self._ranks is None:
            return [(self._tables, weights)]
        sets = [*((lane.tables, lane.members) for lane in self._courier.lanes), self._absent]
        return [(tables, [weights[table] for table in members]) for tables, members in sets if members]

    def _parts_and_seed(self) -> tuple[list[Table], int]:
        """This rank's shards, and the seed that all ranks fill theirs from."""
        seed = draw_seed()
        if self._ranks is not None:
            (seed,) = self._ranks.gather_numbers([seed], self._device)[0]
        return [block_of(placement, self._rank) for placement in self.plan._placements], seed

    @torch.no_grad()
    def _gather(self, table: int) -> Tensor:
        self._check_before_reading()
        weight, placement = self._weights()[table], self.plan._placements[table]
        if self._ranks is None or placement.sharding == "replicated":
            return weight.clone()
        full = weight.new_empty(
            self._tables.layout.shapes[table], device=HOST if placement.spec.cache_rows else None
        )
        full[placement.shard(self._rank).region] = weight
        for rank in range(self._ranks.size):
            # In blocks, because a table on the host may travel through the GPU.
            for block in full[placement.shard(rank).region].split(8 * VALUES_PER_BLOCK // full.shape[1] + 1):
                self._ranks.broadcast_(block, rank)
        return full

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._ranks is not None and not keep_vars:
            for name, placement in zip(self._names, self.plan._placements, strict=True):
                destination[prefix + name] = as_shard(destination[prefix + name], placement, self._rank)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict, assigned = dict(state_dict), args[0].get("assign_to_params_buffers", False)
        for name, placement in zip(self._names, self.plan._placements, strict=True):
            if self._ranks is not None and isinstance(given := state_dict.get(prefix + name), Tensor):
                device = given.device if self._device.type == "meta" else self._device
                block = own_part(f"table {placement.spec.name!r}", given, placement, self._ranks, device)
                state_dict[prefix + name] = (
                    own_copy(block) if assigned and block.shape != given.shape else block
                )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def replay_was_refused(self) -> bool:
        """Whether a replayed CUDA graph met bad input, or more ids than it has room for, on any rank.

        That step changed no table. Run it again eagerly, which raises the error or makes room, and capture
        anew. Waits only until the graph has exchanged its ids, and gives every rank the same answer.
        """
        return self._ranks is not None and self._courier.was_refused(self._device)

    def _order(
        self, arguments: tuple[Any, ...], read: Callable[[], Bags]
    ) -> tuple[Order, list[Tensor], list[int]]:
        """With the weights, and which of them this call trains."""
        weights = self._weights()
        training = torch.is_grad_enabled()
        trained = [at for at, weight in enumerate(weights) if training and weight.requires_grad]
        return (
            Order(arguments, read, self._device if self._staged else weights[0].device, len(trained)),
            weights,
            trained,
        )

    @never_compiled
    def _prefetch(self, arguments: tuple[Any, ...], read: Callable[[], Bags]) -> None:
        if self._ranks is not None:
            with as_plain_tensors():
                self._courier.prefetch(self._order(arguments, read)[0])

    # Its collectives and its wait for the headers have no place in a compiled graph.
    @never_compiled
    def _lookup_across_ranks(
        self,
        arguments: tuple[Any, ...],
        read: Callable[[], Bags],
        output_dtype: torch.dtype | None,
        before_pooling: Callable[[Parcel], None] | None = None,
    ) -> Tensor:
        """`read` turns the `arguments` into bags, and may raise on one rank alone."""
        order, weights, trained = self._order(arguments, read)
        parcel = self._courier.deliver(order)
        if before_pooling is not None:
            before_pooling(parcel)
        for lane in self._courier.lanes:
            lane.tables.pending.drop_lapsed()
        fused = {table for table in trained if is_fused(weights[table]) or table in self._staged}
        dtype = weights[0].dtype
        call = sharded_lookup.Call(
            self._courier,
            parcel,
            weights if parcel.resident is None else parcel.resident,
            Types(output_dtype or dtype, self._message_dtype, compute_dtype(dtype)),
            fused,
            [table for table in trained if table not in fused],
            self.sparse,
            self._stand_in() if fused else None,
        )
        # Read anew, because a prefetch may have run without autograd.
        weighted = parcel.bags.per_sample_weights is not None
        return sharded_lookup.lookup(call, read().per_sample_weights if weighted else None)


def own_copy(block: Tensor) -> Tensor:
    """A shard that does not keep the whole table alive."""
    return block.detach().clone(memory_format=torch.contiguous_format)
