"""The keys of the training config and the values they may take. Defaults are in conf/."""

import math
from dataclasses import dataclass
from typing import Any

from omegaconf import II

from recsys.cli.model_settings import ModelConfig, check_model
from recsys.config.checks import require, require_choice, require_positive
from recsys.data import DatasetConfig
from recsys.distributed.placement import SHARDINGS
from recsys.models.description import TABLE_DTYPES
from recsys.tables import MODES
from recsys.training.optimizers import TABLE_OPTIMIZERS, OptimizerConfig

AUTO = "auto"


@dataclass
class TableConfig:
    """One table's settings. Those not given follow the settings for all tables."""

    mode: str = II("tables.mode")
    padding_idx: int | None = II("tables.padding_idx")
    scale_grad_by_freq: bool = II("tables.scale_grad_by_freq")
    sharding: str | None = None


@dataclass
class TablesConfig:
    dtype: str
    mode: str
    padding_idx: int | None
    scale_grad_by_freq: bool
    sharding: str
    per_table: dict[str, TableConfig]


@dataclass
class TrainerConfig:
    epochs: int
    patience: int | None
    warmup_steps: int
    decay_fraction: float
    batch_size: int
    accumulation_steps: int
    max_grad_norm: float | None
    compile: bool | None
    cuda_graph: bool | None


@dataclass
class CheckpointConfig:
    every_steps: int | None
    keep: int


@dataclass
class TrainConfig:
    dataset: DatasetConfig
    model: ModelConfig
    tables: TablesConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    seed: int
    device: str
    output_dir: str | None
    resume: str | None
    init_from: str | None

    def __post_init__(self) -> None:
        require("seed", self.seed, 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")
        for key in ("output_dir", "resume", "init_from"):
            require(key, getattr(self, key), getattr(self, key) != "", "a folder's path or null")
        check_model(self.model)
        _check_tables(self.tables)
        _check_optimizer(self.optimizer)
        _check_trainer(self.trainer)
        _check_checkpoint(self.checkpoint)


@dataclass
class _ComposedTablesConfig(TablesConfig):
    per_table: dict[str, Any]


@dataclass
class ComposedTrainConfig(TrainConfig):
    """What Hydra composes with: it cannot add `+a.b.c=1` to a typed dict. `TrainConfig` is checked after."""

    tables: _ComposedTablesConfig


def _check_tables(tables: TablesConfig) -> None:
    require_choice("tables.dtype", tables.dtype, TABLE_DTYPES)
    require_choice("tables.mode", tables.mode, MODES)
    require_choice("tables.sharding", tables.sharding, (AUTO, *SHARDINGS))
    for name, table in tables.per_table.items():
        require_choice(f"tables.per_table.{name}.mode", table.mode, MODES)
        if table.sharding is not None:
            require_choice(f"tables.per_table.{name}.sharding", table.sharding, (AUTO, *SHARDINGS))


def _check_optimizer(optimizer: OptimizerConfig) -> None:
    require_choice("optimizer.name", optimizer.name, TABLE_OPTIMIZERS)
    for key in ("lr", "weight_decay", "dense_lr", "dense_weight_decay"):
        value = getattr(optimizer, key)
        require(f"optimizer.{key}", value, 0 <= value < math.inf, "finite and at least 0")


def _check_trainer(trainer: TrainerConfig) -> None:
    require_positive("trainer.epochs", trainer.epochs)
    require_positive("trainer.batch_size", trainer.batch_size)
    require_positive("trainer.accumulation_steps", trainer.accumulation_steps)
    require("trainer.warmup_steps", trainer.warmup_steps, trainer.warmup_steps >= 0, "at least 0")
    require("trainer.decay_fraction", trainer.decay_fraction, 0 <= trainer.decay_fraction <= 1, "from 0 to 1")
    if trainer.patience is not None:
        require_positive("trainer.patience", trainer.patience)
    if trainer.max_grad_norm is not None:
        require_positive("trainer.max_grad_norm", trainer.max_grad_norm)


def _check_checkpoint(checkpoint: CheckpointConfig) -> None:
    require_positive("checkpoint.keep", checkpoint.keep)
    if checkpoint.every_steps is not None:
        require_positive("checkpoint.every_steps", checkpoint.every_steps)
