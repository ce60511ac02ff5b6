"""Many tables, looked up and pooled in one launch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys.devices import HOST, device_memory
from recsys.distributed.planner import check_fit, plan_sharding
from recsys.jagged import JaggedBatch
from recsys.layers.base import TableSet, is_fused
from recsys.layers.initialization import Initializer, draw_seed, initialize, initialize_raw, uniform_by_rows
from recsys.layers.interop import refuse_averaging_raw_ids
from recsys.layers.staged import StagedTables
from recsys.ops.embedding.passes import check_dtype
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.host_memory import host_zeros
from recsys.ops.id_map.raw_ids import RawIds
from recsys.ops.layout import Layout, Table, layout_of
from recsys.tables import TableSpec, check_specs
from recsys.torch_private import as_plain_tensors


class EmbeddingBagCollection(StagedTables):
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
        self.specs = tuple(specs)
        check_specs(self.specs)
        check_dtype("dtype", dtype)
        check_dtype("output_dtype", output_dtype)
        layout = layout_of(map(Table.from_spec, self.specs), out_of_range=out_of_range)
        self._name_features(self.specs)
        self.output_dtype = output_dtype
        self.sparse = sparse
        self._init = init
        self._names = tuple(spec.name for spec in self.specs)
        self._staged = frozenset(at for at, spec in enumerate(self.specs) if spec.raw_ids or spec.cache_rows)
        if sparse and self._staged:
            raise ValueError(
                f"table {self._names[min(self._staged)]!r}: raw_ids and cache_rows cannot go with "
                "sparse=True; such a table is trained by an optimizer from recsys.optim"
            )
        like = torch.empty(0, device=device, dtype=dtype)
        for spec, shape in zip(self.specs, self._shapes(layout, device, dtype), strict=True):
            hosted = spec.cache_rows and all(shape)
            # Not register_parameter, which refuses a name such as "type" because modules have that method.
            self._parameters[spec.name] = nn.Parameter(
                host_zeros(shape, like.dtype, like.device) if hosted else like.new_empty(shape)
            )
        self._tables = TableSet(layout)
        for tables, _ in self._table_sets():
            if any(table.cache_rows for table in tables.layout.tables):
                tables.cache = Cache(tables.layout, like.device)
        if any(spec.raw_ids for spec in self.specs):
            self._raw = RawIds(self.specs, layout, like.device)
            refuse_averaging_raw_ids()
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        # A table may share its name with an attribute, such as "features". Neither must replace the other.
        if name in self.__dict__ and name in self.__dict__.get("_parameters", ()):
            (self._parameters if isinstance(value, nn.Parameter) else self.__dict__)[name] = value
        else:
            super().__setattr__(name, value)

    def _shapes(self, layout: Layout, device: Any, dtype: torch.dtype | None) -> list[tuple[int, int]]:
        """The shapes of the parameters. Raises, before any is allocated, if they cannot fit."""
        like = torch.empty(0, device=device, dtype=dtype)
        plan = plan_sharding(self.specs, world_size=1, dtype=like.dtype)
        check_fit(plan, device_memory(like.device), None if like.is_meta else device_memory(HOST))
        return layout.shapes

    def table(self, name: str) -> nn.Parameter:
        """The `[num_embeddings, embedding_dim]` parameter of the table `name`.

        With raw ids, the cold row and any for padding come first. A cached table is brought up to date.
        """
        weight = self._weights()[self._index_of(name)]
        # A table with an ordinary gradient may be wanted in every step, which must not wait.
        if not (torch.is_grad_enabled() and weight.requires_grad) or is_fused(weight):
            self._check_before_reading()
        self._write_back([weight])
        return weight  # type: ignore[return-value]

    def reset_parameters(self) -> None:
        self._fill(self._tables.layout.tables, draw_seed())

    @torch.no_grad()
    def _fill(self, parts: Sequence[Table], seed: int) -> None:
        self._check_rows_may_change_hands()
        self._wait_for_caches()
        for index, (spec, part, weight) in enumerate(zip(self.specs, parts, self._weights(), strict=True)):
            with as_plain_tensors():
                if spec.raw_ids:
                    self._raw_ids().restart(index, initialize_raw(weight, part, spec, self._init, seed))
                else:
                    initialize(weight, part, spec, self._init, seed, self._device)
        self._read_again()

    def forward(self, batch: JaggedBatch) -> Any:
        if self._staged:
            return self._forward_staged(batch)
        bags, weights = self._bags(batch), self._weights()
        output = self._lookup(self._tables, weights, bags, self.output_dtype or weights[0].dtype)
        return self._results(batch, output)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{spec.name}: {spec.num_embeddings} x {spec.embedding_dim}, {spec.mode}"
            + ", raw ids" * spec.raw_ids
            + f", {spec.cache_rows} cached" * bool(spec.cache_rows)
            for spec in self.specs
        )

    def _weights(self) -> list[Tensor]:
        return [self._parameters[name] for name in self._names]  # type: ignore[misc]

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        return [(self._tables, self._weights())]
