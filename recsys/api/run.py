"""A finished run, and what can be done with it."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from recsys.api.exporting import export
from recsys.config.commands import ExportSettings
from recsys.config.composing import as_literal, instantiate
from recsys.data import DataWarning
from recsys.devices import Device
from recsys.errors import ConfigError, require
from recsys.inference import Predictor, load
from recsys.inference.importance import permutation_importance
from recsys.models.description import name_tower
from recsys.models.stored import SYNTHETIC, SYNTHETIC_NOTICE
from recsys.storage import write_output
from recsys.training.reporting.plots import check_chart, write_importance
from recsys.training.run_folder import DEFAULT_PARENT, RunFolder
from recsys.urls import locate


class Run:
    """A finished run's folder. `fit` returns one, and `Run(path)` opens an earlier one.

    Under torchrun each process has its own, and none of its methods waits for the others.

    Args:
        device: Where it predicts. By default a GPU, if there is one.
        tower: The class of a tower that cannot be imported by its name.
    """

    def __init__(
        self, path: str | PathLike[str], *, device: Device = None, tower: type | None = None
    ) -> None:
        self.path = locate(path)
        self._folder = RunFolder(finished_run(self.path).path.absolute())
        self._device, self._tower = device, tower
        self._loaded: dict[int, Predictor] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self._folder.path)

    @property
    def metrics(self) -> dict[str, Any]:
        """`metrics.json`."""
        return self._folder.read_metrics()

    def predict(
        self, rows: Any, *, context: Mapping[str, Any] | None = None, **form: str | None
    ) -> np.ndarray:
        """Float32 `[rows]` of probabilities, or with `dataset.labels` `[rows, labels]`."""
        return self._predictor().predict(rows, context=context, **form)

    def evaluate(self, rows: Any, **options: Any) -> dict[str, Any]:
        """The scores of labelled rows, like `metrics["test"]`. The options are `recsys.evaluate`'s."""
        return evaluate(self._predictor(), rows, **options)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> Any:
        """A retriever's `k` best items for each user. The options are `Recommender.recommend`'s."""
        return self._predictor().recommend(users, k, **options)

    def similar(self, items: Any, k: int = 10, *, allowed: Any = None) -> Any:
        """The `k` items whose vectors are nearest to each one's."""
        return self._predictor().similar(items, k, allowed=allowed)

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """A retriever's item ids, and their vectors."""
        return self._predictor().item_vectors()

    def user_vectors(self, users: Any = None, *, histories: Any = None) -> np.ndarray:
        """The queries to search those vectors with."""
        return self._predictor().user_vectors(users, histories=histories)

    def export(self, **settings: Any) -> Path:
        """Write a quantized artifact and return its folder. The settings are the export command's."""
        require("run", settings.get("run"), "run" not in settings, "left out of a run's own export")
        if "device" in settings:
            settings["device"] = str(settings["device"])
        self._name_tower()
        path, report = export(self._folder, instantiate(ExportSettings, as_literal(settings)))
        if report["data_source"] == SYNTHETIC:
            warnings.warn(SYNTHETIC_NOTICE, DataWarning, stacklevel=2)
        if report["not_scored"] is not None:
            warnings.warn(f"accuracy was not measured: {report['not_scored']}", DataWarning, stacklevel=2)
        return path

    def _predictor(self) -> Any:
        # Resuming the run replaces its model.
        finished = finished_run(self._folder.path).metrics.stat().st_mtime_ns
        if finished not in self._loaded:
            self._name_tower()
            self._loaded = {finished: load(self._folder.path, device=self._device)}
        return self._loaded[finished]

    def _name_tower(self) -> None:
        """A notebook may since have given the name to another class."""
        if self._tower is not None:
            name_tower(self._tower)


def evaluate(
    model: str | PathLike[str] | Predictor,
    rows: Any,
    *,
    device: Device = None,
    importance: bool = False,
    chart: str | PathLike[str] | None = None,
    **form: str | None,
) -> dict[str, Any]:
    """A model's scores on labelled rows. A path is a run's or an artifact's, and is loaded on `device`.

    Args:
        importance: Add what shuffling each feature costs, as `importance[FEATURE][LABEL]`.
        chart: A .png file to draw that in.
    """
    if chart is not None:
        require("importance", importance, importance, "true for a chart")
        check_chart(locate(chart))
    if isinstance(model, Run):
        model = model._predictor()
    predictor = model if not isinstance(model, str | PathLike) else load(model, device=device)
    scores = predictor.evaluate(rows, **form)
    if importance:
        scores["importance"] = permutation_importance(predictor, rows, form)
    if chart is not None:
        draw_importance(predictor, scores["importance"], locate(chart), replace=True)
    return scores


def draw_importance(
    predictor: Predictor, importance: Mapping[str, Mapping[str, float]], path: Path, *, replace: bool
) -> Path:
    """Returns the chart's path. Without `replace` that is if `path` is taken."""
    regressions = [str(task.label) for task in predictor.model.tasks.members if task.is_regression]
    note = SYNTHETIC_NOTICE if predictor.synthetic_mark else ""
    return write_output(
        path, lambda draft: write_importance(draft, importance, regressions, note), replace=replace
    )


def latest_run() -> Path | None:
    finished = [run for run in map(RunFolder, DEFAULT_PARENT.glob("*")) if run.is_finished]
    finished.sort(key=lambda run: (run.metrics.stat().st_mtime_ns, run.path))
    return finished[-1].path if finished else None


def finished_run(path: Path) -> RunFolder:
    run = RunFolder(path)
    if run.is_finished:
        return run
    if run.config.is_file():
        raise ConfigError(f"the run {str(path)!r} has not finished: it lacks metrics.json or model/")
    cause = "is not a run's folder" if path.exists() else "does not exist"
    raise ConfigError(f"run {str(path)!r} {cause}; give the folder that holds config.yaml and model/")
