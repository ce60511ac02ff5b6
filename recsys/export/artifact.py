"""From a run's model to an artifact: packed tables, the encoder, a program, and a report of the cost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recsys.config.commands import ExportSettings
from recsys.config.settings import AUTO
from recsys.data import DataError, FeatureEncoder, PreparedData
from recsys.devices import choose_device, plain_modes
from recsys.errors import ConfigError, needing_extra
from recsys.export.program import describe_program, save_program
from recsys.export.tradeoffs import Scorer, frequent_rows, relative_error, worth_pruning
from recsys.layers import QuantizedEmbeddingBagCollection
from recsys.layers.collection import TrainableCollection
from recsys.models import ClickModel
from recsys.models.description import ModelDescription
from recsys.models.stored import ARTIFACT, PROGRAM_FILE, WEIGHTS_FILE, write_model
from recsys.storage import list_files, write_json, write_output

REPORT_FILE = "report.json"
_REPORTED_SETTINGS = ("bits", "max_auc_drop", "search_range", "prune_below")


@plain_modes()
def export_model(
    model: ClickModel,
    description: ModelDescription,
    encoder: FeatureEncoder,
    target: Path,
    settings: ExportSettings,
    recorded: Mapping[str, Any],
    find_rows: Callable[[FeatureEncoder, bool], PreparedData],
) -> tuple[Path, dict[str, Any]]:
    """Write an artifact, whole or not at all. Returns its folder and its report.

    Args:
        target: Its folder, which is numbered if it is taken and the settings have no `output_dir`.
        recorded: The run's metrics, and its `select_by` if that is known.
        find_rows: `prepare` of the run's rows, with an encoder and `add_counts`. It may raise `DataError`.
    """
    choose_device(settings.device)  # A bad one is refused even if there are no rows to score.
    if settings.onnx:
        with needing_extra("onnx"):
            from recsys.export.onnx_model import save_onnx
    model.requires_grad_(False)
    source, scorer, not_scored = recorded["data_source"], None, None
    try:
        data = find_rows(encoder, settings.prune_below > 0)
        scorer = Scorer(model, data, recorded, settings)
    except DataError as error:
        if settings.max_auc_drop is not None:
            setting = "bits=auto" if settings.bits == AUTO else "max_auc_drop"
            raise DataError(f"{setting} needs the run's validation rows: {error}") from error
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
    if scorer is not None and settings.bits != AUTO:
        scorer.check_budget(tables)

    report = {
        "data_source": source,
        "settings": {key: getattr(settings, key) for key in _REPORTED_SETTINGS},
        "artifact_bytes": None,
        "table_bytes": {"before": _bytes(model.tables), "after": _bytes(tables)},
        "valid": scorer and scorer.compare(tables, "valid"),
        "test": scorer and scorer.compare(tables, "test"),
        "not_scored": not_scored,
        "tables": {name: _report_table(model.tables, tables, name) for name in bits},
    }

    def write(draft: Path) -> None:
        draft.mkdir()
        quantized, packed = ClickModel(tables, model.tower, model.tasks), tables.state_dict(prefix="tables.")
        program = save_program(quantized, description.num_dense, draft / PROGRAM_FILE)

        def save_after_the_weights(encoder_folder: Path) -> dict[str, str]:
            digests = encoder.save(encoder_folder)
            if settings.onnx:
                save_onnx(program, list(packed), draft / WEIGHTS_FILE)
            return digests

        signature = describe_program(quantized, description.num_dense, list(packed))
        more = {"torch_version": torch.__version__, "bits": tables.bits, "program": signature}
        more |= {key: recorded[key] for key in recorded.keys() & {"select_by"}}
        write_model(
            draft, ARTIFACT, quantized.state_dict(), description, save_after_the_weights, source, **more
        )
        report["artifact_bytes"] = sum((draft / name).stat().st_size for name in list_files(draft))
        write_json(draft / REPORT_FILE, report)

    return write_output(target, write, replace=settings.output_dir is not None), report


def _bytes(tables: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in tables.state_dict().values())


def _report_table(
    before: TrainableCollection, after: QuantizedEmbeddingBagCollection, name: str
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
