"""The settings of exporting, evaluating, predicting and serving, in the same form as those of training."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar

from recsys.config.cluster import ClusterSettings
from recsys.config.columns import FORM_SETTINGS
from recsys.config.settings import AUTO, require_folders
from recsys.errors import ConfigError, require, require_choice, require_positive

_AUTO_BITS_AUC_DROP = 0.001


@dataclass(frozen=True)
class ExportSettings:
    #: A run's folder.
    run: str | None = None
    #: A new or empty folder. `null` is `RUN/export_8bit` or the like, numbered if taken.
    output_dir: str | None = None
    #: 8, 4 or 2 for each weight, or `auto` to choose by table.
    bits: str = "8"
    #: Refuse an export in which any label loses more validation AUC, or a regression a larger share of its
    #: error. `null` is no limit, or 0.001 with `bits=auto`.
    max_auc_drop: float | None = None
    #: Fit each row's range for the least squared error. It is slower, and pays at 4 and 2 bits.
    search_range: bool = False
    #: Drop the table rows that training looked up fewer times than this. They read as zeros.
    prune_below: int = 0
    #: A larger split is scored on a seeded sample of this size.
    max_rows: int = 500_000
    #: Also write `model.onnx`. It needs the extra `onnx`.
    onnx: bool = False
    #: Where the tower runs for scoring. The tables are quantized on the CPU.
    device: str = AUTO

    def __post_init__(self) -> None:
        require_folders(self, "run", "output_dir")
        require("bits", self.bits, self.bits in ("8", "4", "2", AUTO), "8, 4, 2 or auto")
        if self.max_auc_drop is None and self.bits == AUTO:
            object.__setattr__(self, "max_auc_drop", _AUTO_BITS_AUC_DROP)
        require("max_auc_drop", self.max_auc_drop, 0 <= (self.max_auc_drop or 0) <= 1, "from 0 to 1, or null")
        require("prune_below", self.prune_below, self.prune_below >= 0, "at least 0")
        require("max_rows", self.max_rows, self.max_rows >= 1, "at least 1")


@dataclass(frozen=True)
class _ModelChoice:
    #: An artifact or a run.
    run: str | None = None


@dataclass(frozen=True)
class _ScoringSettings:
    #: The file, folder or glob of rows to score.
    input: str | None = None
    #: `.csv` or `.parquet` for predictions, and `.json` for scores. With `null`, predictions go to
    #: `predictions.csv`, numbered if taken, and scores are only printed.
    output: str | None = None
    #: As in training.
    device: str = AUTO
    #: As in `dataset`. `null` is the run's.
    separator: str | None = None
    #: As in `dataset`. `null` is the run's.
    quote: str | None = None
    #: As in `dataset`. `null` is the run's.
    escape: str | None = None
    #: As in `dataset`. `null` is the run's.
    decimal: str | None = None
    #: As in `dataset`. `null` is the run's.
    text_encoding: str | None = None
    #: As in `dataset`. `null` is the run's.
    positive: Any = None
    #: As in `dataset`. `null` is the run's.
    time_format: str | None = None
    _suffixes: ClassVar[tuple[str, ...]] = (".json",)

    def __post_init__(self) -> None:
        if not self.input:
            raise ConfigError("name the rows to score with input=FILE")
        if isinstance(self, _ModelChoice):
            require_folders(self, "run")
        if self.output is not None and PurePath(self.output).suffix.lower() not in self._suffixes:
            raise ConfigError(f"output must end in {' or '.join(self._suffixes)}, got {self.output!r}")

    @property
    def form(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in FORM_SETTINGS}


@dataclass(frozen=True)
class EvaluateSettings(_ScoringSettings, _ModelChoice):
    #: Also measure what shuffling each feature costs.
    importance: bool = False
    #: A `.png` file. `null` is beside `output`, or `importance.png`.
    chart: str | None = None


@dataclass(frozen=True)
class CompareSettings(_ScoringSettings):
    #: An artifact or a run.
    new: str | None = None
    #: An artifact or a run.
    old: str | None = None
    #: Input columns whose values are also compared one by one.
    slices: list[str] = field(default_factory=list)
    #: The score that decides. `null` is the `trainer.select_by` of `new`.
    select_by: str | None = None
    #: A `.png` file. `null` is beside `output`, or `comparison.png`.
    chart: str | None = None

    def __post_init__(self) -> None:
        if not (self.new and self.old):
            raise ConfigError("name the two models with new=FOLDER and old=FOLDER")
        super().__post_init__()


@dataclass(frozen=True)
class PredictSettings(_ScoringSettings, _ModelChoice):
    #: Input columns to copy in front of the predictions.
    keep: list[str] = field(default_factory=list)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    _suffixes = (".csv", ".parquet")


@dataclass(frozen=True)
class RecommendSettings:
    #: A retriever's artifact or run.
    run: str | None = None
    #: A file, folder or glob with the log's user column. With `null`, every known user.
    users: str | None = None
    #: The same with its item column: the items to choose from. With `null`, all.
    allowed: str | None = None
    #: The most items for each user.
    k: int = 10
    #: With `null`, seen items are left out unless `dataset.repeats` was true.
    exclude_seen: bool | None = None
    #: A `.parquet` file. `null` is `recommendations.parquet`, numbered if taken.
    output: str | None = None
    #: As in training.
    device: str = AUTO
    #: As in `dataset`.
    separator: str | None = None
    #: Likewise.
    quote: str = '"'
    #: Likewise.
    escape: str = "none"
    #: Likewise.
    text_encoding: str = "utf-8"

    def __post_init__(self) -> None:
        require_folders(self, "run", "users", "allowed")
        require("k", self.k, self.k >= 1, "at least 1")
        if self.output is not None and PurePath(self.output).suffix.lower() != ".parquet":
            raise ConfigError(f"output must end in .parquet, got {self.output!r}")


@dataclass(frozen=True)
class ServeSettings:
    #: An artifact or a run, or a link to one.
    run: str | None = None
    #: A retriever, whose candidates `run` ranks in [`/recommend`](live.md).
    retriever: str | None = None
    #: Where to keep [posted events](live.md): a folder, or `redis://HOST:PORT`.
    state: str | None = None
    #: How long an idempotency key is kept, and an event that the models' logs have passed.
    keep_days: float = 3.0
    #: The largest state. From half of it on, events are compacted.
    max_state_bytes: int = 8 * 2**30
    #: The address to listen on.
    host: str = "127.0.0.1"
    #: 0 takes a free port, which is printed.
    port: int = 8000
    #: With `token`, a `host` beyond loopback needs `RECSYS_SERVE_TOKEN`. `none` allows it without.
    auth: str = "token"
    #: As in training.
    device: str = AUTO
    #: Processes that answer requests. Use up to one for each core.
    workers: int = 1
    #: PyTorch's threads in each worker. More help only large requests.
    threads: int = 1
    #: How often the folder is checked for a new model.
    poll_seconds: float = 1.0
    #: A larger request gets status 413.
    max_body_bytes: int = 4 * 2**20
    #: The most rows in a request, and in one call of the model.
    max_rows: int = 4096
    #: The most ids in one list of a request.
    max_list_length: int = 4096
    #: The most requests that a worker holds at once. Further ones get status 503.
    max_queue: int = 512

    def __post_init__(self) -> None:
        require_folders(self, "run", "retriever", "state")
        # A socket takes an empty host for every interface.
        require("host", self.host, self.host.strip() != "", "an address or a host's name")
        require("port", self.port, 0 <= self.port < 2**16, "from 0 to 65535")
        require_choice("auth", self.auth, ("token", "none"))
        for key, value in vars(self).items():
            if key not in ("run", "retriever", "state", "host", "port", "auth", "device"):
                require_positive(key, value)
