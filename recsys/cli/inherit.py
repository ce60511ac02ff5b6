"""The settings of a run that resumes another or starts from one: that run's, then the command line's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from recsys.cli.launch import ConfigError, instantiate
from recsys.cli.schema import TrainConfig
from recsys.config.dataset import ENCODING_SETTINGS
from recsys.training.checkpoint import describe_differences
from recsys.training.origin import Origin
from recsys.training.run_folder import RunFolder, is_unused

Key = tuple[str, ...]

# Where the rows are found may change: the checkpoint knows them by their content.
LOCATIONS = ("dataset.*path", "dataset.name", "dataset.cache_dir", "dataset.allow_synthetic")
FREE_ON_RESUME = (
    *LOCATIONS,
    "device",
    "output_dir",
    "resume",
    "checkpoint.*",
    "tables.*sharding",
    "optimizer.*lr",
    "optimizer.*weight_decay",
    "trainer.compile",
    "trainer.cuda_graph",
    "trainer.decay_fraction",
    "trainer.epochs",
    "trainer.max_grad_norm",
    "trainer.patience",
    "trainer.warmup_steps",
)
FIXED_BY_INIT = ("model.*", "tables.*", "optimizer.name", *(f"dataset.{key}" for key in ENCODING_SETTINGS))
FREE_ON_INIT = ("model.dropout", "tables.*sharding", "tables.*scale_grad_by_freq")
# What runs did before these keys existed, where that is not today's default.
BEFORE_THE_KEY = {
    "model": {"concat_vectors": False},
    "trainer": {"patience": None, "warmup_steps": 0, "decay_fraction": 0.0},
}


def configure(composed: DictConfig) -> TrainConfig:
    named = _plain(composed)
    resume, init_from, output_dir = (
        OmegaConf.select(composed, key, throw_on_resolution_failure=False)
        for key in ("resume", "init_from", "output_dir")
    )
    if resume and not is_first_start(resume, output_dir):
        return _resuming(Origin.find("resume", resume), named)
    if init_from:
        return _starting_from(Origin.find("init_from", init_from), named)
    return instantiate(TrainConfig, composed)


def is_first_start(resume: str, output_dir: str | None) -> bool:
    """`output_dir=X resume=X` serves for every start of a job, the first included."""
    return is_same_folder(resume, output_dir) and is_unused(Path(resume).expanduser())


def is_same_folder(first: str, second: str | None) -> bool:
    return second is not None and Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _resuming(origin: Origin, named: dict[str, Any]) -> TrainConfig:
    latest = origin.latest()
    # The config file is the newer of the two: it has what the last resume changed.
    if origin.run is not None and origin.run.config.is_file():
        stored = _read_config(origin.run)
    else:
        assert latest is not None
        stored = latest.settings
    config = _overridden(stored | {"output_dir": None}, named)
    changes = _changes(latest.settings if latest else stored, config, fixed=("*",), free=FREE_ON_RESUME)
    if changes:
        raise ConfigError(
            f"cannot resume {origin.path} with other settings: {changes}; leave them out, or begin a new run"
        )
    return config


def _starting_from(origin: Origin, named: dict[str, Any]) -> TrainConfig:
    stored = origin.trained().settings
    dataset = {key: value for key, value in stored["dataset"].items() if not key.endswith("path")}
    config = _overridden(stored | {"dataset": dataset, "output_dir": None, "resume": None}, named)
    if changes := _changes(stored, config, fixed=FIXED_BY_INIT, free=FREE_ON_INIT):
        raise ConfigError(
            f"init_from takes the model, optimizer and encoder of {origin.path} as they are, but {changes}"
        )
    return config


def _read_config(run: RunFolder) -> dict[str, Any]:
    try:
        stored = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(run.config), resolve=True))
        del stored["data_source"]
    except Exception as error:  # OmegaConf passes on the errors of its YAML parser.
        raise ConfigError(f"{run.config} is damaged, or is not the config of a run") from error
    return stored


def _overridden(stored: Mapping[str, Any], named: dict[str, Any]) -> TrainConfig:
    """`stored`, with the keys on the command line taken from `named`."""
    settings = _over_defaults(stored)
    state = HydraConfig.get()
    for override in OverridesParser.create().parse_overrides(list(state.overrides.task)):
        key, value = tuple(override.key_or_group.split(".")), override.value()
        # Naming the kind that a run already has, such as optimizer=adam, does not reset its other keys.
        if key[0] in settings and not (
            key[0] in state.runtime.choices and settings[key[0]].get("name") == value
        ):
            for leaf, _ in _leaves(value, key):
                _copy(leaf, named, settings)
    for key in (("resume",), ("output_dir",)):  # A config file may give these, too.
        _copy(key, named, settings)
    return instantiate(TrainConfig, OmegaConf.create(settings))


def _over_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A key that came after `stored` was written has the value that leaves that run as it was."""
    settings = _plain(_defaults())
    for key, value in (*_leaves(BEFORE_THE_KEY), *_leaves(stored)):
        _parent(settings, key)[key[-1]] = as_literal(value)
    return settings


@cache
def _defaults() -> DictConfig:
    return hydra.compose("train")


def _changes(stored: Mapping[str, Any], config: TrainConfig, *, fixed: Key, free: Key) -> str:
    before = dict(_leaves(asdict(instantiate(TrainConfig, OmegaConf.create(_over_defaults(stored))))))
    now = dict(_leaves(asdict(config)))

    def matches(key: Key, patterns: Key) -> bool:
        return any(fnmatchcase(".".join(key), pattern) for pattern in patterns)

    def held(settings: dict[Key, Any]) -> dict[str, Any]:
        return {
            # A table with no settings of its own follows those for all tables.
            ".".join(key): settings.get(key, settings.get((key[0], key[-1])))
            for key, value in (before | now).items()
            if value != {} and matches(key, fixed) and not matches(key, free)
        }

    return describe_differences(held(before), held(now))


def _leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _leaves(inner, (*key, name))
    else:
        yield key, value


def _copy(key: Key, source: dict[str, Any], target: dict[str, Any]) -> None:
    if key[-1] in _parent(source, key):
        _parent(target, key)[key[-1]] = _parent(source, key)[key[-1]]
    else:
        _parent(target, key).pop(key[-1], None)


def _parent(settings: dict[str, Any], key: Key) -> dict[str, Any]:
    for name in key[:-1]:
        if not isinstance(settings.get(name), dict):
            settings[name] = {}
        settings = settings[name]
    return settings


def as_literal(value: Any) -> Any:
    """Escape `value`, so that OmegaConf does not take a `${` in it for an interpolation."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))
