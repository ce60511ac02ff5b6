"""A quantized model as a `torch.export` program of stock ops, which takes its tables as inputs."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.export import Dim

from recsys.layers import QuantizedEmbeddingBagCollection
from recsys.models import ClickModel
from recsys.ops.packing import unpack
from recsys.tables import TableSpec


class _Program(nn.Module):
    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.tower, self.task = model.tower, model.task
        tables = cast(QuantizedEmbeddingBagCollection, model.tables)
        self.specs, self.bits = tables.specs, tables.bits
        self.pruned = {name for name in self.bits if tables.index_map(name) is not None}

    def forward(
        self, dense: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor, tables: list[Tensor]
    ) -> Tensor:
        table_lengths = lengths.split([len(spec.features) for spec in self.specs])
        sizes = torch.stack([own.sum() for own in table_lengths]).tolist()
        inputs, found = iter(tables), {}
        for spec, own_ids, own_weights, own_lengths in zip(
            self.specs, ids.split(sizes), weights.split(sizes), table_lengths, strict=True
        ):
            packed, rows = next(inputs), own_ids
            if spec.name in self.pruned:
                rows = next(inputs).index_select(0, own_ids)
                rows, own_weights = rows.clamp(min=0), own_weights * (rows >= 0)
            found[spec.name] = (packed.index_select(0, rows), own_weights, own_lengths, own_ids)

        # Neighbouring tables of one kind are decoded and pooled together, which keeps the graph small.
        pooled = []
        for _, alike in groupby(self.specs, self._kind):
            specs = list(alike)
            parts = zip(*(found[spec.name] for spec in specs), strict=True)
            pooled.append(_pool(specs[0], self.bits[specs[0].name], *map(torch.cat, parts)))
        return self.task.predict(self.tower(dense, torch.cat(pooled, dim=1)))

    def _kind(self, spec: TableSpec) -> tuple[object, ...]:
        return spec.embedding_dim, spec.mode, spec.padding_idx, self.bits[spec.name]


def _pool(spec: TableSpec, bits: int, rows: Tensor, weights: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
    """The packed `rows` of bags with `lengths` `[features, batch]`, as `[batch, features * dim]`."""
    values = unpack(rows, spec.embedding_dim, bits) * weights[:, None]
    num_bags = lengths.numel()
    bags = torch.repeat_interleave(lengths.flatten(), output_size=ids.shape[0])
    if spec.padding_idx is not None:
        bags = bags.masked_fill(ids == spec.padding_idx, num_bags)  # a spare bag, dropped below
    pooled = values.new_zeros((num_bags + 1, spec.embedding_dim))
    if spec.mode == "sum":
        pooled = pooled.index_add(0, bags, values)
    else:
        how = "mean" if spec.mode == "mean" else "amax"
        pooled = pooled.scatter_reduce(0, bags[:, None].expand_as(values), values, how, include_self=False)
    return torch.cat(pooled[:num_bags].unflatten(0, lengths.shape).unbind(), dim=1)


def signature(features: Sequence[str], num_dense: int, tables: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the manifest says of the program. `tables` go by their names in the weights file."""
    return {
        "inputs": {
            "dense": f"float32 [batch, {num_dense}]",
            "ids": "int64 [ids], feature by feature",
            "lengths": f"int64 [{len(features)}, batch]",
            "weights": "float32 [ids]",
            "tables": "a list of the tensors named under 'tables'",
        },
        "output": "float32 [batch], probabilities",
        "features": list(features),
        "tables": list(tables),
    }


def save_program(model: ClickModel, num_dense: int, path: Path) -> None:
    """`model` has quantized tables, is on the CPU and is in evaluation mode."""
    state = list(model.tables.state_dict().values())
    # Sizes 0 and 1 would be fixed in the graph.
    lengths = torch.full((len(model.tables.features), 3), 2)
    ids = torch.zeros(2 * lengths.numel(), dtype=torch.int64)
    batch, num_ids = Dim("batch"), Dim("ids")
    program = torch.export.export(
        _Program(model),
        (torch.zeros(3, num_dense), ids, lengths, torch.ones(len(ids)), state),
        dynamic_shapes=({0: batch}, {0: num_ids}, {1: batch}, {0: num_ids}, [None] * len(state)),
    )
    program.example_inputs = None  # They would be saved, tables and all.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    # Through memory, since a write that fails within torch aborts the process.
    torch.export.save(program, content := BytesIO())
    path.write_bytes(content.getbuffer())
