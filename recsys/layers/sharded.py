"""Embedding bags whose tables are spread over the ranks of a process group."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recsys.distributed.placement import Shard
from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import Bags
from recsys.layers.base import TableSet
from recsys.layers.collection import EmbeddingBagCollection
from recsys.layers.initialization import initialize
from recsys.layers.inputs import bags_from_arguments
from recsys.layers.lanes import Parcel, RowLane
from recsys.layers.sharded_base import PlanLike, ShardedLayer, own_copy
from recsys.layers.sharded_staged import StagedShards
from recsys.layers.single import single_table_name
from recsys.ops.embedding import custom_ops
from recsys.ops.embedding.passes import check_dtype
from recsys.ops.layout import Layout, Table, layout_of
from recsys.tables import TableSpec


class ShardedEmbeddingBagCollection(StagedShards, EmbeddingBagCollection):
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
        self._request = (plan, process_group, message_dtype)
        super().__init__(specs, **options)

    def _shapes(self, layout: Layout, device: Any, dtype: torch.dtype | None) -> list[tuple[int, int]]:
        return self._place(self.specs, layout, self.__dict__.pop("_request"), device, dtype)

    def reset_parameters(self) -> None:
        self._fill(*self._parts_and_seed())

    def shard(self, name: str) -> Shard:
        """Where `table(name)` lies in the whole: `first_row`, `rows`, `first_column`, `dim`, `replicated`."""
        return self.plan.shard(name, self._rank)

    def full_weight(self, name: str) -> Tensor:
        """A copy of the whole table `name`, on every rank. Every rank must call it."""
        self.table(name)  # refuses an unknown name, and brings a cached shard up to date
        return self._gather(self._names.index(name))

    def full_state_dict(self) -> dict[str, Tensor]:
        """A copy of the unsharded layer's, which loads under any plan. Every rank must call it."""
        return {name: self.full_weight(name) for name in self._names} | deepcopy(self._map_state())

    def forward(self, batch: JaggedBatch) -> Any:
        if self._ranks is None:
            return super().forward(batch)
        if self._staged:
            return self._forward_staged_across_ranks(batch)
        return self._results(batch, self._lookup_across_ranks(*self._reading(batch), self.output_dtype))

    def prefetch(self, batch: JaggedBatch) -> None:
        """Start to exchange a later call's ids, and to fetch its cached rows. All ranks call it, or none."""
        if self._ranks is None:
            super().prefetch(batch)
        elif self._raw is None:  # Raw ids travel as the rows that only their call gives them.
            self._prefetch(*self._reading(batch))
            if self._staged:
                self._prefetch_rows()

    def _reading(self, batch: JaggedBatch) -> tuple[tuple[Any, ...], Callable[[], Bags]]:
        tensors = (batch.values, batch.offsets, batch.weights) if isinstance(batch, JaggedBatch) else ()
        return (batch, *tensors), lambda: self._bags(batch)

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
        self._spec = spec = TableSpec(
            single_table_name(num_embeddings, embedding_dim),
            num_embeddings=num_embeddings,
            embedding_dim=embedding_dim,
            mode=mode,
            padding_idx=padding_idx,
            scale_grad_by_freq=scale_grad_by_freq,
        )
        layout = layout_of([Table.from_spec(spec)], out_of_range=out_of_range)
        if _weight is not None:
            if _weight.shape != layout.shapes[0]:
                raise ValueError(f"the weight has shape {tuple(_weight.shape)}, not {layout.shapes[0]}")
            device, dtype = _weight.device if device is None else device, dtype or _weight.dtype
        check_dtype("dtype", dtype)
        self.max_norm, self.norm_type, self.sparse = max_norm, norm_type, sparse
        self.include_last_offset = include_last_offset
        request = ({spec.name: sharding}, process_group, message_dtype)
        (shape,) = self._place([spec], layout, request, device, dtype)
        self._check_max_norm()
        if _weight is None:
            self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.reset_parameters()
        else:
            block = _weight.detach() if self._ranks is None else own_copy(_weight[self.shard().region])
            self.weight = nn.Parameter(block.to(device=device, dtype=dtype).contiguous())
        self._tables = TableSet(layout)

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
        (part,), seed = self._parts_and_seed()
        initialize(self.weight, part, self._spec, _standard_normal, seed)

    def shard(self) -> Shard:
        """Where `weight` lies in the whole: `first_row`, `rows`, `first_column`, `dim`, `replicated`."""
        return self.plan.shard(self._spec.name, self._rank)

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
            renormalize = None if self.max_norm is None else self._renormalize_shard
            return self._lookup_across_ranks(arguments, lambda: self._read(*arguments), None, renormalize)
        bags, weight = self._read(*arguments), self.weight
        if self.max_norm is not None and bags.ids.device == weight.device:
            self._renormalize(bags.ids)
        return self._lookup(self._tables, [weight], bags, weight.dtype)

    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> None:
        """Start to exchange the ids of a later call with these tensors. Every rank must call it, or none."""
        arguments = (input, offsets, per_sample_weights)
        self._prefetch(arguments, lambda: self._read(*arguments))

    def _read(self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Bags:
        return bags_from_arguments(self._spec.name, self, input, offsets, per_sample_weights)

    def _check_max_norm(self) -> None:
        if self.max_norm is not None and self.sharding in ("column", "replicated"):
            raise ValueError(
                f"max_norm needs one rank to hold a whole row and see all its lookups, which "
                f'sharding={self.sharding!r} does not give; use "row" or "table"'
            )

    def _renormalize_shard(self, parcel: Parcel) -> None:
        (lane,) = self._courier.lanes
        if lane.members:
            self._renormalize(lane.rows(parcel))
        if isinstance(lane, RowLane) and self.padding_idx is not None:
            # No request holds the padding row, but torch renormalizes it like any other that is named.
            named = lane.ranks.sum_((parcel.bags.ids == self.padding_idx).sum())
            if (row := lane.layout.tables[0].padding_idx) is not None and named:
                self._renormalize(named.new_tensor([row]))

    def _renormalize(self, ids: Tensor) -> None:
        with torch.no_grad():
            custom_ops.renormalize(self.weight, ids, self.max_norm, self.norm_type)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}, sharding={self.sharding!r}"
