"""A quantized model as a `torch.export` program of stock ops, which AOTInductor and ONNX can also take."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.nn.functional import pad

from recsys.errors import ConfigError
from recsys.layers import Embeddings, JaggedVectors, QuantizedEmbeddingBagCollection
from recsys.models import ClickModel
from recsys.models.input_block import core_of, is_built_in
from recsys.ops.embedding.packing import code_bytes, row_bytes
from recsys.tables import TableSpec
from recsys.torch_private import assert_in_graph

_BAD_INPUT = "an id is out of its table, the lengths are out of the ids' range, or a table is another model's"


class _Program(nn.Module):
    """It takes its tables as inputs."""

    id_limits: Tensor

    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.tower, self.tasks = model.tower, model.tasks
        tables = cast(QuantizedEmbeddingBagCollection, model.tables)
        self.specs, self.bits = tables.specs, tables.bits
        self.pruned = {name for name in self.bits if tables.index_map(name) is not None}
        names = {name for spec in tables.specs for name in spec.unpooled}
        self.unpooled = {at: name for at, name in enumerate(tables.features) if name in names}
        self.table_rows = [len(table) for table in tables.state_dict().values()]
        sizes = [spec.num_embeddings for spec in tables.specs for _ in spec.features]
        self.register_buffer("id_limits", torch.tensor([*sizes, 0]))
        self.decoders = nn.ModuleDict({str(bits): _Decoder(bits) for bits in sorted({*self.bits.values()})})

    def forward(
        self, dense: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor, tables: list[Tensor]
    ) -> Tensor:
        # Each table has a size that only the data tells. Tracing is linear in the number of tables only
        # if no shape is a sum of such sizes, so the parts are placed by tensors of positions.
        counts = self._checked_counts(ids, lengths, tables)
        starts = pad(counts.cumsum(0), (1, 0))
        bags = _bag_of_each_id(lengths.flatten().cumsum(0), starts[-1].item())
        # All unpooled features get the same room, so that lists which run side by side can be added.
        room = torch.arange(counts[[*self.unpooled]].max().item() + 1) if self.unpooled else counts
        batch, inputs, pooled, unpooled, first = lengths.shape[1], iter(tables), [], {}, 0
        # Neighbouring tables of one kind are decoded and pooled together, which keeps the graph small.
        for _, alike in groupby(self.specs, self._kind):
            specs = list(alike)
            bounds = list(accumulate((len(spec.features) for spec in specs), initial=first))
            edges, spec, features = starts[bounds], specs[0], range(first, bounds[-1])
            span = torch.arange((edges[-1] - edges[0]).item()) + edges[0]
            group_ids = ids.index_select(0, span)
            values = self._look_up(specs, inputs, edges, group_ids, weights.index_select(0, span))
            if kept := [at - first for at in features if at not in self.unpooled]:
                group_bags = bags.index_select(0, span) - first * batch
                sums = _pool(spec, values, group_ids, group_bags, len(features) * batch)
                sums = sums.view(len(features), batch, spec.embedding_dim)
                pooled.append((sums if len(kept) == len(features) else sums[kept]).transpose(0, 1).flatten(1))
            for at in filter(self.unpooled.__contains__, features):
                vectors = (
                    values if spec.padding_idx is None else values * (group_ids != spec.padding_idx)[:, None]
                )
                places = (room + starts[at] - edges[0] + 1) * (room < counts[at])
                vectors = pad(vectors, (0, 0, 1, 0)).index_select(0, places)
                unpooled[self.unpooled[at]] = JaggedVectors(vectors, pad(lengths[at].cumsum(0), (1, 0)))
            first = bounds[-1]
        joined = torch.cat(pooled, dim=1)
        return self.tasks.predict(self.tower(dense, Embeddings(joined, unpooled) if unpooled else joined))

    def _checked_counts(self, ids: Tensor, lengths: Tensor, tables: Sequence[Tensor]) -> Tensor:
        """Each feature's number of ids. Bad inputs are an error here, before any lookup.

        A compiled kernel that finds a bad index on one of its threads aborts the process. A compiler may move
        an assertion, and ONNX drops it. So every lookup's size also depends on the check, and is negative if
        that fails.
        """
        counts, num_ids = lengths.sum(1), ids.shape[0]
        features = _bag_of_each_id(counts.cumsum(0).clamp(0, num_ids), num_ids)[:-1]
        limits = self.id_limits.index_select(0, features)
        bad = ((ids < 0) | (ids >= limits)) & (limits > 0)  # Those past the last bag are not read.
        faults = bad.sum() + ((lengths < 0) | (lengths > num_ids)).sum() + (counts.sum() > num_ids)
        for table, rows in zip(tables, self.table_rows, strict=True):
            faults = faults + (counts.new_full((), table.shape[0]) != rows)
        assert_in_graph(faults == 0, _BAD_INPUT)
        # ONNX makes an empty range of a negative size, and then reports an index out of its bounds.
        zero = torch.arange(torch.where(faults > 0, -1, 1).item()).index_select(0, counts.new_zeros(1))
        return counts.masked_fill(faults > 0, -2) + zero

    def _look_up(
        self,
        specs: Sequence[TableSpec],
        inputs: Iterator[Tensor],
        edges: Tensor,
        ids: Tensor,
        weights: Tensor,
    ) -> Tensor:
        """The weighted vector of each id. Those of `specs[i]` lie between `edges[i]` and `edges[i + 1]`."""
        dim, bits = specs[0].embedding_dim, self.bits[specs[0].name]
        rows = torch.zeros(ids.shape[0], row_bytes(dim, bits), dtype=torch.uint8)
        for spec, size, start in zip(specs, edges.diff().unbind(), (edges - edges[0]).unbind(), strict=False):
            places = torch.arange(size.item()) + start
            packed, wanted = next(inputs), ids.index_select(0, places)
            if spec.name in self.pruned:
                wanted = next(inputs).index_select(0, wanted).long()
                weights = weights.index_put((places,), weights.index_select(0, places) * (wanted >= 0))
                wanted = wanted.clamp(min=0)
            rows = rows.index_put((places,), packed.index_select(0, wanted))
        return self.decoders[str(bits)](rows, dim) * weights[:, None]

    def _kind(self, spec: TableSpec) -> tuple[object, ...]:
        return spec.embedding_dim, spec.mode, spec.padding_idx, self.bits[spec.name]


class _Decoder(nn.Module):
    """`ops.packing.unpack`, exactly, for runtimes that cannot view bytes as floats."""

    codes: Tensor
    places: Tensor
    addends: Tensor
    powers: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits
        float_bytes, self.fraction_bits, exponent_bits = (4, 23, 8) if bits == 8 else (2, 10, 5)
        codes = torch.arange(256)[:, None] >> torch.arange(0, 8, bits) & 2**bits - 1
        self.register_buffer("codes", codes.float())
        self.register_buffer("places", 256 ** torch.arange(float_bytes))
        # By a float's top bits, its sign and exponent: what turns its bits into its significand, and the
        # worth of that one's last bit.
        top = torch.arange(2 ** (1 + exponent_bits))
        signs, exponents = 1 - 2 * (top >> exponent_bits), top % 2**exponent_bits
        self.register_buffer("addends", ((exponents > 0).long() - top) << self.fraction_bits)
        powers = exponents.clamp(min=1) - (2 ** (exponent_bits - 1) - 1) - self.fraction_bits
        self.register_buffer("powers", (signs * 2 ** powers.double()).float())

    def forward(self, rows: Tensor, dim: int) -> Tensor:
        size, count, whole = code_bytes(dim, self.bits), rows.shape[0], 2**self.fraction_bits
        if self.bits == 8:
            codes = rows[:, :size].float()
        else:
            codes = self.codes[rows[:, :size].long()].reshape(count, size * 8 // self.bits)[:, :dim]
        words = (rows[:, size:].long().reshape(count, 2, len(self.places)) * self.places).sum(2)
        top = words // whole
        pair = (words + self.addends[top]).float() * self.powers[top]
        return codes * pair[:, :1] + pair[:, 1:]


def _bag_of_each_id(ends: Tensor, num_ids: Any) -> Tensor:
    """`repeat_interleave`, and one more: the number of bags that end at or before each position."""
    return ends.new_zeros(num_ids + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)


def _pool(spec: TableSpec, values: Tensor, ids: Tensor, bags: Tensor, num_bags: int) -> Tensor:
    """`values` `[ids, dim]`, each in one of `bags`, as `[num_bags, dim]`."""
    if spec.padding_idx is not None:
        bags = bags.masked_fill(ids == spec.padding_idx, num_bags)  # a spare bag, dropped below
    zeros, cells = values.new_zeros((num_bags + 1, spec.embedding_dim)), bags[:, None].expand_as(values)
    if spec.mode == "sum":
        return zeros.scatter_add(0, cells, values)[:num_bags]
    counts = values.new_zeros(num_bags + 1).scatter_add(0, bags, values.new_ones(bags.shape))[:, None]
    if spec.mode == "mean":
        return (zeros.scatter_add(0, cells, values) / counts.clamp(min=1))[:num_bags]
    return (zeros - torch.inf).scatter_reduce(0, cells, values, "amax").where(counts > 0, 0)[:num_bags]


def save_program(model: ClickModel, num_dense: int, path: Path) -> ExportedProgram:
    """`model` has quantized tables, is on the CPU and is in evaluation mode."""
    # Sizes 0 and 1 would be fixed in the graph.
    lengths = torch.full((len(model.tables.features), 3), 2)
    ids = torch.zeros(2 * lengths.numel(), dtype=torch.int64)
    # AOTInductor needs the examples to be saved. With its rows left free, a table's can be small.
    state = [table.new_zeros(2, *table.shape[1:]) for table in model.tables.state_dict().values()]
    batch, num_ids = Dim("batch"), Dim("ids")
    rows = [{0: Dim(f"rows_{index}")} for index in range(len(state))]
    try:
        program = torch.export.export(
            _Program(model),
            (torch.zeros(3, num_dense), ids, lengths, torch.ones(len(ids)), state),
            dynamic_shapes=({0: batch}, {0: num_ids}, {1: batch}, {0: num_ids}, rows),
        )
    except RuntimeError as error:
        if is_built_in(model.tower):
            raise
        name, cause = type(core_of(model.tower)).__name__, str(error).partition("\n")[0]
        raise ConfigError(f"torch.export cannot trace the tower {name}: {cause}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    # Through memory, since a write that fails within torch aborts the process.
    torch.export.save(program, content := BytesIO())
    path.write_bytes(content.getbuffer())
    return program


def describe_program(model: ClickModel, num_dense: int, tables: Sequence[str]) -> dict[str, Any]:
    """What the manifest says of it. `tables` go by their names in the weights file."""
    features, tasks = model.tables.features, model.tasks
    output = f"float32 [batch, {len(tasks.members)}]" if tasks.named else "float32 [batch], probabilities"
    return {
        "inputs": {
            "dense": f"float32 [batch, {num_dense}]",
            "ids": "int64 [ids], feature by feature",
            "lengths": f"int64 [{len(features)}, batch]",
            "weights": "float32 [ids]",
            "tables": "a list of the tensors named under 'tables'",
        },
        "output": output,
        **({"labels": tasks.labels} if tasks.named else {}),
        "features": list(features),
        "tables": list(tables),
    }
