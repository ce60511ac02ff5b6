"""Finding a finished run, and the rows that it was validated and tested on."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from recsys.cli.launch import ConfigError
from recsys.cli.printing import sibling_command
from recsys.data import Batch, DataError, DatasetConfig, FeatureEncoder, Loader, Split, prepare
from recsys.training.run_folder import DEFAULT_PARENT, RunFolder

_BATCH_ROWS = 4096


class HeldOut(NamedTuple):
    """The rows of a split, or a seeded sample of them."""

    batches: list[Batch]
    logloss: float | None  # as the run recorded it; None for a sample


def latest_run() -> Path:
    runs = map(RunFolder, DEFAULT_PARENT.glob("*"))
    finished = [run for run in runs if run.metrics.is_file() and run.model.is_dir()]
    if not finished:
        raise ConfigError(
            f"there is no finished run in {DEFAULT_PARENT}/; first run `{sibling_command('train')}`, "
            "or name a run elsewhere with run=DIR"
        )
    return max(finished, key=lambda run: (run.metrics.stat().st_mtime_ns, run.path)).path


def finished_run(path: Path) -> RunFolder:
    run = RunFolder(path)
    if run.metrics.is_file() and run.model.is_dir():
        return run
    if run.config.is_file():
        raise ConfigError(f"the run {str(path)!r} has not finished: it lacks metrics.json or model/")
    cause = "is not a run's folder" if path.exists() else "does not exist"
    raise ConfigError(f"run {str(path)!r} {cause}; give the folder that holds config.yaml and model/")


@contextmanager
def refusing_bad_files() -> Iterator[None]:
    """Around code whose `ValueError` names a damaged file or a row that cannot be quantized."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(str(error)) from error


def read_metrics(run: RunFolder) -> dict[str, Any]:
    try:
        metrics = json.loads(run.metrics.read_bytes())
        return {key: metrics[key] for key in ("data_source", "valid", "test")}
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{run.metrics} is damaged: {type(error).__name__}: {error}") from error


def held_out_rows(run: RunFolder, encoder: FeatureEncoder, max_rows: int) -> dict[str, HeldOut]:
    """Under "valid" and "test". Raises `DataError` if the run's rows are no longer to be had."""
    metrics = read_metrics(run)
    data = prepare(_dataset_of(run, metrics["data_source"]), encoder=encoder)
    held_out = {}
    for name, split in (("valid", data.valid), ("test", data.test)):
        if len(split) != metrics[name]["rows"]:
            raise DataError(
                f"{data.source} has changed: it gives {len(split):,} {name} rows, "
                f"and the run had {metrics[name]['rows']:,}"
            )
        logloss = metrics[name]["logloss"] if len(split) <= max_rows else None
        held_out[name] = HeldOut(_sample(split, max_rows), logloss)
    return held_out


def _dataset_of(run: RunFolder, source: str) -> DatasetConfig:
    try:
        stored: Any = OmegaConf.to_container(OmegaConf.load(run.config), resolve=True)
        settings = stored["dataset"]
        config = DatasetConfig(**settings)
    except Exception as error:  # The YAML parser and OmegaConf share no narrower class.
        raise DataError(f"cannot read the dataset's settings from {run.config}: {error}") from error
    # The same kind of rows as then, whether or not the download works today.
    if source == "synthetic":
        return replace(config, name="synthetic")
    config = replace(config, allow_synthetic=False)
    # The source is the absolute form of the path, so it tells what relative paths were relative to.
    if config.path is not None and source.endswith(suffix := f"/{Path(config.path)}"):
        origin = Path(source.removesuffix(suffix) or "/")
        paths = {key: value for key, value in settings.items() if key.endswith("path") and value}
        moved: dict[str, Any] = {key: str(origin / Path(path).expanduser()) for key, path in paths.items()}
        return replace(config, **moved)
    return config


def _sample(split: Split, max_rows: int) -> list[Batch]:
    if len(split) <= max_rows:
        return list(Loader(split, _BATCH_ROWS, shuffle=False).epoch(0))
    count = -(-max_rows // _BATCH_ROWS)
    return list(islice(Loader(split, max_rows // count, shuffle=True).epoch(0), count))
