"""Quantize a retriever's vectors, and measure what that costs."""

from pathlib import Path
from typing import Any

import torch

from recsys.config.commands import ExportSettings
from recsys.config.settings import AUTO
from recsys.data.events.log import TEST, VALID
from recsys.devices import HOST, choose_device, plain_modes
from recsys.errors import ConfigError, require
from recsys.export.artifact import REPORT_FILE
from recsys.inference.retrieval.evaluation import Evaluation
from recsys.inference.retrieval.search import read_vectors
from recsys.inference.retrieval.stored import StoredRetriever
from recsys.storage import fetched, list_files, write_json, write_output


@plain_modes()
def export_retriever(
    folder: Path, target: Path, settings: ExportSettings, recorded: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    """The artifact's folder, and its report. `max_auc_drop` limits the loss of validation NDCG."""
    require("onnx", settings.onnx, not settings.onnx, "false for a retriever")
    require("prune_below", settings.prune_below, not settings.prune_below, "0 for a retriever")
    device, limit = choose_device(settings.device), settings.max_auc_drop
    if limit is not None and recorded["valid"] is None:
        raise ConfigError("bits=auto and max_auc_drop need validation events, and the run held out none")
    with fetched(folder) as local:
        stored = StoredRetriever.read(local, HOST)
    stored.tower.to(device)

    def floats(model: StoredRetriever) -> dict[str, torch.Tensor]:
        rows = {name: torch.arange(len(table)) for name, table in model.tables().items()}
        return {name: read_vectors(model.vectors[name], rows[name]) for name in rows}

    def compare(model: StoredRetriever, name: str, split: int) -> dict[str, Any] | None:
        if recorded[name] is None:
            return None
        vectors = {name: values.to(device) for name, values in floats(model).items()}
        # The means that were filled in know of the held-out events.
        vectors["items"][torch.from_numpy(stored.is_filled_in).to(device)] = 0
        evaluation = Evaluation(stored.events, split, recorded[name]["k"])
        scores = evaluation.score(stored.tower, vectors["items"], vectors.get("users"), stored.weights)
        return {"before": recorded[name], "after": scores.as_dict()}

    for bits in (2, 4, 8) if settings.bits == AUTO else (int(settings.bits),):
        valid = compare(packed := stored.quantized(bits, search_range=settings.search_range), "valid", VALID)
        if (
            valid is None
            or limit is None
            or (drop := valid["before"]["ndcg"] - valid["after"]["ndcg"]) <= limit
        ):
            break
    else:
        raise ConfigError(f"{bits} bits lose {drop:.5f} of validation NDCG, more than max_auc_drop={limit}")
    tables = {}
    for (name, before), after in zip(stored.tables().items(), floats(packed).values(), strict=True):
        sizes = {"bytes_before": before.nbytes, "bytes_after": packed.tables()[name].nbytes}
        error = float((after - before).norm() / before.norm().clamp(min=1e-30))
        tables[name] = {
            "bits": bits,
            "rows": len(before),
            "kept_rows": len(before),
            **sizes,
            "relative_error": error,
        }
    report: dict[str, Any] = {
        "data_source": stored.data_source,
        "settings": {key: getattr(settings, key) for key in ("bits", "max_auc_drop", "search_range")},
        "table_bytes": {
            at: sum(table[f"bytes_{at}"] for table in tables.values()) for at in ("before", "after")
        },
        "valid": valid,
        "test": compare(packed, "test", TEST),
        "not_scored": None,
        "tables": tables,
    }

    def write(draft: Path) -> None:
        packed.write(draft)
        report["artifact_bytes"] = sum((draft / name).stat().st_size for name in list_files(draft))
        write_json(draft / REPORT_FILE, report)

    return write_output(target, write, replace=settings.output_dir is not None), report
