"""Many tables, looked up and pooled in one launch."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from recsys.devices import HOST, device_memory
from recsys.distributed.planner import check_fit, plan_sharding
from recsys.jagged import JaggedBatch
from recsys.layers.base import TableLayer, is_fused
from recsys.layers.base_collection import BaseCollection
from recsys.layers.id_mapper import IdMapper, MappedCall
from recsys.layers.initialization import Initializer, draw_seed, initialize, initialize_raw, uniform_by_rows
from recsys.layers.local_tables import LocalTables
from recsys.layers.torch_patches import refuse_averaging_raw_ids
from recsys.ops.embedding.passes import check_dtype
from recsys.ops.id_map.host_memory import HostRows, host_zeros, up_to_date
from recsys.ops.layout import Layout, Table, layout_of
from recsys.tables import TableSpec
from recsys.torch_private import as_plain_tensors, never_compiled


class TrainableCollection(BaseCollection, TableLayer):  # type: ignore[misc]
    """A parameter for each table, an `IdMapper`, and `_tables` to look the rows up, here or over ranks.

    The parameter of a cached table is on the host, and kernels are given the cache in its place.
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        output_dtype: torch.dtype | None = None,
        sparse: bool = False,
        out_of_range: str = "error",
        init: Initializer = uniform_by_rows,
    ) -> None:
        super().__init__()
        self._set_specs(specs)
        check_dtype("dtype", dtype)
        check_dtype("output_dtype", output_dtype)
        layout = layout_of(map(Table.from_spec, self.specs), out_of_range=out_of_range)
        self.output_dtype, self.sparse, self._init = output_dtype, sparse, init
        self._mapped = frozenset(at for at, spec in enumerate(self.specs) if spec.raw_ids or spec.cache_rows)
        if sparse and self._mapped:
            raise ValueError(
                f"table {self._names[min(self._mapped)]!r}: raw_ids and cache_rows cannot go with "
                "sparse=True; such a table is trained by an optimizer from recsys.optim"
            )
        like = torch.empty(0, device=device, dtype=dtype)
        tables = self._make_tables(layout, like)
        for name, rows, dim, *_, cache_rows in tables.blocks:
            # Not register_parameter, which refuses a name such as "type" because modules have that method.
            self._parameters[name] = nn.Parameter(
                host_zeros((rows, dim), like.dtype, like.device) if cache_rows else like.new_empty(rows, dim)
            )
        self._tables, self._mapper = tables, IdMapper(self.specs, layout, tables.sets, like.device)
        if self._mapper.raw is not None:
            refuse_averaging_raw_ids()
        self.reset_parameters()

    def _make_tables(self, layout: Layout, like: Tensor) -> Any:
        """Raises, before any weight is allocated, if they cannot fit on the device of `like`."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        # A table may share its name with an attribute, such as "features". Neither must replace the other.
        if name in self.__dict__ and name in self.__dict__.get("_parameters", ()):
            (self._parameters if isinstance(value, nn.Parameter) else self.__dict__)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, batch: JaggedBatch) -> Any:
        if self._mapped:
            return self._forward_mapped(batch)
        return self._results(batch, self._tables.lookup(self, batch))

    @never_compiled
    def _forward_mapped(self, batch: JaggedBatch) -> Any:
        with as_plain_tensors():
            call = MappedCall(self._mapper, self._weights(), self.training)
            try:
                output = self._tables.lookup_mapped(self, batch, call)
            except BaseException:
                call.roll_back()
                raise
            # Another rank's batch may have weights.
            call.pin(output, self._mapped, batch.weights is not None or self._tables.ranks is not None)
            self._tables.prefetch_deferred(self, batch)
            return self._results(batch, output)

    @never_compiled
    def prefetch(self, batch: JaggedBatch) -> None:
        """Begin to fetch the cached rows of a later call with `batch`. It changes no result.

        A sharded collection also begins to exchange its ids, so all ranks must call this, or none.
        """
        with as_plain_tensors():
            self._tables.prefetch(self, batch)

    def table(self, name: str) -> nn.Parameter:
        """The `[num_embeddings, embedding_dim]` parameter of the table `name`.

        With raw ids, the cold row and any for padding come first. A cached table is brought up to date.
        """
        weights = self._weights()
        weight = weights[self._index_of(name)]
        # A table with an ordinary gradient may be wanted in every step, which must not wait.
        if not (torch.is_grad_enabled() and weight.requires_grad) or is_fused(weight):
            self._check_before_reading()
        if self._mapped:
            self._mapper.write_back(weights, [weight])
        return weight  # type: ignore[return-value]

    def counters(self, name: str) -> dict[str, int]:
        """Waits for the device. Each rank counts its own cache.

        A raw-id table has `occupancy`, `admissions` and `evictions`; a cached one `cached`, `fetches` and
        `write_backs`. The first of each is in rows now, and the others in rows so far.
        """
        index, counts = self._index_of(name), dict[str, int]()
        self._check_before_reading()
        if self.specs[index].raw_ids:
            ids = self._raw_ids().hash_map.counters(index)
            counts.update(occupancy=ids.filled, admissions=ids.admissions, evictions=ids.evictions)
        for tables, cache in self._mapper.cached():
            if index in tables.members and (at := tables.members.index(index)) in cache.tables:
                rows = cache.hash_map.counters(at)
                counts.update(cached=rows.filled, fetches=rows.admissions, write_backs=rows.evictions)
        return counts

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, bool]:
        values = self._mapper.read(self._weights(), index, rows)
        return values.to(self.output_dtype or values.dtype), True

    def _on_new_state(self) -> None:
        if self._mapper.raw is not None:
            self._mapper.plan_resets(self._raw_ids(), self._weights())

    @torch.no_grad()
    def reset_parameters(self) -> None:
        seed = draw_seed(self._tables.ranks, self._device)
        self._before_overwriting(self._names)
        tables = zip(self.specs, self._tables.blocks, self._weights(), strict=True)
        with as_plain_tensors():
            for index, (spec, block, weight) in enumerate(tables):
                if spec.raw_ids:
                    self._raw_ids().restart(index, initialize_raw(weight, block, spec, self._init, seed))
                else:
                    initialize(weight, block, spec, self._init, seed, self._device)
        self._refresh_caches()

    def _before_overwriting(self, names: Iterable[str]) -> None:
        # A recorded gradient is by row, and would train whichever id had the row next.
        if not set(names).isdisjoint(self._raw_names()) and self._mapper.has_pending_gradients():
            raise RuntimeError(
                "a raw-id table cannot be loaded or reset while a gradient awaits its step; take the step "
                "first, or call zero_grad()"
            )
        for _, cache in self._mapper.cached():
            cache.wait(on_host=True)

    def _refresh_caches(self) -> None:
        """After the weights were overwritten. Not left to the next call, which a CUDA graph may replay."""
        for tables, weights in self._table_sets():
            tables.resident(weights, loaded=True)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._mapper.write_back(weights := self._weights(), weights)
        with as_plain_tensors():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._before_overwriting(name for name in self._names if prefix + name in state_dict)
        state_dict = {
            key: up_to_date(value) if isinstance(value, HostRows) else value
            for key, value in state_dict.items()
        }
        with as_plain_tensors():
            super()._load_from_state_dict(state_dict, prefix, *args)
        if any(cache.device != self._device for _, cache in self._mapper.cached()):  # assigned, from "meta"
            self._mapper.make_caches(self._device)
        self._refresh_caches()

    def __getstate__(self) -> dict[str, Any]:
        self._mapper.write_back(weights := self._weights(), weights)
        return super().__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its kin move a cached table's cache, and leave the table on the host."""
        if not (cached := list(self._mapper.cached())):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        weights = self._weights()
        like = fn(torch.empty(0, dtype=weights[0].dtype, device=self._device))
        hosts = {id(tables.select(weights)[at]) for tables, cache in cached for at in cache.tables}
        if changed := (like.device, like.dtype) != (self._device, weights[0].dtype):
            if any(tables.pending for tables, _ in cached):
                raise RuntimeError(
                    "a cached table cannot move while a gradient awaits its step; take the step first"
                )
            self._mapper.write_back(weights)

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in hosts or like.is_meta:
                return fn(tensor)
            if not changed:
                return tensor
            host = host_zeros(tensor.shape, like.dtype, like.device)
            return host if tensor.is_meta else host.copy_(tensor)

        with as_plain_tensors():
            super()._apply(convert, recurse)
        if changed:
            self._mapper.make_caches(like.device)
        return self

    def extra_repr(self) -> str:
        return "\n".join(
            f"{spec.name}: {spec.num_embeddings} x {spec.embedding_dim}, {spec.mode}"
            + ", raw ids" * spec.raw_ids
            + f", {spec.cache_rows} cached" * bool(spec.cache_rows)
            for spec in self.specs
        )


class EmbeddingBagCollection(TrainableCollection):
    """Pools a `JaggedBatch` into `[batch, output_dim]`: each feature's vector, in the order of the specs.

    Each table is one parameter, named after it. If a table has `unpooled` features, a call returns
    `Embeddings`.

    Args:
        specs: The tables.
        dtype: Of the tables: fp32, fp16, bf16 or fp64. Sums are taken in fp32 (fp64 for fp64).
        output_dtype: Of the output. By default that of the tables.
        sparse: Give sparse COO gradients. Tables under a `recsys.optim` optimizer get neither kind.
        out_of_range: `"error"`, or `"ignore"` to treat ids outside a table as padding.
        init: `init(block, spec)` fills a block of a table's rows with random values, in place. By default
            they are uniform in ±1/sqrt(rows). The padding row starts at zero.
    """

    def _make_tables(self, layout: Layout, like: Tensor) -> LocalTables:
        plan = plan_sharding(self.specs, world_size=1, dtype=like.dtype)
        check_fit(plan, device_memory(like.device), None if like.is_meta else device_memory(HOST))
        return LocalTables(layout)
