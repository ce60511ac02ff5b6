"""Many tables, looked up and pooled in one launch."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys.devices import device_memory
from recsys.distributed.planner import plan_sharding
from recsys.jagged import JaggedBatch
from recsys.layers.base import TableLayer, TableSet
from recsys.layers.initialization import Initializer, draw_seed, initialize, uniform_by_rows
from recsys.layers.unpooled import ReadsBatches
from recsys.ops.layout import Layout, Table, layout_of
from recsys.ops.passes import check_dtype
from recsys.tables import TableSpec, check_specs


class EmbeddingBagCollection(TableLayer, ReadsBatches):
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
        for name, shape in zip(self._names, self._shapes(layout, device, dtype), strict=True):
            # Not register_parameter, which refuses a name such as "type" because modules have that method.
            self._parameters[name] = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self._tables = TableSet(layout)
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
        plan_sharding(
            self.specs, world_size=1, memory_per_device=device_memory(like.device), dtype=like.dtype
        )
        return layout.shapes

    def table(self, name: str) -> nn.Parameter:
        """The `[num_embeddings, embedding_dim]` parameter of the table `name`."""
        if name not in self._names:
            raise KeyError(f"there is no table {name!r}; the tables are {self._names}")
        return self._parameters[name]  # type: ignore[return-value]

    def reset_parameters(self) -> None:
        seed = draw_seed()
        for spec, table in zip(self.specs, self._tables.layout.tables, strict=True):
            initialize(self.table(spec.name), table, spec, self._init, seed)

    def forward(self, batch: JaggedBatch) -> Any:
        bags, weights = self._bags(batch), self._weights()
        output = self._lookup(self._tables, weights, bags, self.output_dtype or weights[0].dtype)
        return self._results(batch, output)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{spec.name}: {spec.num_embeddings} x {spec.embedding_dim}, {spec.mode}" for spec in self.specs
        )

    def _weights(self) -> list[Tensor]:
        return [self._parameters[name] for name in self._names]  # type: ignore[misc]

    def _table_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        return [(self._tables, self._weights())]
