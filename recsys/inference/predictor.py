"""From raw rows to click probabilities."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data import FeatureEncoder
from recsys.data.errors import BadValueError
from recsys.inference.artifact import MANIFEST_FILE, PROGRAM_FILE, load_artifact
from recsys.inference.rows import as_table
from recsys.models import ClickModel, load_model
from recsys.models.storage import DESCRIPTION_FILE, ENCODER_FOLDER

# Bounds the memory of a call, however many rows it is given.
_BATCH_ROWS = 8192


class OpenModel(NamedTuple):
    """A model with the encoder that it was trained with."""

    model: ClickModel
    encoder: FeatureEncoder
    device: torch.device

    @torch.no_grad()
    def score(self, rows: pa.Table) -> tuple[Tensor, Tensor | None]:
        """The logits on the CPU, and the labels if every row has one."""
        logits, labels = [], []
        # With no rows the columns are still checked.
        for first in range(0, max(len(rows), 1), _BATCH_ROWS):
            try:
                batch = self.encoder.encode(rows.slice(first, _BATCH_ROWS))
            except BadValueError as error:
                raise BadValueError(first + error.row, error.cause) from None
            if batch.labels is not None:
                labels.append(batch.labels)
            batch = batch.to(self.device)
            logits.append(self.model(batch.dense, batch.sparse).float().cpu())
        self.model.tables.check_ids()
        return torch.cat(logits), torch.cat(labels) if len(labels) == len(logits) else None


class Predictor:
    """Called with raw rows, it returns their click probabilities. Get one from `load`."""

    def __init__(self, opened: OpenModel) -> None:
        self._opened = opened

    def __call__(self, rows: Any) -> np.ndarray:
        """float32 `[rows]`, for a dict of columns, a DataFrame or an Arrow table.

        Columns are found by name. Others, the label among them, are ignored.
        """
        return self._opened.score(self._features(rows))[0].sigmoid().numpy()

    def encode(self, rows: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`dense`, `ids`, `lengths` and `weights`, as an artifact's `program.pt2` takes them."""
        batch = self._opened.encoder.encode(self._features(rows))
        ids, weights = batch.sparse.values.long(), batch.sparse.weights
        weights = torch.ones(len(ids)) if weights is None else weights
        return batch.dense, ids, batch.sparse.lengths.long(), weights

    def _features(self, rows: Any) -> pa.Table:
        table, schema = as_table(rows), self._opened.encoder.schema
        label = schema.find_columns(table.column_names).get(schema.label)
        return table if label is None else table.remove_column(label)


def load(path: str | PathLike[str], *, device: torch.device | str | None = None) -> Predictor:
    """Open an exported artifact, or a run's folder. The device is by default a GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return Predictor(open_model(Path(path).expanduser(), torch.device(device)))


def open_model(folder: Path, device: torch.device) -> OpenModel:
    # Building a tower draws its initial weights, which should not move the caller's random numbers.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if (folder / MANIFEST_FILE).exists() or (folder / PROGRAM_FILE).exists():
            model = load_artifact(folder, device)
        else:
            folder = _model_folder(folder)
            model = load_model(folder, device=device)
    return OpenModel(model, FeatureEncoder.load(folder / ENCODER_FOLDER), device)


def _model_folder(folder: Path) -> Path:
    for candidate in (folder / "model", folder):
        if (candidate / DESCRIPTION_FILE).exists():
            return candidate
    cause = (
        f"has no {MANIFEST_FILE} and no model/{DESCRIPTION_FILE}" if folder.is_dir() else "is not a folder"
    )
    raise FileNotFoundError(f"{folder} {cause}; give the folder of an artifact or of a finished run")
