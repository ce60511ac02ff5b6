"""The `dataset.*` settings: which rows to train on, and how to split and encode them.

Users write them as one flat group. Each stage of `recsys.data` takes only the part that it needs.
"""

from dataclasses import dataclass

from recsys.config.columns import MAX_TABLE_ROWS, ColumnSettings, SettingsPart, TableColumns
from recsys.errors import ConfigError, require

NO_GROUP = -(2**63)  # In a batch, the group of a row whose `dataset.group` is empty.
_ONLY_FOR_RANKERS = (
    *("labels", "weight", "group", "histories", "rates", "sequences", "raw"),
    *("lag_seconds", "negative_rate", "forget_after", "test_first"),
)


@dataclass(frozen=True, kw_only=True)
class _Seeded(SettingsPart):
    #: Seeds splits and generated rows.
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("seed", self.seed >= 0, "at least 0")


@dataclass(frozen=True)
class SourceSettings(_Seeded):
    """Where the rows are. A checkpoint knows its rows by their content, so these may change on resuming."""

    #: The kind of data set.
    name: str = "criteo_small"
    #: A file, folder, glob, URL or hub data set.
    path: str | None = None
    #: Separate validation rows. With `null` they come from `path`.
    valid_path: str | None = None
    #: Likewise for test rows.
    test_path: str | None = None
    #: Whether generated rows may stand in for a failed `criteo_small` download.
    allow_synthetic: bool = True
    #: Rows to generate, over all splits.
    synthetic_rows: int = 100_000
    #: `null` is `$RECSYS_CACHE_DIR`, or else `~/.cache/recsys`.
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice(
            "name", "criteo_small", "criteo_kaggle", "criteo_1tb", "custom", "kuairand", "synthetic"
        )
        for key in ("path", "valid_path", "test_path", "cache_dir"):
            self._require(key, getattr(self, key) != "", "a path or null")
        self._require("synthetic_rows", self.synthetic_rows >= 1, "at least 1")
        if self.name == "synthetic":
            for key in ("path", "valid_path", "test_path"):
                self._require(key, getattr(self, key) is None, "null with dataset=synthetic")
            self._require("allow_synthetic", self.allow_synthetic, "true with dataset=synthetic")
        for key in ("valid_path", "test_path"):
            if getattr(self, key) is not None and self.path is None:
                raise ConfigError(f"dataset.{key} needs dataset.path, the file to train on")
        if self.is_custom and self.path is None:
            raise ConfigError("dataset.path must name the file, folder, glob or hub dataset to train on")

    @property
    def is_custom(self) -> bool:
        """Whether the settings say what the columns are. Otherwise they are Criteo's."""
        return self.name in ("custom", "kuairand")


@dataclass(frozen=True, kw_only=True)
class SplitSettings(_Seeded):
    #: [`time`, `random`, `ordered`](evaluation.md#splits), or for a retriever `last`.
    split: str = "auto"
    #: The share of `path` to validate on. 0 holds out none.
    valid_fraction: float = 0.1
    #: Likewise for testing.
    test_fraction: float = 0.1
    #: With `ordered`, the test rows come before the validation rows.
    test_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("split", "auto", "random", "ordered", "time", "last")
        for key in ("valid_fraction", "test_fraction"):
            self._require(key, 0 <= getattr(self, key) < 1, "at least 0 and below 1")
        self._require(
            "test_first", self.split == "ordered" or not self.test_first, f"false with split={self.split}"
        )


@dataclass(frozen=True, kw_only=True)
class EncodingSettings(TableColumns, _Seeded):
    #: Or `hash`, for every column of ids.
    encoding: str = "vocabulary"
    #: The training occurrences that earn an id its own row in a vocabulary.
    min_count: int = 2
    #: Rows of each hashed table. Counting their use takes 24 bytes a row, which must fit in memory.
    hash_rows: int = 100_000
    #: The most buckets for each number. 0 turns bucketing off.
    dense_buckets: int = 16
    #: Let `init_from` add new ids to vocabularies, and train the row for unknown ids.
    grow: bool = True
    #: Drop the ids, histories and rates that so many runs in a row have not seen.
    forget_after: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("encoding", "vocabulary", "hash")
        self._require("min_count", self.min_count >= 1, "at least 1")
        self._require("hash_rows", 1 <= self.hash_rows <= MAX_TABLE_ROWS, f"from 1 to {MAX_TABLE_ROWS}")
        self._require("dense_buckets", self.dense_buckets == 0 or self.dense_buckets >= 2, "0, or at least 2")
        if self.forget_after is not None:
            self._require("forget_after", self.forget_after >= 1, "at least 1, or null")
            self._require("forget_after", self.grow, "null unless dataset.grow is true")


@dataclass(frozen=True, kw_only=True)
class DatasetSettings(EncodingSettings, SplitSettings, ColumnSettings, SourceSettings):
    """All parts, and the checks that span them."""

    #: The share of negatives that the training log kept. Predictions and rates are corrected for it.
    negative_rate: float = 1.0

    def __post_init__(self) -> None:
        # Stored runs of any data set have a `time_unit`.
        for key in () if self.is_custom else ColumnSettings.__annotations__:
            is_unset = key == "time_unit" or not self.is_set(key)
            self._require(key, is_unset, f"left out with dataset={self.name}; it is for dataset=custom")
        super().__post_init__()
        self._require("negative_rate", 0 < self.negative_rate <= 1, "above 0 and at most 1")
        self._check_retrieval()
        if self.time is None:
            self._require("split", self.split != "time", "random or ordered, unless dataset.time is given")
        if (
            self.valid_path is None
            and self.test_path is None
            and self.valid_fraction + self.test_fraction >= 1
        ):
            raise ConfigError(
                "dataset.valid_fraction and dataset.test_fraction must add up to less than 1, "
                f"got {self.valid_fraction} and {self.test_fraction}"
            )

    def _check_retrieval(self) -> None:
        if not self.retrieves:
            self._require("split", self.split != "last", "another, unless dataset.user and item are given")
            self._require("repeats", self.repeats is None, "null, unless dataset.user and item are given")
            return
        for key in ("user", "item"):
            self._require(key, getattr(self, key) is not None, "a column's name, as a retriever needs both")
        self._require("item", self.item != self.user, "another column than dataset.user")
        for key in _ONLY_FOR_RANKERS:
            self._require(key, not self.is_set(key), "left out for a retriever")
        for key in ("positive", "label_threshold") if self.label is None else ():
            self._require(key, not self.is_set(key), "left out, unless dataset.label is given")

    def _require(self, key: str, holds: bool, expected: str) -> None:
        require(f"dataset.{key}", getattr(self, key), holds, expected)
