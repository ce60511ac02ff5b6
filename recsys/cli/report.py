"""What the training command prints."""

import shlex
import sys
from pathlib import Path

import torch

from recsys.data import PreparedData
from recsys.models import ClickModel
from recsys.ops import backend_name
from recsys.training.loop import EpochResult
from recsys.training.metrics import Scores
from recsys.training.run_folder import RunFolder


def print_start(data: PreparedData, model: ClickModel, device: torch.device, run: RunFolder) -> None:
    _print_notice(data)
    in_tables, in_tower = (sum(p.numel() for p in half.parameters()) for half in (model.tables, model.tower))
    _print_fields(
        Data=data.source,
        Rows=f"{len(data.train):,} train, {len(data.valid):,} validation, {len(data.test):,} test",
        Weights=f"{in_tables:,} in {len(model.tables.specs)} tables, {in_tower:,} in the tower",
        Device=f"{device}, {backend_name(device)} backend",
        Run=_quoted(run.path),
    )


def print_epoch(result: EpochResult, epochs: int, *, saved: bool) -> None:
    print(
        f"Epoch {result.epoch}/{epochs}: loss {result.train_loss:.4f}, "
        f"{result.samples_per_second:,.0f} samples/s; validation {result.valid}{' (saved)' if saved else ''}",
        flush=True,
    )


def print_summary(data: PreparedData, best: EpochResult, test: Scores, run: RunFolder) -> None:
    print()
    _print_fields(Data=data.source, Validation=f"{best.valid} (epoch {best.epoch}, the best)", Test=str(test))
    _print_notice(data)
    script = Path(sys.argv[0])
    command = f"python {_quoted(script)}" if script.suffix == ".py" else "recsys-train"
    _print_fields(
        Model=_quoted(run.model),
        Metrics=_quoted(run.metrics),
        Config=_quoted(run.config),
        Next=f"{command} --help   # the settings to try",
    )


def _print_notice(data: PreparedData) -> None:
    if data.notice is not None:
        print("!" * 80, data.notice, "!" * 80, sep="\n", flush=True)


def _print_fields(**fields: str) -> None:
    for name, value in fields.items():
        print(f"{name + ':':<12}{value}", flush=True)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
