"""What the sharded layers share: making a plan and its shards, and routing a call around the engine."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recsys.devices import device_memory
from recsys.distributed.ddp import HoldsShards, protect_shards_from_ddp
from recsys.distributed.dispatch import Dispatch
from recsys.distributed.planner import Plan, check_fit, plan_sharding
from recsys.distributed.ranks import INPUT_ERRORS, Ranks
from recsys.distributed.routes import Routes
from recsys.distributed.sorting import sort_ids
from recsys.kernels.arguments import Bags, compute_dtype
from recsys.layers import sharded_lookup
from recsys.layers.base import TableLayer, TableSet, is_fused
from recsys.layers.initialization import Initializer, draw_seed, initialize
from recsys.layers.shard_sets import block_of, group_shards
from recsys.ops.layout import Layout
from recsys.ops.rows import checked_bags
from recsys.ops.torch_pooling import checked_offsets, ids_in_table
from recsys.tables import TableSpec
from recsys.torch_private import never_compiled

PlanLike = Plan | str | Mapping[str, str] | None


class ShardedLayer(TableLayer, HoldsShards):
    """`_tables` describes the whole tables, and serves the lookup itself when there are no `_ranks`."""

    plan: Plan
    _tables: TableSet
    _names: tuple[str, ...]  # of the parameters

    def _place(
        self, specs: Sequence[TableSpec], plan: PlanLike, group: Any, device: Any, dtype: torch.dtype | None
    ) -> list[tuple[int, int]]:
        """Settle the plan, and return the shapes of this rank's shards. Allocates none of them."""
        protect_shards_from_ddp()
        like = torch.empty(0, device=device, dtype=dtype)
        self._ranks = ranks = Ranks.of(group)
        self._rank, size = (0, 1) if ranks is None else (ranks.rank, ranks.size)
        memory = device_memory(like.device)
        if ranks is not None:
            # Before anything can raise, so that a rank with other arguments does not leave the rest waiting.
            given: object = plan._placements if isinstance(plan, Plan) else plan
            given = sorted(given.items()) if isinstance(given, Mapping) else given
            fingerprint = zlib.crc32(repr((specs, given, like.dtype)).encode())
            fingerprints, memories = zip(
                *ranks.gather_numbers([fingerprint, memory or 0], like.device), strict=True
            )
            if differing := [rank for rank, other in enumerate(fingerprints) if other != fingerprints[0]]:
                raise ValueError(f"the ranks {differing} were given other tables, dtype or plan than rank 0")
            memory = min(filter(None, memories), default=None)

        if not isinstance(plan, Plan):
            plan = plan_sharding(
                specs, world_size=size, memory_per_device=memory, dtype=like.dtype, overrides=plan
            )
        elif plan.world_size != size:
            raise ValueError(f"the plan is for a world size of {plan.world_size}, but the layer's is {size}")
        elif (planned := [placement.spec for placement in plan._placements]) != list(specs):
            raise ValueError(f"the plan is for other tables: {planned}, not {list(specs)}")
        self.plan = plan = plan._for_dtype(like.dtype)
        check_fit(plan, memory)
        if ranks is not None:
            self._routes = Routes(plan._placements)
            self._sets = group_shards(plan._placements, self._routes, ranks)
        shards = [placement.shard(self._rank) for placement in plan._placements]
        return [(shard.rows, shard.dim) for shard in shards]

    def _weights(self) -> list[Tensor]:
        return [self._parameters[name] for name in self._names]  # type: ignore[misc]

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        weights = self._weights()
        if self._ranks is None:
            return [(self._tables, weights)]
        return [
            (shards.tables, [weights[table] for table in shards.members]) for shards in self._sets if shards
        ]

    def _initialize(self, init: Initializer) -> None:
        seed, weights = draw_seed(), self._weights()
        if self._ranks is not None:
            (seed,) = self._ranks.gather_numbers([seed], weights[0].device)[0]
        for weight, placement in zip(weights, self.plan._placements, strict=True):
            initialize(weight, block_of(placement, self._rank), placement.spec, init, seed)

    @torch.no_grad()
    def _gather(self, table: int) -> Tensor:
        weight, placement = self._weights()[table], self.plan._placements[table]
        if self._ranks is None or placement.sharding == "replicated":
            return weight.clone()
        full = weight.new_empty(self._tables.layout.shapes[table])
        full[placement.shard(self._rank).region] = weight
        for rank in range(self._ranks.size):
            self._ranks.broadcast_(full[placement.shard(rank).region], rank)
        return full

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict, assigned = dict(state_dict), args[0].get("assign_to_params_buffers", False)
        for name, placement, shape in zip(
            self._names, self.plan._placements, self._tables.layout.shapes, strict=True
        ):
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.shape == shape != self._parameters[name].shape:  # type: ignore[union-attr]
                block = given.detach()[placement.shard(self._rank).region]
                state_dict[prefix + name] = own_copy(block) if assigned else block
        super()._load_from_state_dict(state_dict, prefix, *args)

    # Its collectives and its host sync have no place in a compiled graph.
    @never_compiled
    def _lookup_across_ranks(
        self,
        read_arguments: Callable[[], Bags],
        output_dtype: torch.dtype | None,
        before_pooling: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """`read_arguments` may raise on one rank alone. `before_pooling` gets the ids of the owned set."""
        assert self._ranks is not None
        layout, weights = self._tables.layout, self._weights()
        device, error = weights[0].device, None
        try:
            bags = checked_bags(layout, read_arguments())
            if bags.ids.device != device:
                name = layout.tables[0].name
                raise ValueError(f"table {name!r} is on {device}, but the ids are on {bags.ids.device}")
        except INPUT_ERRORS as caught:
            error, bags = caught, Bags(torch.empty(0, dtype=torch.int64, device=device), None, None, 0)
        source = sort_ids(
            self._routes,
            bags,
            ignore_bad_ids=layout.out_of_range == "ignore",
            send_padding=before_pooling is not None,
        )
        if error is not None:
            source.faulty.fill_(True)

        trained = [
            table for table, weight in enumerate(weights) if weight.requires_grad and torch.is_grad_enabled()
        ]
        dispatch = Dispatch(
            self._ranks,
            self._routes,
            source,
            bags.per_sample_weights,
            trained_tables=len(trained),
            explain=lambda: error or _fault_in(layout, bags),
        )
        with torch.no_grad():
            delivered = dispatch.deliver(bags.per_sample_weights, compute_dtype(weights[0].dtype))
            if before_pooling is not None:
                before_pooling(delivered[0].ids)
        for shards in filter(None, self._sets):
            shards.tables.pending.drop_lapsed()
        fused = [table for table in trained if is_fused(weights[table])]
        call = sharded_lookup.Call(
            dispatch,
            self._sets,
            delivered,
            weights,
            output_dtype or weights[0].dtype,
            fused,
            [table for table in trained if not is_fused(weights[table])],
            self.sparse,
            self._stand_in() if fused else None,
        )
        return sharded_lookup.lookup(call, bags.per_sample_weights)


def own_copy(block: Tensor) -> Tensor:
    """A shard that does not keep the whole table alive."""
    return block.detach().clone(memory_format=torch.contiguous_format)


def _fault_in(layout: Layout, bags: Bags) -> Exception:
    """The error that an unsharded lookup gives for these bags."""
    try:
        offsets = checked_offsets(layout, bags)[:: bags.batch_size].tolist()
        for feature, table in enumerate(layout.feature_tables):
            ids_in_table(layout, table, bags.ids[offsets[feature] : offsets[feature + 1]].long())
    except INPUT_ERRORS as error:
        return error
    raise AssertionError("the ids were flagged as faulty, but all are in range")
