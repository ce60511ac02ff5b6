"""Which rows to train on, and how to split and encode them."""

from dataclasses import dataclass

SPLIT_SETTINGS = ("seed", "split", "valid_fraction", "test_fraction")
ENCODING_SETTINGS = ("encoding", "min_count", "hash_rows", "dense_buckets")
MAX_TABLE_ROWS = 2**31 - 1  # Rows are cached as int32.

_CHOICES = {
    "name": ("criteo_small", "synthetic"),
    "split": ("random", "ordered"),
    "encoding": ("vocabulary", "hash"),
}


@dataclass
class DatasetConfig:
    """The `dataset.*` settings, which docs/data.md describes."""

    name: str = "criteo_small"
    path: str | None = None
    test_path: str | None = None
    allow_synthetic: bool = True
    synthetic_rows: int = 100_000
    cache_dir: str | None = None

    seed: int = 0
    split: str = "random"
    valid_fraction: float = 0.1
    test_fraction: float = 0.1

    encoding: str = "vocabulary"
    min_count: int = 10
    hash_rows: int = 100_000
    dense_buckets: int = 16

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            self._require(key, getattr(self, key) in choices, f"one of {', '.join(choices)}")
        for key in ("path", "test_path", "cache_dir"):
            self._require(key, getattr(self, key) != "", "a path or null")
        for key in ("synthetic_rows", "min_count"):
            self._require(key, getattr(self, key) >= 1, "at least 1")
        for key in ("valid_fraction", "test_fraction"):
            self._require(key, 0 < getattr(self, key) < 1, "above 0 and below 1")
        self._require("seed", self.seed >= 0, "at least 0")
        self._require("hash_rows", 1 <= self.hash_rows <= MAX_TABLE_ROWS, f"from 1 to {MAX_TABLE_ROWS}")
        self._require("dense_buckets", self.dense_buckets == 0 or self.dense_buckets >= 2, "0, or at least 2")
        if self.test_path is None and self.valid_fraction + self.test_fraction >= 1:
            raise ValueError(
                "dataset.valid_fraction and dataset.test_fraction must add up to less than 1, "
                f"got {self.valid_fraction} and {self.test_fraction}"
            )
        if self.name == "synthetic":
            for key in ("path", "test_path"):
                self._require(key, getattr(self, key) is None, "null with dataset=synthetic")
            self._require("allow_synthetic", self.allow_synthetic, "true with dataset=synthetic")
        if self.test_path is not None and self.path is None:
            raise ValueError("dataset.test_path needs dataset.path, the file to train on")

    def _require(self, key: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"dataset.{key} must be {expected}, got {getattr(self, key)!r}")
