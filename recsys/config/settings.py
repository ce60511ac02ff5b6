"""The settings of training: each one's description, type, default and check.

The manual's tables are generated from the `#:` comments. A setting with no default comes from a preset in
conf/. The values that a key may take are spelled out, since the modules that know them import torch.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any, Self

from recsys.config.cluster import ClusterSettings
from recsys.config.dataset import DatasetSettings
from recsys.errors import ConfigError, require, require_choice, require_positive
from recsys.tables import MODES

AUTO = "auto"
CUSTOM = "custom"
PRESET_GROUPS = ("dataset", "model", "optimizer", "cluster")
_MLP_KEYS = ("bottom_mlp", "top_mlp", "dropout")
_RETRIEVER_KEYS = ("dropout", "layers", "history", "temperature", "negatives")
RETRIEVERS = {"two_tower": _RETRIEVER_KEYS, "sasrec": (*_RETRIEVER_KEYS, "heads")}
TOWER_KEYS = {
    "dlrm": (*_MLP_KEYS, "concat_vectors"),
    "dcn_v2": (*_MLP_KEYS, "cross_layers", "cross_rank"),
    "deepfm": _MLP_KEYS,
    "mmoe": (*_MLP_KEYS, "expert_mlp", "experts"),
    "ple": (*_MLP_KEYS, "expert_mlp", "experts", "task_experts", "levels"),
    **RETRIEVERS,
    CUSTOM: ("_target_", "args"),
}
TABLE_DTYPES = ("float32", "float16", "bfloat16", "float64")
SHARDINGS = (AUTO, "table", "replicated", "row", "interleaved", "column")
GROUP_METRICS = ("gauc", "ndcg")
# Each with the metrics that `select_by` can name. The first is the default.
TASK_KINDS = dict.fromkeys(("binary", "soft"), ("auc", "pr_auc", "logloss", *GROUP_METRICS)) | {
    "regression": ("rmse",),
    "log_regression": ("rmsle",),
}
MEAN = "mean"
MOST_AUTO_EPOCHS = 100
OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")
# The defaults were chosen on logs of up to so many rows, in batches of this size.
_SMALL_LOG_ROWS, _SMALL_BATCH_SIZE = 250_000, 256
_MOST_DOUBLINGS = 7


@dataclass(frozen=True)
class ModelSettings:
    """The keys of all towers. One that the chosen tower does not take must keep its value from here."""

    #: The kind of tower.
    name: str
    #: The width of the tables and of the bottom MLP's output.
    embedding_dim: int
    #: Hidden widths of the MLP over the dense features.
    bottom_mlp: list[int] = field(default_factory=list)
    #: Hidden widths of the MLP before the output. `mmoe` and `ple` have one for each label.
    top_mlp: list[int] = field(default_factory=list)
    #: After each hidden layer of the top MLP and the experts.
    dropout: float = 0.0
    #: `dlrm` only. The top MLP also gets the pooled vectors, unlike the published DLRM's.
    concat_vectors: bool = False
    #: `dcn_v2` only. Cross layers, at most 1,000.
    cross_layers: int = 0
    #: `dcn_v2` only. Their matrices' rank. `null` is full.
    cross_rank: int | None = None
    #: `custom` only. Your tower's import path.
    _target_: str | None = None
    #: `custom` only. Its further arguments, as plain values.
    args: dict[str, Any] = field(default_factory=dict)
    #: `mmoe` and `ple` only. The widths of each expert.
    expert_mlp: list[int] = field(default_factory=list)
    #: `mmoe` and `ple` only. The shared experts in each level, at most 100.
    experts: int = 0
    #: `ple` only. Each label's own experts in each level, at most 100.
    task_experts: int = 0
    #: `ple` only. Levels of experts, at most 100.
    levels: int = 0
    #: Retrievers only. The layers of the query tower, at most 100.
    layers: int = 0
    #: `sasrec` only. The attention heads in each layer.
    heads: int = 0
    #: Retrievers only. The most events of a user that the query tower reads.
    history: int = 0
    #: Retrievers only. A logit is a cosine divided by this.
    temperature: float = 0.0
    #: Retrievers only. The items that a step draws beside its batch's own. A smaller catalogue is used whole.
    negatives: int = 0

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
        for key, least in (("experts", 1), ("task_experts", 0), ("levels", 1), ("layers", 0)):
            holds = key not in TOWER_KEYS[self.name] or least <= getattr(self, key) <= 100
            require(f"model.{key}", getattr(self, key), holds, f"from {least} to 100")
        for key in {"heads", "history", "temperature", "negatives"} & {*TOWER_KEYS[self.name]}:
            require_positive(f"model.{key}", getattr(self, key))
        require(
            "model.heads", self.heads, not self.embedding_dim % (self.heads or 1), "a factor of embedding_dim"
        )
        require("model.dropout", self.dropout, 0 <= self.dropout < 1, "at least 0 and below 1")
        require("model.cross_layers", self.cross_layers, 0 <= self.cross_layers <= 1000, "from 0 to 1000")
        require_positive("model.cross_rank", self.cross_rank)
        is_plain = repr(json.loads(json.dumps(self.args, default=str))) == repr(self.args)
        require("model.args", self.args, is_plain, "numbers, text, lists, and dicts with text for keys")
        if self.name == CUSTOM and self._target_ is None:
            raise ConfigError("model=custom needs model._target_, the tower's class, as in towers.MyTower")

    def tower_options(self) -> dict[str, Any]:
        """The tower's arguments, apart from the features."""
        options = (
            self.args if self.name == CUSTOM else {key: getattr(self, key) for key in TOWER_KEYS[self.name]}
        )
        return {"embedding_dim": self.embedding_dim, **options}


@dataclass(frozen=True)
class TableSettings:
    """One table's settings. Those not given follow the settings for all tables."""

    #: This table's own.
    mode: str
    #: This table's own.
    padding_idx: int | None
    #: This table's own.
    scale_grad_by_freq: bool
    #: This table's own.
    sharding: str | None = None
    #: This table's width. A learned matrix projects its vectors to `model.embedding_dim`.
    embedding_dim: int | None = None


@dataclass(frozen=True)
class TablesSettings:
    #: The weights' type: `float32`, `float16`, `bfloat16` or `float64`.
    dtype: str = "float32"
    #: How a bag's vectors are pooled: `sum`, `mean` or `max`.
    mode: str = "sum"
    #: A row that is left out of its bag.
    padding_idx: int | None = None
    #: Divide a row's gradient by its id's count in the batch.
    scale_grad_by_freq: bool = False
    #: `row`, `interleaved`, `column`, `table` or `replicated`. With `auto` the planner chooses.
    sharding: str = AUTO
    #: About the share of the tables to keep on the device. With `null`, only what does not fit goes to the
    #: host.
    cache_fraction: float | None = None
    #: The occurrence at which an id of a raw column gets its row.
    admit_after: int = 2
    #: Settings for single tables, by name.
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
    #: `binary`, `soft`, `regression` or `log_regression`.
    kind: str = "binary"
    #: The factor of its loss. With 0 it is only scored.
    weight: float = 1.0
    #: [Your own loss](training.md#your-own-loss), or its import path.
    loss: str | None = None


@dataclass(frozen=True)
class OptimizerSettings:
    """The tables have a fused optimizer, and the tower has AdamW."""

    #: The tables' optimizer.
    name: str
    #: The tables' learning rate. `auto`, for SGD, is 1, or more for a large `auto` batch.
    lr: Any
    #: Weight decay on the table rows that a step touches. `auto` is 0.0001, or less in [large
    #: batches](training.md#the-batch-size).
    weight_decay: Any = AUTO
    #: The tower's learning rate. `auto` is 0.0015, or more in large batches.
    dense_lr: Any = AUTO
    #: The tower's weight decay.
    dense_weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_choice("optimizer.name", self.name, OPTIMIZERS)
        require("optimizer.lr", self.lr, self.lr != AUTO or self.name == "sgd", f"a number for {self.name}")
        for key in ("lr", "weight_decay", "dense_lr", "dense_weight_decay"):
            if (value := _number_or_auto(self, "optimizer", key, float)) != AUTO:
                require(f"optimizer.{key}", value, 0 <= value < 1e38, "finite in float32 and at least 0")


@dataclass(frozen=True)
class TrainerSettings:
    #: The most epochs. `auto` is 100, with [averaging](training.md#how-long-to-train).
    epochs: Any = AUTO
    #: Stop after so many epochs without better validation. `null` never stops early.
    patience: int | None = 2
    #: The first updates, over which the learning rates rise linearly.
    warmup_steps: int = 0
    #: The last share of every epoch, over which the learning rates fall linearly to zero.
    decay_fraction: float = 0.25
    #: Rows in each forward and backward pass, over all ranks. `auto` grows with the training rows.
    batch_size: Any = AUTO
    #: Batches in each update.
    accumulation_steps: int = 1
    #: Clip all gradients' joint norm to this.
    max_grad_norm: float | None = None
    #: `float32`, or `bfloat16` to train the tower under autocast, as `auto` does on GPUs with bf16. Scoring
    #: is in fp32.
    precision: str = AUTO
    #: Compile the tower. With `null`, on a GPU from 200,000 steps.
    compile: bool | None = None
    #: Replay the step as a CUDA graph. With `null`, on a GPU from 200 steps.
    cuda_graph: bool | None = None
    #: The score that picks the best epoch: `METRIC`, `LABEL.METRIC` or `mean`. `null` is the first label's
    #: AUC, or else its error.
    select_by: str | None = None
    #: Log the run to MLflow too. It needs the extra `mlflow`.
    mlflow: bool = False
    #: The length of a retriever's scored lists.
    k: int = 10

    def __post_init__(self) -> None:
        if self.epochs == AUTO:
            require("trainer.patience", self.patience, self.patience is not None, "a number with epochs=auto")
        for key in ("epochs", "batch_size"):
            if (value := _number_or_auto(self, "trainer", key, int)) != AUTO:
                require_positive(f"trainer.{key}", value)
        for key in ("patience", "accumulation_steps", "max_grad_norm", "k"):
            require_positive(f"trainer.{key}", getattr(self, key))
        require("trainer.warmup_steps", self.warmup_steps, self.warmup_steps >= 0, "at least 0")
        require("trainer.decay_fraction", self.decay_fraction, 0 <= self.decay_fraction <= 1, "from 0 to 1")
        require_choice("trainer.precision", self.precision, (AUTO, "float32", "bfloat16"))

    @property
    def most_epochs(self) -> int:
        return MOST_AUTO_EPOCHS if self.epochs == AUTO else self.epochs


@dataclass(frozen=True)
class CheckpointSettings:
    #: Updates between checkpoints within an epoch. `null` is every 30 minutes.
    every_steps: int | None = None
    #: The newest checkpoints to keep, beside the best epoch's.
    keep: int = 3

    def __post_init__(self) -> None:
        require_positive("checkpoint.every_steps", self.every_steps)
        require_positive("checkpoint.keep", self.keep)


@dataclass(frozen=True)
class TrainSettings:
    dataset: DatasetSettings
    model: ModelSettings
    tables: TablesSettings
    optimizer: OptimizerSettings
    trainer: TrainerSettings
    checkpoint: CheckpointSettings
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    #: Seeds the initial weights, row order, dropout and rounding. The split follows `dataset.seed`.
    seed: int = 0
    #: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one.
    device: str = AUTO
    #: A new or empty folder for the run. `null` is `outputs/DATE_TIME`.
    output_dir: str | None = None
    #: A run or checkpoint to continue on the same rows.
    resume: str | None = None
    #: A run or checkpoint to train further on new rows.
    init_from: str | None = None
    #: Settings for single labels, by name.
    tasks: dict[str, TaskSettings] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require("seed", self.seed, 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")
        require_folders(self, "output_dir", "resume", "init_from")
        self._check_tasks()
        if not self.validates:
            needy = (("epochs", AUTO, "a number"), ("select_by", self.trainer.select_by or False, "null"))
            for key, value, other in needy:
                if getattr(self.trainer, key) == value:
                    raise ConfigError(
                        f"trainer.{key}={value} needs validation rows, but valid_fraction is 0; "
                        f"set trainer.{key} to {other}"
                    )
        self._check_retrieval()
        if self.trainer.select_by not in (None, MEAN) and not self.dataset.retrieves:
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
    def labels(self) -> list[str]:
        """One label is a list of one. It is "" where the data set or an earlier run supplies the name."""
        return list(self.dataset.labels) or [self.dataset.label or ""]

    @property
    def is_log_loss(self) -> bool:
        """Whether the training loss is one label's log loss, and so can be held against validation's."""
        return not (
            self.dataset.labels or self.dataset.retrieves or self.task(self.labels[0]).loss is not None
        )

    def for_rows(self, rows: int) -> Self:
        """With numbers for the batch size and the rates that are `auto`, for so many training rows.

        The batch grows more slowly than the log, so an epoch has more steps too: interactions take a
        thousand or so to show. Of the tables' optimizers only SGD needs another rate, as the others
        divide by the gradients' size.
        """
        trainer, optimizer, growth = self.trainer, self.optimizer, 1
        if trainer.batch_size == AUTO and self.dataset.retrieves:  # A softmax has a high cost for each step.
            trainer = replace(trainer, batch_size=2 ** min(max(int(0.8 * math.log2(rows) - 3.5), 6), 15))
        if trainer.batch_size == AUTO:
            growth = 2 ** min(int(0.75 * math.log2(max(rows / _SMALL_LOG_ROWS, 1))), _MOST_DOUBLINGS)
            trainer = replace(trainer, batch_size=_SMALL_BATCH_SIZE * growth)
        # A rare id's gradient shrinks with the batch's mean, and its decay must not come to outweigh it.
        suited = {"weight_decay": 0.0001 / growth, "dense_lr": round(0.0015 * growth ** (1 / 3), 4)}
        suited["lr"] = float(growth)
        suited |= {"weight_decay": 0.0} if self.dataset.retrieves else {}
        chosen: Any = {key: value for key, value in suited.items() if getattr(optimizer, key) == AUTO}
        return replace(self, trainer=trainer, optimizer=replace(optimizer, **chosen))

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
        if not any(self.task(label).weight for label in self.labels):
            raise ConfigError("at least one of tasks must have a weight above 0")
        if self.dataset.negative_rate != 1 and self.task(self.labels[0]).kind != "binary":
            raise ConfigError(
                f"dataset.negative_rate is that of the first label, so {labels[0]} must be binary"
            )

    def _check_retrieval(self) -> None:
        name, retrieves, tables = self.model.name, self.dataset.retrieves, self.tables
        if name in RETRIEVERS and not retrieves:
            raise ConfigError(f"model={name} is a retriever, which needs dataset.user and dataset.item")
        if retrieves:
            require(
                "model", name, name in RETRIEVERS, f"{' or '.join(RETRIEVERS)} with dataset.user and item"
            )
            require("tasks", list(self.tasks), not self.tasks, "left out for a retriever")
            require_choice("trainer.select_by", self.trainer.select_by or "ndcg", ("ndcg", "recall", "mrr"))
            fixed = {"mode": "sum", "padding_idx": None, "scale_grad_by_freq": False, "embedding_dim": None}
            for table, (key, usual) in product((tables, *tables.per_table.values()), fixed.items()):
                value = getattr(table, key, usual)
                require(f"a table's {key}", value, value == usual, "left out for a retriever")

    def _check_selection(self, select_by: str) -> None:
        label, _, metric = select_by.rpartition(".")
        require("trainer.select_by", select_by, label in ("", *self.labels), "mean, METRIC or LABEL.METRIC")
        require_choice("trainer.select_by", metric, TASK_KINDS[self.task(label or self.labels[0]).kind])
        if metric in GROUP_METRICS and self.dataset.group is None:
            raise ConfigError(f"trainer.select_by={select_by} needs dataset.group, such as the user's column")


def _number_or_auto(settings: object, group: str, key: str, kind: type) -> Any:
    """Check such a setting, and leave a number as a `kind`."""
    if (value := getattr(settings, key)) == AUTO:
        return value
    with suppress(ValueError):
        object.__setattr__(settings, key, number := kind(str(value)))
        return number
    raise ConfigError(f"{group}.{key} must be a {'whole ' * (kind is int)}number, or auto, got {value!r}")


def require_folders(settings: object, *keys: str) -> None:
    for key in keys:
        require(key, getattr(settings, key), getattr(settings, key) != "", "a folder's path or null")
