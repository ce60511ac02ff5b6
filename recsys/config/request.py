"""The settings of a training run: presets or an earlier run's settings, then those that the user names."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from recsys.config.dataset import ENCODING_SETTINGS
from recsys.config.settings import TrainSettings
from recsys.config.values import Values, as_literal, defaults_of, instantiate, leaves, merged
from recsys.errors import ConfigError, describe_differences

PRESET_GROUPS = ("dataset", "model", "optimizer")
FREE_ON_RESUME = (
    # Where the rows are found may change: the checkpoint knows them by their content.
    "dataset.*path",
    "dataset.name",
    "dataset.cache_dir",
    "dataset.allow_synthetic",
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
    "trainer.precision",
    "trainer.warmup_steps",
)
FIXED_BY_INIT = ("model.*", "tables.*", "optimizer.name", *(f"dataset.{key}" for key in ENCODING_SETTINGS))
FREE_ON_INIT = ("model.dropout", "tables.*sharding", "tables.*scale_grad_by_freq")
# What runs did before these keys existed, where that is not today's default.
BEFORE_THE_KEY = {"trainer": {"patience": None, "decay_fraction": 0.0}}


@dataclass(frozen=True)
class Request:
    """What a command line or a call of `fit` asks for.

    Attributes:
        fresh: All the values of a run from scratch.
        named: Those that the user gave. They alone replace an earlier run's.
        presets: The presets that the user chose, by group.
    """

    fresh: Values
    named: Values
    presets: Mapping[str, str]

    @classmethod
    def of(cls, keywords: Mapping[str, Any], implied: Mapping[str, str] | None = None) -> Self:
        """A group's `name` chooses its preset. One that is `implied` holds for a run from scratch only."""
        named, presets = as_literal(keywords), {}
        for group in PRESET_GROUPS:
            if isinstance(named.get(group), dict) and "name" in named[group]:
                presets[group] = named[group].pop("name")
        usual = ChainMap(*(entry for entry in read_conf("train")["defaults"] if isinstance(entry, dict)))
        chosen = {**usual, **(implied or {}), **presets}
        base = merged(defaults_of(TrainSettings), {group: _preset(group, chosen[group]) for group in chosen})
        return cls(merged(base, named), named, presets)

    def folder(self, key: str) -> str | None:
        """`resume`, `init_from` or `output_dir`, which decide where the other settings come from."""
        values = OmegaConf.create(self.fresh, flags={"allow_objects": True})
        found = OmegaConf.select(values, key, throw_on_resolution_failure=False)
        return None if found in (None, "") else str(found)

    def from_scratch(self) -> TrainSettings:
        return instantiate(TrainSettings, self.fresh)

    def resuming(self, path: Path, stored: dict[str, Any], trained_with: dict[str, Any]) -> TrainSettings:
        """`stored` has what the last resume changed, and `trained_with` is the checkpoint's."""
        settings = self._over(stored, self._fresh_values("resume", "output_dir"))
        if changes := _changes(trained_with, settings, fixed=("*",), free=FREE_ON_RESUME):
            raise ConfigError(
                f"cannot resume {path} with other settings: {changes}; leave them out, or begin a new run"
            )
        return settings

    def starting_from(self, path: Path, stored: dict[str, Any]) -> TrainSettings:
        paths = {key: self.fresh["dataset"].get(key) for key in stored["dataset"] if key.endswith("path")}
        settings = self._over(
            stored, {"dataset": paths} | self._fresh_values("resume", "init_from", "output_dir")
        )
        if changes := _changes(stored, settings, fixed=FIXED_BY_INIT, free=FREE_ON_INIT):
            raise ConfigError(
                f"init_from takes the model, optimizer and encoder of {path} as they are, but {changes}"
            )
        return settings

    def _fresh_values(self, *keys: str) -> Values:
        """For keys that a config file may give as well as the user."""
        return {key: self.fresh.get(key) for key in keys}

    def _over(self, stored: dict[str, Any], replaced: Values) -> TrainSettings:
        values = _as_values(stored)
        for group, name in self.presets.items():
            # Naming the kind that a run already has, such as optimizer=adam, does not reset its other keys.
            if values[group]["name"] != name:
                values[group] = self.fresh[group]
        return instantiate(TrainSettings, merged(merged(values, replaced), self.named))


def presets_of(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files("recsys.conf") / group).iterdir())


def read_conf(name: str) -> Any:
    return OmegaConf.to_container(
        OmegaConf.create((files("recsys.conf") / f"{name}.yaml").read_text("utf-8"))
    )


def _preset(group: str, name: object) -> Values:
    if name not in presets_of(group):
        raise ConfigError(
            f"no config named {f'{group}/{name}'!r}; choose from {', '.join(presets_of(group))}"
        )
    return read_conf(f"{group}/{name}")


def _as_values(stored: dict[str, Any]) -> Values:
    return merged(BEFORE_THE_KEY, as_literal(stored))


def _changes(
    stored: dict[str, Any], settings: TrainSettings, *, fixed: tuple[str, ...], free: tuple[str, ...]
) -> str:
    before = dict(leaves(asdict(instantiate(TrainSettings, _as_values(stored)))))
    now = dict(leaves(asdict(settings)))

    def matches(key: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(".".join(key), pattern) for pattern in patterns)

    def held(values: dict[tuple[str, ...], Any]) -> dict[str, Any]:
        return {
            # A table with no settings of its own follows those for all tables.
            ".".join(key): values.get(key, values.get((key[0], key[-1])))
            for key in before | now
            if matches(key, fixed) and not matches(key, free)
        }

    return describe_differences(held(before), held(now))
