"""`fit`: from its keywords, or a command line's, to the settings of a run."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from recsys.api.run import Run
from recsys.api.training import train
from recsys.config.request import PRESET_GROUPS, Request
from recsys.config.settings import CUSTOM, TrainSettings
from recsys.config.values import read_config
from recsys.data import locate_rows
from recsys.errors import ConfigError
from recsys.models.own_tower import name_tower
from recsys.training.checkpoint.origin import Origin


def fit(
    rows: Any = None,
    label: str | None = None,
    valid: Any = None,
    test: Any = None,
    *,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train a click model, validate it after each epoch, test the best one, and return its run.

    Args:
        rows: A path, a pandas or Polars DataFrame, an Arrow table, a dict of columns or a data set.
            With None, the rows that `dataset`, or the run to `resume`, names.
        label: The column to predict. Without it, a path is read as Criteo's format.
        valid: Rows to validate on, and `test` rows to test on. By default each is a share of `rows`.
        verbose: Whether to show the columns, the progress and the scores.
        settings: The keys of the command line, a group as a dict: `trainer={"epochs": 3}, seed=1`. `dataset`,
            `model` and `optimizer` take a preset's name too, alone or as `name`, and `model` a tower's class.
    """
    groups = {key: _as_group(settings.get(key, {})) for key in PRESET_GROUPS}
    dataset, model = groups["dataset"], groups["model"]
    # Rows are written to the cache only once the settings are accepted. Until then their names stand in.
    for argument, key, value in (
        ("rows", "path", rows),
        ("valid", "valid_path", valid),
        ("test", "test_path", test),
    ):
        _give(dataset, key, None if value is None else argument, argument)
    _give(dataset, "label", label, "label")
    if isinstance(model.get("name"), type):
        model["_target_"] = model.pop("name")
    if isinstance(tower := model.get("_target_"), type):
        model |= {"name": model.get("name", CUSTOM), "_target_": name_tower(tower)}
    if isinstance(settings.get("device"), torch.device):
        settings["device"] = str(settings["device"])

    is_custom = "label" in dataset or not isinstance(rows, str | PathLike | None)
    chosen = settings_of(Request.of(settings | groups, {"dataset": CUSTOM} if is_custom else {}))
    if any(part is not None for part in (rows, valid, test)):
        given = chosen.dataset.path if rows is None else rows
        paths: dict[str, Any] = locate_rows(given, valid=valid, test=test, cache_dir=chosen.dataset.cache_dir)
        chosen = replace(chosen, dataset=replace(chosen.dataset, **paths))
    path, device = train(chosen, verbose=verbose)
    return Run(path, device=device, tower=tower if isinstance(tower, type) else None)


def settings_of(request: Request) -> TrainSettings:
    """Checked, and with those of an earlier run underneath, if the request names one."""
    if origin := Origin.resumed(request.folder("resume"), request.folder("output_dir")):
        latest = origin.latest()
        # The config file is the newer of the two: it has what the last resume changed.
        if origin.run is not None and origin.run.config.is_file():
            stored = read_config(origin.run.config)
        else:
            assert latest is not None
            stored = latest.settings
        return request.resuming(origin.path, stored, latest.settings if latest else stored)
    if (init_from := request.folder("init_from")) is not None:
        origin = Origin.find("init_from", init_from)
        return request.starting_from(origin.path, origin.trained().settings)
    return request.from_scratch()


def _as_group(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"name": value}


def _give(dataset: dict[str, Any], key: str, value: object, argument: str) -> None:
    if value is not None:
        if dataset.get(key) is not None:
            raise ConfigError(f"give {argument} or dataset.{key}, not both")
        dataset[key] = value
