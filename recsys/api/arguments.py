"""From what a user asks for to a run's settings: `fit`'s arguments, and an earlier run's settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any

import torch

from recsys.api.losses import name_loss
from recsys.config.composing import Request, read_config
from recsys.config.dataset import DatasetSettings
from recsys.config.settings import CUSTOM, PRESET_GROUPS, TrainSettings
from recsys.data import locate_rows
from recsys.data.encode.stored import read_schema
from recsys.data.infer.relations import named_columns
from recsys.data.infer.samples import is_ignored
from recsys.data.schema import name_key
from recsys.errors import ConfigError, require
from recsys.models.description import name_tower
from recsys.models.stored import ENCODER_FOLDER, SYNTHETIC
from recsys.models.tasks import Loss
from recsys.storage import fetched
from recsys.training.callbacks import Callback
from recsys.training.warm_start import EarlierRun


@dataclass(frozen=True)
class UserCode:
    """The objects that `fit` was given, which settings can at most name. `losses` are by label."""

    tower: type | None = None
    losses: Mapping[str, Loss] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()


def read_arguments(
    rows: Any, valid: Any, test: Any, label: Any, labels: Any, callbacks: Any, settings: dict[str, Any]
) -> tuple[TrainSettings, UserCode]:
    """Those of `fit`. Rows in memory are written to the cache."""
    are_callbacks = isinstance(callbacks, Sequence) and all(isinstance(item, Callback) for item in callbacks)
    require("callbacks", callbacks, are_callbacks, "a list of instances of recsys.Callback")
    groups = {key: _as_group(settings.get(key, {})) for key in PRESET_GROUPS}
    dataset, model = groups["dataset"], groups["model"]
    # Rows in memory are written to the cache only once the settings are accepted. Until then their names
    # stand in for them.
    for argument, key, value in (
        ("rows", "path", rows),
        ("valid", "valid_path", valid),
        ("test", "test_path", test),
    ):
        _set_once(dataset, key, argument if _is_in_memory(value) else value, argument)
    _set_once(dataset, "label", label, "label")
    _set_once(dataset, "labels", labels, "labels")
    for key in ("user", "item"):
        _set_once(dataset, key, settings.pop(key, None), key)
    frames = _take_objects(dataset, "side_tables", "path", _is_in_memory, lambda name, _: name)
    losses = _take_objects(settings, "tasks", "loss", callable, lambda _, loss: name_loss(loss))
    if isinstance(model.get("name"), type):
        model["_target_"] = model.pop("name")
    if isinstance(tower := model.get("_target_"), type):
        model |= {"name": model.get("name", CUSTOM), "_target_": name_tower(tower)}
    if isinstance(settings.get("device"), torch.device):
        settings["device"] = str(settings["device"])

    is_custom = {"label", "labels", "user", "item"} & dataset.keys() or _is_in_memory(rows)
    chosen = settings_of(Request.of(settings | groups, {"dataset": CUSTOM} if is_custom else {}))
    if frames or any(map(_is_in_memory, (rows, valid, test))):
        chosen = replace(chosen, dataset=_cache_rows(chosen, rows, valid, test, frames))
    return chosen, UserCode(tower if isinstance(tower, type) else None, losses, callbacks)


def _cache_rows(
    settings: TrainSettings, rows: Any, valid: Any, test: Any, side_frames: Mapping[str, Any]
) -> DatasetSettings:
    """Write rows in memory to the cache, and return the settings that name those files."""
    dataset = settings.dataset
    # A retriever reads only the named columns of its log.
    of_log = (
        replace(settings, dataset=replace(dataset, ignore_others=True)) if dataset.retrieves else settings
    )
    locate = partial(locate_rows, cache_dir=dataset.cache_dir, unread=partial(_unread_columns, of_log))
    paths: dict[str, Any] = {}
    if any(map(_is_in_memory, (rows, valid, test))):
        paths = locate(dataset.path if rows is None else rows, valid=valid, test=test)
    if _is_in_memory(rows):
        # The export would tell from the training rows' path what the others' were relative to.
        paths |= {key: os.path.abspath(path) for key, path in paths.items() if os.path.exists(path)}
    tables = dict(dataset.side_tables)
    for name, frame in side_frames.items():
        unread = partial(_unread_columns, settings, also=tables[name].ignore)
        tables[name] = replace(tables[name], path=locate(frame, unread=unread)["path"])
    return replace(dataset, side_tables=tables, **paths)


def settings_of(request: Request) -> TrainSettings:
    """Checked, and with those of an earlier run underneath, if the request names one."""
    if earlier_run := EarlierRun.resumed(request.folder("resume"), request.folder("output_dir")):
        latest = earlier_run.latest()
        # The config file is the newer of the two: it has what the last resume changed.
        if earlier_run.run is not None and earlier_run.run.config.is_file():
            stored = read_config(earlier_run.run.config)
        else:
            assert latest is not None
            stored = latest.settings
        return request.resuming(earlier_run.path, stored, latest.settings if latest else stored)
    if (init_from := request.folder("init_from")) is not None:
        earlier_run = EarlierRun.find("init_from", init_from)
        trained = earlier_run.trained()
        rows_source = trained.manifest.get("data_source"), trained.settings["dataset"]["name"]
        if rows_source == (SYNTHETIC, "criteo_small"):
            raise ConfigError(
                f"init_from: {earlier_run.path} was trained on generated rows, which stood in for a failed "
                "download, so its model knows nothing of real ones; leave init_from out"
            )
        return request.starting_from(earlier_run.path, trained.settings)
    return request.from_scratch()


def _unread_columns(settings: TrainSettings, names: Sequence[str], also: Sequence[str] = ()) -> set[str]:
    """Those that the settings leave out, and that neither they nor an earlier model need."""
    config, earlier_run = settings.dataset, EarlierRun.resumed(settings.resume, settings.output_dir)
    earlier = earlier_run.latest() if earlier_run else None
    if earlier is None and settings.init_from is not None:
        earlier = EarlierRun.find("init_from", settings.init_from).trained()
    needed = named_columns(config)
    if earlier is not None:
        with fetched(earlier.path / ENCODER_FOLDER) as folder:
            needed |= {*map(name_key, read_schema(folder).columns)}
    ignored = {name for name in names if is_ignored(name, names, config) and name_key(name) not in needed}
    return ignored | {*names} & {*also}


def _as_group(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"name": value}


def _is_in_memory(rows: object) -> bool:
    return not isinstance(rows, str | PathLike | None)


def _take_objects(
    settings: dict[str, Any],
    group: str,
    key: str,
    is_object: Callable[[Any], bool],
    name_of: Callable[..., str],
) -> dict[str, Any]:
    """By NAME, the objects at `GROUP.NAME.KEY`. In `settings`, `name_of(NAME, object)` takes their place."""
    entries, objects = settings.get(group), {}
    for name, entry in entries.items() if isinstance(entries, Mapping) else ():
        if isinstance(entry, Mapping) and is_object(entry.get(key)):
            objects[str(name)] = entry[key]
            settings[group] = {**settings[group], name: {**entry, key: name_of(name, entry[key])}}
    return objects


def _set_once(dataset: dict[str, Any], key: str, value: object, argument: str) -> None:
    if value is not None:
        if dataset.get(key) is not None:
            raise ConfigError(f"give {argument} or dataset.{key}, not both")
        dataset[key] = value
