"""Exporting a finished run: its model, the artifact's folder, and the rows that measure the cost."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from recsys.api.retrieval.exporting import export_retriever
from recsys.config.commands import ExportSettings
from recsys.config.composing import instantiate, read_config, upgraded
from recsys.config.dataset import DatasetSettings
from recsys.config.settings import AUTO
from recsys.data import DataError, DataWarning, FeatureEncoder, PreparedData, prepare
from recsys.errors import ConfigError
from recsys.export.artifact import export_model
from recsys.inference.loading import find_retriever, open_model
from recsys.models.stored import MODEL, SYNTHETIC
from recsys.storage import is_vacant
from recsys.training.run_folder import RunFolder
from recsys.urls import Url, locate


def export(run: RunFolder, settings: ExportSettings) -> tuple[Path, dict[str, Any]]:
    """The artifact's folder, and its report."""
    recorded, target = run.read_metrics(), _target(run, settings)
    if find_retriever(run.model):
        return export_retriever(run.model, target, settings, recorded)
    with suppress(ConfigError, KeyError):  # An export can do without the config.
        recorded["select_by"] = read_config(run.config)["trainer"].get("select_by")
    model, description, encoder, _ = open_model(run.model, MODEL)
    find_rows = partial(_find_rows, run, recorded["data_source"])
    return export_model(model, description, encoder, target, settings, recorded, find_rows)


def _target(run: RunFolder, settings: ExportSettings) -> Path:
    if settings.output_dir is None:
        return run.path / ("export_auto" if settings.bits == AUTO else f"export_{settings.bits}bit")
    path = locate(settings.output_dir)
    if not is_vacant(path):
        raise ConfigError(
            f"output_dir {str(path)!r} exists and is not an empty folder; an export never overwrites "
            "anything, so name a new folder or leave output_dir out"
        )
    # The finished folder replaces the empty one, to which "." would still refer.
    return path.resolve() if path.exists() else path


def _from(base: Path, location: str) -> str:
    return location if isinstance(path := locate(location), Url) else str(base / path)


def _find_rows(run: RunFolder, source: str, encoder: FeatureEncoder, add_counts: bool) -> PreparedData:
    try:
        stored = upgraded({"dataset": read_config(run.config)["dataset"]})
        dataset = instantiate(DatasetSettings, stored["dataset"])
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"cannot read the dataset's settings from {run.config}: {error}") from error
    # The same kind of rows as then, whether or not the download works today.
    changes: dict[str, Any] = {"name": "synthetic"} if source == SYNTHETIC else {"allow_synthetic": False}
    # The source is the absolute form of the path, so it tells what relative paths were relative to.
    if dataset.path is not None and source.endswith(suffix := f"/{Path(dataset.path)}"):
        base = Path(source.removesuffix(suffix) or "/")
        paths = {key: path for key, path in vars(dataset).items() if key.endswith("path") and path}
        changes |= {key: _from(base, path) for key, path in paths.items()}
        changes["side_tables"] = {
            name: replace(table, path=_from(base, str(table.path)))
            for name, table in dataset.side_tables.items()
        }
    if add_counts:  # That would read them anew, and the model has its own copy.
        changes["side_tables"] = {}
    # Training has said all there is to say of these rows.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        # Only a run of the first release may not have counted its rows. One that grew must not grow again.
        add_counts = add_counts and not (dataset.grow or len(encoder.seen_rows.keys))
        return prepare(replace(dataset, **changes), encoder=encoder, add_counts=add_counts)
