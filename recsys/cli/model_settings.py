"""The `model.*` settings, and the tower arguments that they stand for."""

import inspect
from dataclasses import asdict, dataclass, field
from typing import Any

from recsys.config.checks import ConfigError, require, require_choice, require_positive
from recsys.models.description import ARCHITECTURES, CUSTOM
from recsys.models.own_tower import import_tower


@dataclass
class ModelConfig:
    """The keys of all towers. One that the chosen tower does not take must keep its value from here."""

    name: str
    embedding_dim: int
    bottom_mlp: list[int] = field(default_factory=list)
    top_mlp: list[int] = field(default_factory=list)
    dropout: float = 0.0
    concat_vectors: bool = False
    cross_layers: int = 0
    cross_rank: int | None = None
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)


def tower_options(model: ModelConfig) -> dict[str, Any]:
    """The tower's arguments, apart from the feature counts."""
    if model.name == CUSTOM:
        return {"embedding_dim": model.embedding_dim, **model.args}
    return {key: value for key, value in asdict(model).items() if key in _keys_of(model.name)}


def check_model(model: ModelConfig) -> None:
    names = (*ARCHITECTURES, CUSTOM)
    require_choice("model.name", model.name, names)
    for key, unset in asdict(ModelConfig(model.name, model.embedding_dim)).items():
        if getattr(model, key) != unset and key not in _keys_of(model.name):
            takers = " or ".join(f"model={name}" for name in names if key in _keys_of(name))
            raise ConfigError(f"model.{key} is a setting of {takers}, and the model is {model.name}")
    require_positive("model.embedding_dim", model.embedding_dim)
    for key, widths in (("model.bottom_mlp", model.bottom_mlp), ("model.top_mlp", model.top_mlp)):
        # OmegaConf lets a nested list through as an item of list[int].
        valid = all(isinstance(width, int) and width > 0 for width in widths)
        require(key, widths, valid, "a list of positive widths")
    require("model.dropout", model.dropout, 0 <= model.dropout < 1, "at least 0 and below 1")
    require("model.cross_layers", model.cross_layers, model.cross_layers >= 0, "at least 0")
    if model.cross_rank is not None:
        require("model.cross_rank", model.cross_rank, model.cross_rank > 0, "a positive number or null")
    if model.name == CUSTOM:
        _check_own_tower(model)


def _keys_of(name: str) -> set[str]:
    return {"_target_", "args"} if name == CUSTOM else set(inspect.signature(ARCHITECTURES[name]).parameters)


def _check_own_tower(model: ModelConfig) -> None:
    if model._target_ is None:
        raise ConfigError("model=custom needs model._target_, the tower's class, as in towers.MyTower")
    given = {"num_dense": 0, "num_sparse": 0, "embedding_dim": 0}
    if repeated := sorted(given.keys() & model.args.keys()):
        raise ConfigError(f"model.args.{repeated[0]} must be left out: every tower is given it")
    try:
        inspect.signature(import_tower(model._target_)).bind(**given, **model.args)
    except ValueError as error:
        raise ConfigError(f"model._target_: {error}") from error
    except TypeError as error:
        raise ConfigError(
            f"{model._target_} must take {', '.join(given)} and the keys of model.args: {error}"
        ) from error
