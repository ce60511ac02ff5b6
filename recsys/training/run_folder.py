"""The folder that one run writes, and no other run ever does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Self

from recsys.models.atomic import atomic_path

DEFAULT_PARENT = Path("outputs")


@dataclass(frozen=True)
class RunFolder:
    """`metrics.json` is written last, so a run that has one has finished."""

    path: Path

    @classmethod
    def create(cls, path: Path | None, config_text: str) -> Self:
        """Claim `path`, or with None a new folder named after the time, by writing the config into it."""
        if path is None:
            path = _make_dated_folder()
        check_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        run = cls(path)
        # Exclusive, so that of two runs that start together only one gets the folder.
        with run.config.open("x", encoding="utf-8") as file:
            file.write(config_text)
        return run

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def write_metrics(self, metrics: Mapping[str, object]) -> None:
        with atomic_path(self.metrics) as draft:
            draft.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")


def check_unused(path: Path) -> None:
    """Raise unless a run could be written at `path` without touching anything."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(
            f"output_dir {str(path)!r} exists and is not an empty folder; a run never overwrites anything, "
            "so name a new folder or leave output_dir out"
        )


def _make_dated_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    path, attempts = DEFAULT_PARENT / name, count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = DEFAULT_PARENT / f"{name}_{next(attempts)}"
        else:
            return path
