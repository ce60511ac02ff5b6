"""The sharded layers. Each holds `ShardedTables`, and the collection an `IdMapper` in front of them."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recsys.devices import HOST, device_memory
from recsys.distributed.ddp import HoldsShards, protect_shards_from_ddp
from recsys.distributed.placement import Shard
from recsys.distributed.planner import Plan, check_fit, plan_sharding
from recsys.distributed.ranks import Ranks
from recsys.distributed.shard_state import as_shard, local_part
from recsys.kernels.common.arguments import Bags
from recsys.layers.base import TableLayer
from recsys.layers.collection import TrainableCollection
from recsys.layers.initialization import draw_seed, initialize
from recsys.layers.inputs import bags_from_arguments
from recsys.layers.local_tables import LocalTables
from recsys.layers.sharded.exchanges import RoutedIds, RowExchange
from recsys.layers.sharded.tables import ShardedTables
from recsys.layers.single import renormalize, single_table_spec
from recsys.layers.torch_patches import patch_torch
from recsys.ops.embedding.passes import check_dtype
from recsys.ops.layout import Layout, Table, layout_of
from recsys.tables import TableSpec
from recsys.torch_private import never_compiled

MESSAGE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
PlanLike = Plan | str | Mapping[str, str] | None


class ShardedLayer(TableLayer, HoldsShards):
    """Its `_tables` are `ShardedTables`, or `LocalTables` if there is no process group."""

    plan: Plan

    def _place(
        self,
        specs: Sequence[TableSpec],
        layout: Layout,
        like: Tensor,
        plan: PlanLike,
        group: Any,
        message_dtype: torch.dtype | None,
    ) -> LocalTables | ShardedTables:
        """Settle the plan for weights of the device and type of `like`. Allocates none of them."""
        protect_shards_from_ddp()
        self._ranks = ranks = Ranks.of(group)
        size, memory = 1 if ranks is None else ranks.size, device_memory(like.device)
        if ranks is not None:
            # Before anything can raise, so that a rank with other arguments does not leave the rest waiting.
            choices: object = plan._placements if isinstance(plan, Plan) else plan
            choices = sorted(choices.items()) if isinstance(choices, Mapping) else choices
            fingerprint = zlib.crc32(repr((specs, choices, like.dtype, message_dtype)).encode())
            fingerprints, memories = zip(
                *ranks.gather_numbers([fingerprint, memory or 0], like.device), strict=True
            )
            if differing := [rank for rank, other in enumerate(fingerprints) if other != fingerprints[0]]:
                raise ValueError(f"the ranks {differing} were given other tables, dtype or plan than rank 0")
            memory = min(filter(None, memories), default=None)

        if message_dtype not in MESSAGE_DTYPES:
            raise TypeError(f"message_dtype must be one of {MESSAGE_DTYPES}, got {message_dtype}")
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
        if ranks is None:
            return LocalTables(layout)
        patch_torch()
        return ShardedTables(layout, plan._placements, ranks, message_dtype)

    def replay_was_refused(self) -> bool:
        """Whether a replayed CUDA graph met bad input, or more ids than it has room for, on any rank.

        That step changed no table. Run it again eagerly, which raises the error or makes room, and capture
        anew. Waits only until the graph has exchanged its ids, and gives every rank the same answer.
        """
        return self._ranks is not None and self._tables.router.was_refused(self._device)

    def _shard_of(self, name: str) -> Shard:
        return self.plan.shard(name, 0 if self._ranks is None else self._ranks.rank)

    @torch.no_grad()
    def _gather(self, table: int) -> Tensor:
        self._check_before_reading()
        weight = self._weights()[table]
        return weight.clone() if self._ranks is None else self._tables.gather(table, weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._ranks is not None and not keep_vars:
            for name, placement in zip(self._names, self.plan._placements, strict=True):
                destination[prefix + name] = as_shard(destination[prefix + name], placement, self._ranks.rank)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict, assigned = dict(state_dict), args[0].get("assign_to_params_buffers", False)
        for name, placement in zip(self._names, self.plan._placements, strict=True):
            if self._ranks is not None and isinstance(saved := state_dict.get(prefix + name), Tensor):
                device = saved.device if self._device.type == "meta" else self._device
                part = local_part(f"table {placement.spec.name!r}", saved, placement, self._ranks, device)
                state_dict[prefix + name] = (
                    _copy_out(part) if assigned and part.shape != saved.shape else part
                )
        super()._load_from_state_dict(state_dict, prefix, *args)


def _copy_out(part: Tensor) -> Tensor:
    """A shard that does not keep the whole table alive."""
    return part.detach().clone(memory_format=torch.contiguous_format)


class ShardedEmbeddingBagCollection(TrainableCollection, ShardedLayer):
    """An `EmbeddingBagCollection` over several ranks. Each passes its own examples and gets their outputs.

    Every rank must build it, call it and run its backward together. Table gradients are averaged over ranks.
    Each rank has a parameter for every table: its shard, which may be empty.

    Args:
        process_group: By default all ranks. With no group, the layer is an ordinary collection.
        plan: A `Plan`, one sharding for all tables, or a mapping of table names to shardings: `"row"`,
            `"interleaved"`, `"column"`, `"table"` or `"replicated"`. The planner places those that are left.
        message_dtype: Of the vectors and gradients that travel. By default they lose nothing on the way.
        options: Those of `EmbeddingBagCollection`.
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        *,
        process_group: "dist.ProcessGroup | None" = None,
        plan: PlanLike = None,
        message_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self._sharding_options = (plan, process_group, message_dtype)
        super().__init__(specs, **options)

    def _make_tables(self, layout: Layout, like: Tensor) -> LocalTables | ShardedTables:
        return self._place(self.specs, layout, like, *self.__dict__.pop("_sharding_options"))

    def shard(self, name: str) -> Shard:
        """Where `table(name)` lies in the whole: its rows and columns."""
        return self._shard_of(name)

    def full_weight(self, name: str) -> Tensor:
        """A copy of the whole table `name`, on every rank. Every rank must call it."""
        self.table(name)  # refuses an unknown name, and brings a cached shard up to date
        return self._gather(self._names.index(name))

    def full_state_dict(self) -> dict[str, Tensor]:
        """A copy of the unsharded layer's, which loads under any plan. Every rank must call it."""
        return {name: self.full_weight(name) for name in self._names} | deepcopy(self._map_state())

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, bool]:
        if self._ranks is None:
            return super()._read_rows(index, rows)
        values = self._tables.read_rows(index, rows, partial(self._mapper.read, self._weights(), index))
        return values.to(self.output_dtype or values.dtype), True

    def extra_repr(self) -> str:
        lines = zip(super().extra_repr().splitlines(), self.plan.shardings.values(), strict=False)
        return "\n".join(f"{line}, sharding={sharding!r}" for line, sharding in lines)


def _standard_normal(block: Tensor, spec: TableSpec) -> None:
    block.normal_()


def _fixed(name: str) -> Any:
    return property(lambda self: getattr(self._spec, name))


class ShardedEmbeddingBag(ShardedLayer):
    """`nn.EmbeddingBag` over several ranks. Each passes its own examples and gets their outputs.

    Every rank must build it, call it and run its backward together. `weight` is this rank's shard, and its
    gradient is averaged over ranks. Values start standard normal, whatever the sharding.

    Args:
        process_group: By default all ranks. With no group, the layer holds the whole table.
        sharding: `"row"`, `"interleaved"`, `"column"`, `"table"` (whole, on rank 0) or `"replicated"`.
        message_dtype: Of the vectors and gradients that travel. By default they lose nothing on the way.
        out_of_range: `"error"`, or `"ignore"` to treat ids outside the table as padding.
    """

    weight: nn.Parameter
    output_dtype = None
    _names = ("weight",)
    # The routes are built from these, so they are read-only.
    num_embeddings: int = _fixed("num_embeddings")
    embedding_dim: int = _fixed("embedding_dim")
    mode: str = _fixed("mode")
    padding_idx: int | None = _fixed("padding_idx")
    scale_grad_by_freq: bool = _fixed("scale_grad_by_freq")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
        sharding: str = "row",
        message_dtype: torch.dtype | None = None,
        out_of_range: str = "error",
    ) -> None:
        super().__init__()
        self._spec = spec = single_table_spec(
            num_embeddings, embedding_dim, mode, padding_idx, scale_grad_by_freq
        )
        layout = layout_of([Table.from_spec(spec)], out_of_range=out_of_range)
        if _weight is not None:
            if _weight.shape != layout.shapes[0]:
                raise ValueError(f"the weight has shape {tuple(_weight.shape)}, not {layout.shapes[0]}")
            device, dtype = _weight.device if device is None else device, dtype or _weight.dtype
        check_dtype("dtype", dtype)
        self.max_norm, self.norm_type, self.sparse = max_norm, norm_type, sparse
        self.include_last_offset = include_last_offset
        like = torch.empty(0, device=device, dtype=dtype)
        tables = self._place([spec], layout, like, {spec.name: sharding}, process_group, message_dtype)
        self._check_max_norm()
        if _weight is None:
            block = like.new_empty(self.shard().rows, self.shard().dim)
        else:
            block = _weight.detach() if self._ranks is None else _copy_out(_weight[self.shard().region])
        self.weight, self._tables = nn.Parameter(block.to(device=device, dtype=dtype).contiguous()), tables
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """Every rank passes the same whole table, and keeps a copy of its shard.

        `options` are the constructor's. With `device`, the whole table need not fit on it.
        """
        if embeddings.dim() != 2:
            raise ValueError(f"embeddings must be 2-D, got shape {tuple(embeddings.shape)}")
        rows, dim = embeddings.shape
        settings = (max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        layer = cls(rows, dim, *settings, embeddings, include_last_offset, padding_idx, **options)
        layer.weight.requires_grad_(not freeze)
        return layer

    @property
    def sharding(self) -> str:
        return self.plan.shardings[self._spec.name]

    @property
    def out_of_range(self) -> str:
        return self._tables.layout.out_of_range

    def reset_parameters(self) -> None:
        seed = draw_seed(self._ranks, self._device)
        initialize(self.weight, self._tables.blocks[0], self._spec, _standard_normal, seed, self._device)

    def shard(self) -> Shard:
        """Where `weight` lies in the whole: its rows and columns."""
        return self._shard_of(self._spec.name)

    def full_weight(self) -> Tensor:
        """A copy of the whole table, on every rank. Every rank must call it."""
        return self._gather(0)

    def full_state_dict(self) -> dict[str, Tensor]:
        """A copy of the unsharded layer's, which loads under any sharding. Every rank must call it."""
        return {"weight": self.full_weight()}

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        arguments = (input, offsets, per_sample_weights)
        if self.max_norm is not None:
            self._check_max_norm()
        if self._ranks is not None:
            hook = None if self.max_norm is None else self._renormalize_shard
            return self._tables.lookup(self, *arguments, before_pooling=hook)
        bags, weight = self._bags(*arguments), self.weight
        renormalize(self, weight, bags.ids)
        return self._tables.pool(self, [weight], bags, weight.dtype)

    @never_compiled
    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> None:
        """Start to exchange the ids of a later call with these tensors. Every rank must call it, or none."""
        if self._ranks is not None:
            self._tables.prefetch(self, input, offsets, per_sample_weights)

    def _bags(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Bags:
        return bags_from_arguments(self._spec.name, self, input, offsets, per_sample_weights)

    def _check_max_norm(self) -> None:
        if self.max_norm is not None and self.sharding in ("column", "replicated"):
            raise ValueError(
                f"max_norm needs one rank to hold a whole row and see all its lookups, which "
                f'sharding={self.sharding!r} does not give; use "row" or "table"'
            )

    def _renormalize_shard(self, routed: RoutedIds) -> None:
        (exchange,) = self._tables.router.exchanges
        if exchange.members:
            renormalize(self, self.weight, exchange.rows(routed))
        if isinstance(exchange, RowExchange) and self.padding_idx is not None:
            # No request holds the padding row, but torch renormalizes it like any other that is named.
            named = exchange.ranks.sum_((routed.bags.ids == self.padding_idx).sum())
            if (row := exchange.layout.tables[0].padding_idx) is not None and named:
                renormalize(self, self.weight, named.new_tensor([row]))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}, sharding={self.sharding!r}"
