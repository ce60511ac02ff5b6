"""Every setting, with its type, its default and its check. One with no default comes from a preset in conf/.

The values that a key may take are spelled out, since the modules that know them import torch.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

from recsys.config.dataset import FORM_SETTINGS, DatasetSettings
from recsys.errors import ConfigError, require, require_choice, require_positive
from recsys.tables import MODES

AUTO = "auto"
CUSTOM = "custom"
PRESET_GROUPS = ("dataset", "model", "optimizer")
_MLP_KEYS = ("bottom_mlp", "top_mlp", "dropout")
TOWER_KEYS = {
    "dlrm": (*_MLP_KEYS, "concat_vectors"),
    "dcn_v2": (*_MLP_KEYS, "cross_layers", "cross_rank"),
    "deepfm": _MLP_KEYS,
    "mmoe": (*_MLP_KEYS, "expert_mlp", "experts"),
    "ple": (*_MLP_KEYS, "expert_mlp", "experts", "task_experts", "levels"),
    CUSTOM: ("_target_", "args"),
}
TABLE_DTYPES = ("float32", "float16", "bfloat16", "float64")
SHARDINGS = (AUTO, "table", "replicated", "row", "interleaved", "column")
TASK_KINDS = ("binary", "soft", "regression", "log_regression")
# The figures that `trainer.select_by` can name, by the kind of task.
_SELECTABLE = dict.fromkeys(("binary", "soft"), ("auc", "gauc", "ndcg", "pr_auc", "logloss")) | {
    "regression": ("rmse",),
    "log_regression": ("rmsle",),
}
MEAN = "mean"
MOST_AUTO_EPOCHS = 100
_AUTO_BITS_AUC_DROP = 0.001
OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")


@dataclass(frozen=True)
class ModelSettings:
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
    expert_mlp: list[int] = field(default_factory=list)
    experts: int = 0
    task_experts: int = 0
    levels: int = 0

    def __post_init__(self) -> None:
        require_choice("model.name", self.name, TOWER_KEYS)
        for key, value in asdict(self).items():
            takers = [f"model={name}" for name, keys in TOWER_KEYS.items() if key in keys]
            if takers and key not in TOWER_KEYS[self.name] and value:
                raise ConfigError(
                    f"model.{key} is a setting of {' or '.join(takers)}, and the model is {self.name}"
                )
        require_positive("model.embedding_dim", self.embedding_dim)
        for key in ("bottom_mlp", "top_mlp", "expert_mlp"):
            widths = getattr(self, key)
            # OmegaConf lets a nested list through as an item of list[int].
            valid = all(isinstance(width, int) and width > 0 for width in widths)
            require(f"model.{key}", widths, valid, "a list of positive widths")
        if self.name in ("mmoe", "ple"):
            require("model.expert_mlp", self.expert_mlp, len(self.expert_mlp) > 0, "at least one width")
        for key, least in (("experts", 1), ("task_experts", 0), ("levels", 1)):
            holds = key not in TOWER_KEYS[self.name] or least <= getattr(self, key) <= 100
            require(f"model.{key}", getattr(self, key), holds, f"from {least} to 100")
        require("model.dropout", self.dropout, 0 <= self.dropout < 1, "at least 0 and below 1")
        require("model.cross_layers", self.cross_layers, 0 <= self.cross_layers <= 1000, "from 0 to 1000")
        require_positive("model.cross_rank", self.cross_rank)
        is_plain = repr(json.loads(json.dumps(self.args, default=str))) == repr(self.args)
        require("model.args", self.args, is_plain, "numbers, text, lists, and dicts with text for keys")
        if self.name == CUSTOM and self._target_ is None:
            raise ConfigError("model=custom needs model._target_, the tower's class, as in towers.MyTower")

    def tower_options(self) -> dict[str, Any]:
        """The tower's arguments, apart from the features."""
        own = self.args if self.name == CUSTOM else {key: getattr(self, key) for key in TOWER_KEYS[self.name]}
        return {"embedding_dim": self.embedding_dim, **own}


@dataclass(frozen=True)
class TableSettings:
    """One table's settings. Those not given follow the settings for all tables."""

    mode: str
    padding_idx: int | None
    scale_grad_by_freq: bool
    sharding: str | None = None
    embedding_dim: int | None = None


@dataclass(frozen=True)
class TablesSettings:
    dtype: str = "float32"
    mode: str = "sum"
    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    sharding: str = AUTO
    cache_fraction: float | None = None
    admit_after: int = 2
    per_table: dict[str, TableSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("tables.dtype", self.dtype, TABLE_DTYPES)
        require_choice("tables.mode", self.mode, MODES)
        require_choice("tables.sharding", self.sharding, SHARDINGS)
        fraction = self.cache_fraction
        require(
            "tables.cache_fraction", fraction, fraction is None or 0 < fraction <= 1, "null, or in (0, 1]"
        )
        require("tables.admit_after", self.admit_after, self.admit_after >= 1, "at least 1")
        for name, table in self.per_table.items():
            require_choice(f"tables.per_table.{name}.mode", table.mode, MODES)
            require_positive(f"tables.per_table.{name}.embedding_dim", table.embedding_dim)
            if table.sharding is not None:
                require_choice(f"tables.per_table.{name}.sharding", table.sharding, SHARDINGS)


@dataclass(frozen=True)
class TaskSettings:
    kind: str = "binary"
    weight: float = 1.0
    loss: str | None = None


@dataclass(frozen=True)
class OptimizerSettings:
    """`name`, `lr` and `weight_decay` are the tables'."""

    name: str
    lr: float
    weight_decay: float = 0.0001
    dense_lr: float = 0.0015
    dense_weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_choice("optimizer.name", self.name, OPTIMIZERS)
        for key in ("lr", "weight_decay", "dense_lr", "dense_weight_decay"):
            value = getattr(self, key)
            require(f"optimizer.{key}", value, 0 <= value < 1e38, "finite in float32 and at least 0")


@dataclass(frozen=True)
class TrainerSettings:
    epochs: Any = AUTO  # Or a number.
    patience: int | None = 2
    warmup_steps: int = 0
    decay_fraction: float = 0.25
    batch_size: int = 256
    accumulation_steps: int = 1
    max_grad_norm: float | None = None
    precision: str = AUTO
    compile: bool | None = None
    cuda_graph: bool | None = None
    select_by: str | None = None
    mlflow: bool = False

    def __post_init__(self) -> None:
        if self.epochs == AUTO:
            require("trainer.patience", self.patience, self.patience is not None, "a number with epochs=auto")
        else:
            is_whole = str(self.epochs).removeprefix("-").isdecimal()
            require("trainer.epochs", self.epochs, is_whole, "a whole number, or auto")
            object.__setattr__(self, "epochs", int(self.epochs))
            require_positive("trainer.epochs", self.epochs)
        for key in ("patience", "batch_size", "accumulation_steps", "max_grad_norm"):
            require_positive(f"trainer.{key}", getattr(self, key))
        require("trainer.warmup_steps", self.warmup_steps, self.warmup_steps >= 0, "at least 0")
        require("trainer.decay_fraction", self.decay_fraction, 0 <= self.decay_fraction <= 1, "from 0 to 1")
        require_choice("trainer.precision", self.precision, (AUTO, "float32", "bfloat16"))

    @property
    def most_epochs(self) -> int:
        return MOST_AUTO_EPOCHS if self.epochs == AUTO else self.epochs


@dataclass(frozen=True)
class CheckpointSettings:
    every_steps: int | None = None
    keep: int = 3

    def __post_init__(self) -> None:
        require_positive("checkpoint.every_steps", self.every_steps)
        require_positive("checkpoint.keep", self.keep)


@dataclass(frozen=True)
class TrainSettings:
    """docs/training.md describes them."""

    dataset: DatasetSettings
    model: ModelSettings
    tables: TablesSettings
    optimizer: OptimizerSettings
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    seed: int = 0
    device: str = AUTO
    output_dir: str | None = None
    resume: str | None = None
    init_from: str | None = None
    tasks: dict[str, TaskSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require("seed", self.seed, 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")
        _require_folders(self, "output_dir", "resume", "init_from")
        self._check_tasks()
        if not self.validates:
            needy = (("epochs", AUTO, "a number"), ("select_by", self.trainer.select_by or False, "null"))
            for key, value, other in needy:
                if getattr(self.trainer, key) == value:
                    raise ConfigError(
                        f"trainer.{key}={value} needs validation rows, but valid_fraction is 0; "
                        f"set trainer.{key} to {other}"
                    )
        if self.trainer.select_by not in (None, MEAN):
            self._check_selection(str(self.trainer.select_by))

    @property
    def validates(self) -> bool:
        return self.dataset.valid_fraction > 0 or self.dataset.valid_path is not None

    @property
    def down_sampled(self) -> list[str]:
        """The held-out splits that are cut from a down-sampled log. A file of their own is a full one."""
        cut = [split for split in ("valid", "test") if getattr(self.dataset, f"{split}_path") is None]
        return cut if self.dataset.negative_rate != 1 else []

    @property
    def kinds(self) -> dict[str, str]:
        return {label: task.kind for label, task in self.tasks.items() if label in self.dataset.labels}

    @property
    def has_own_loss(self) -> bool:
        return any(task.loss is not None for task in self.tasks.values())

    @property
    def is_log_loss(self) -> bool:
        """Whether the training loss is one label's log loss, and so can be held against validation's."""
        return not (self.dataset.labels or self.has_own_loss)

    def task(self, label: str) -> TaskSettings:
        return self.tasks.get(label, TaskSettings())

    def _check_tasks(self) -> None:
        labels = self.dataset.labels
        for label, task in self.tasks.items():
            # `dataset.label` is binary and has the whole loss, so only the loss itself can be chosen.
            if label not in labels and (label != self.dataset.label or task != TaskSettings(loss=task.loss)):
                raise ConfigError(f"tasks.{label} names none of dataset.labels, which is {list(labels)}")
            require_choice(f"tasks.{label}.kind", task.kind, TASK_KINDS)
            require(
                f"tasks.{label}.weight", task.weight, 0 <= task.weight < math.inf, "finite and at least 0"
            )
        if labels and not any(self.task(label).weight for label in labels):
            raise ConfigError("at least one of tasks must have a weight above 0")
        if labels and self.dataset.negative_rate != 1 and self.task(labels[0]).kind != "binary":
            raise ConfigError(
                f"dataset.negative_rate is that of the first label, so {labels[0]} must be binary"
            )

    def _check_selection(self, select_by: str) -> None:
        label, _, figure = select_by.rpartition(".")
        labels = self.dataset.labels or [self.dataset.label or ""]
        require(
            "trainer.select_by",
            select_by,
            label in ("", *labels),
            "mean, FIGURE or LABEL.FIGURE",
        )
        require_choice("trainer.select_by", figure, _SELECTABLE[self.task(label or labels[0]).kind])
        if figure in ("gauc", "ndcg") and self.dataset.group is None:
            raise ConfigError(f"trainer.select_by={select_by} needs dataset.group, such as the user's column")


@dataclass(frozen=True)
class ExportSettings:
    """docs/inference.md describes these and the rest."""

    run: str | None = None
    output_dir: str | None = None
    bits: str = "8"
    max_auc_drop: float | None = None
    search_range: bool = False
    prune_below: int = 0
    max_rows: int = 500_000
    onnx: bool = False
    device: str = AUTO

    def __post_init__(self) -> None:
        _require_folders(self, "run", "output_dir")
        require("bits", self.bits, self.bits in ("8", "4", "2", AUTO), "8, 4, 2 or auto")
        if self.max_auc_drop is None and self.bits == AUTO:
            object.__setattr__(self, "max_auc_drop", _AUTO_BITS_AUC_DROP)
        require("max_auc_drop", self.max_auc_drop, 0 <= (self.max_auc_drop or 0) <= 1, "from 0 to 1, or null")
        require("prune_below", self.prune_below, self.prune_below >= 0, "at least 0")
        require("max_rows", self.max_rows, self.max_rows >= 1, "at least 1")


@dataclass(frozen=True)
class _ScoringSettings:
    run: str | None = None
    input: str | None = None
    output: str | None = None
    device: str = AUTO
    # How the input was saved, where that differs from the training rows.
    separator: str | None = None
    quote: str | None = None
    escape: str | None = None
    decimal: str | None = None
    text_encoding: str | None = None
    positive: Any = None
    time_format: str | None = None
    _suffixes: ClassVar[tuple[str, ...]] = (".json",)

    def __post_init__(self) -> None:
        if not self.input:
            raise ConfigError("name the rows to score with input=FILE")
        _require_folders(self, "run")
        if self.output is not None and PurePath(self.output).suffix.lower() not in self._suffixes:
            raise ConfigError(f"output must end in {' or '.join(self._suffixes)}, got {self.output!r}")

    @property
    def form(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in FORM_SETTINGS}


@dataclass(frozen=True)
class EvaluateSettings(_ScoringSettings):
    importance: bool = False
    chart: str | None = None


@dataclass(frozen=True)
class PredictSettings(_ScoringSettings):
    keep: list[str] = field(default_factory=list)
    _suffixes = (".csv", ".parquet")


def _require_folders(settings: object, *keys: str) -> None:
    for key in keys:
        require(key, getattr(settings, key), getattr(settings, key) != "", "a folder's path or null")
