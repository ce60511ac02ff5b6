"""From a run's model to an artifact: packed tables, the encoder, a program, and a report of the cost."""

from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import pad

from recsys.config.settings import AUTO, ExportSettings
from recsys.data import DataError, FeatureEncoder, PreparedData
from recsys.devices import choose_device, plain_modes
from recsys.errors import ConfigError
from recsys.inference.predictor import open_model
from recsys.inference.tradeoffs import Scorer, frequent_rows, relative_error, worth_pruning
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models import ClickModel, Tasks
from recsys.models.stored import ARTIFACT, MODEL, PROGRAM_FILE, write_model
from recsys.models.towers import ARCHITECTURES
from recsys.ops.packing import row_bytes, unpack
from recsys.storage import atomic_path, list_files, write_json
from recsys.tables import TableSpec

REPORT_FILE = "report.json"
_REPORTED_SETTINGS = ("bits", "max_auc_drop", "search_range", "prune_below")


@plain_modes()
def export_model(
    folder: Path,
    target: Path,
    settings: ExportSettings,
    recorded: Mapping[str, Any],
    find_rows: Callable[[FeatureEncoder, bool], PreparedData],
) -> dict[str, Any]:
    """Create `target` from a run's `model` folder, whole or not at all, and return its report.

    Args:
        recorded: The run's metrics.
        find_rows: `prepare` of the run's rows, with an encoder and `add_counts`. It may raise `DataError`.
    """
    choose_device(settings.device)  # A bad one is refused even if there are no rows to score.
    model, description, encoder = open_model(folder, MODEL)
    model.requires_grad_(False)
    source, scorer, not_scored = recorded["data_source"], None, None
    try:
        data = find_rows(encoder, settings.prune_below > 0)
        scorer = Scorer(model, data, recorded, settings)
    except DataError as error:
        if settings.bits == AUTO:
            raise DataError(f"bits=auto needs the run's validation rows: {error}") from error
        not_scored = str(error)

    def counts(table: str) -> np.ndarray:
        # The first release's runs did not count the rows that they went on to train on under init_from.
        stored = encoder.row_counts(table)
        return stored if scorer is None else np.maximum(stored, data.encoder.row_counts(table) - stored)

    masks = frequent_rows(description.tables, counts, settings.prune_below)
    # A count per row, at 8 bytes, can rival the packed row. Warning of unknown ids needs only two.
    encoder = encoder.with_merged_counts()

    try:
        if scorer is not None and settings.bits == AUTO:
            bits = scorer.choose_bits(masks)
        else:
            bits = {spec.name: int(settings.bits) for spec in description.tables}
        keep = worth_pruning(description.tables, bits, masks)
        tables: Any = QuantizedEmbeddingBagCollection.from_float(
            model.tables, bits, search_range=settings.search_range, keep=keep
        )
    except ValueError as error:  # It names a row that these bits cannot hold.
        raise ConfigError(str(error)) from error

    with atomic_path(target) as draft:
        draft.mkdir()
        quantized, packed = ClickModel(tables, model.tower, model.tasks), tables.state_dict(prefix="tables.")
        save_program(quantized, description.num_dense, draft / PROGRAM_FILE)
        signature = _signature(tables.features, description.num_dense, packed, model.tasks)
        more = {"torch_version": torch.__version__, "bits": tables.bits, "program": signature}
        write_model(draft, ARTIFACT, quantized.state_dict(), description, encoder.save, source, **more)
        report = {
            "data_source": source,
            "settings": {key: getattr(settings, key) for key in _REPORTED_SETTINGS},
            "artifact_bytes": sum((draft / name).stat().st_size for name in list_files(draft)),
            "table_bytes": {"before": _bytes(model.tables), "after": _bytes(tables)},
            "valid": scorer and scorer.compare(tables, "valid"),
            "test": scorer and scorer.compare(tables, "test"),
            "not_scored": not_scored,
            "tables": {name: _report_table(model.tables, tables, name) for name in bits},
        }
        write_json(draft / REPORT_FILE, report)
    return report


def _bytes(tables: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in tables.state_dict().values())


def _report_table(
    before: EmbeddingBagCollection, after: QuantizedEmbeddingBagCollection, name: str
) -> dict[str, Any]:
    weight, packed, index_map = before.table(name), after.table(name), after.index_map(name)
    return {
        "bits": after.bits[name],
        "rows": len(weight),
        "kept_rows": len(packed),
        "bytes_before": weight.nbytes,
        "bytes_after": packed.nbytes + (0 if index_map is None else index_map.nbytes),
        "relative_error": relative_error(weight, after, name),
    }


class _Program(nn.Module):
    """A quantized model in stock ops, for `torch.export`. It takes its tables as inputs."""

    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.tower, self.tasks = model.tower, model.tasks
        tables = cast(QuantizedEmbeddingBagCollection, model.tables)
        self.specs, self.bits = tables.specs, tables.bits
        self.pruned = {name for name in self.bits if tables.index_map(name) is not None}

    def forward(
        self, dense: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor, tables: list[Tensor]
    ) -> Tensor:
        # Each table has a size that only the data tells. Tracing is linear in the number of tables only
        # if no shape is a sum of such sizes, so the parts are placed by tensors of positions.
        starts = pad(lengths.sum(1).cumsum(0), (1, 0))
        bags = torch.repeat_interleave(lengths.flatten(), output_size=ids.shape[0])
        batch, inputs, pooled, first = lengths.shape[1], iter(tables), [], 0
        # Neighbouring tables of one kind are decoded and pooled together, which keeps the graph small.
        for _, alike in groupby(self.specs, self._kind):
            specs = list(alike)
            bounds = list(accumulate((len(spec.features) for spec in specs), initial=first))
            edges, bits = starts[bounds], self.bits[specs[0].name]
            span = torch.arange((edges[-1] - edges[0]).item()) + edges[0]
            own_ids, own_weights = ids.index_select(0, span), weights.index_select(0, span)
            rows = torch.empty(span.shape[0], row_bytes(specs[0].embedding_dim, bits), dtype=torch.uint8)
            for spec, size, start in zip(
                specs, edges.diff().unbind(), (edges - edges[0]).unbind(), strict=False
            ):
                places = torch.arange(size.item()) + start
                packed, wanted = next(inputs), own_ids.index_select(0, places)
                if spec.name in self.pruned:
                    wanted = next(inputs).index_select(0, wanted)
                    own_weights.index_copy_(0, places, own_weights.index_select(0, places) * (wanted >= 0))
                    wanted = wanted.clamp(min=0)
                rows.index_copy_(0, places, packed.index_select(0, wanted))
            values = unpack(rows, specs[0].embedding_dim, bits) * own_weights[:, None]
            own_bags, features = bags.index_select(0, span), bounds[-1] - first
            by_example = own_bags % batch * features + own_bags // batch - first
            sums = _pool(specs[0], values, own_ids, by_example, batch * features)
            pooled.append(sums.view(batch, features * specs[0].embedding_dim))
            first = bounds[-1]
        return self.tasks.predict(self.tower(dense, torch.cat(pooled, dim=1)))

    def _kind(self, spec: TableSpec) -> tuple[object, ...]:
        return spec.embedding_dim, spec.mode, spec.padding_idx, self.bits[spec.name]


def _pool(spec: TableSpec, values: Tensor, ids: Tensor, bags: Tensor, num_bags: int) -> Tensor:
    """`values` `[ids, dim]`, each in one of `bags`, as `[num_bags, dim]`."""
    if spec.padding_idx is not None:
        bags = bags.masked_fill(ids == spec.padding_idx, num_bags)  # a spare bag, dropped below
    pooled = values.new_zeros((num_bags + 1, spec.embedding_dim))
    if spec.mode == "sum":
        pooled = pooled.index_add(0, bags, values)
    else:
        how = "mean" if spec.mode == "mean" else "amax"
        pooled = pooled.scatter_reduce(0, bags[:, None].expand_as(values), values, how, include_self=False)
    return pooled[:num_bags]


def _signature(
    features: Sequence[str], num_dense: int, tables: Mapping[str, Tensor], tasks: Tasks
) -> dict[str, Any]:
    """What the manifest says of the program. `tables` go by their names in the weights file."""
    return {
        "inputs": {
            "dense": f"float32 [batch, {num_dense}]",
            "ids": "int64 [ids], feature by feature",
            "lengths": f"int64 [{len(features)}, batch]",
            "weights": "float32 [ids]",
            "tables": "a list of the tensors named under 'tables'",
        },
        "output": f"float32 [batch, {len(tasks.members)}]"
        if tasks.named
        else "float32 [batch], probabilities",
        **({"labels": tasks.labels} if tasks.named else {}),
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
    try:
        program = torch.export.export(
            _Program(model),
            (torch.zeros(3, num_dense), ids, lengths, torch.ones(len(ids)), state),
            dynamic_shapes=({0: batch}, {0: num_ids}, {1: batch}, {0: num_ids}, [None] * len(state)),
        )
    except RuntimeError as error:
        if type(model.tower) in ARCHITECTURES.values():
            raise
        name, cause = type(model.tower).__name__, str(error).partition("\n")[0]
        raise ConfigError(f"torch.export cannot trace the tower {name}: {cause}") from error
    program.example_inputs = None  # They would be saved, tables and all.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    # Through memory, since a write that fails within torch aborts the process.
    torch.export.save(program, content := BytesIO())
    path.write_bytes(content.getbuffer())
