"""From raw rows to click probabilities."""

import sys
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.data import Batch, DataError, FeatureEncoder, read_batches
from recsys.data.schema import listed
from recsys.devices import Device, choose_device, plain_modes
from recsys.errors import ConfigError
from recsys.inference.admitted import with_vocabularies
from recsys.models import ClickModel, NamedTower
from recsys.models.description import ModelDescription
from recsys.models.stored import ARTIFACT, ENCODER_FOLDER, MODEL, PROGRAM_FILE, copy_to, map_model
from recsys.storage import Format, MissingFileError, StorageError, inside


class Predictor:
    """A model with the encoder that it was trained with. Get one from `load`.

    `rows` are a path, a dict of columns, a DataFrame, an Arrow table or a data set. Columns are found by
    name, and others are ignored. `form` takes `separator` and the like, for a file that was saved otherwise
    than the training rows.
    """

    def __init__(self, model: ClickModel, encoder: FeatureEncoder, device: torch.device) -> None:
        self.model, self.encoder, self.device = model, encoder, device

    def predict(self, rows: Any, **form: str | None) -> np.ndarray:
        """Float32 `[rows]` of probabilities, or with `dataset.labels` `[rows, labels]`. No label is read."""
        outputs = [outputs for outputs, _ in self.outputs(rows, form, labels=False)]
        return self.model.tasks.predict(torch.cat(outputs)).numpy()

    __call__ = predict

    def evaluate(self, rows: Any, **form: str | None) -> dict[str, Any]:
        """The scores of labelled rows, as `metrics.json` has them under `test`."""
        metrics = self.model.tasks.metrics(sync_on_compute=False)
        for outputs, batch in self.outputs(rows, form, labels=True):
            self.require_labels(batch)
            metrics.update(outputs, batch)
        return metrics.compute().as_dict()

    def require_labels(self, batch: Batch) -> None:
        if batch.labels is None:
            schema = self.encoder.schema
            wanted = (
                f"labels {listed(schema.labels)}" if schema.labels else f"label {schema.label!r} in every row"
            )
            raise DataError(f"evaluating needs the {wanted}")

    def encode(self, rows: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`dense`, `ids`, `lengths` and `weights`, as an artifact's `program.pt2` takes them."""
        batch, *more = read_batches(rows, self.encoder, labels=False, max_rows=sys.maxsize)
        if more:
            raise DataError(
                "encode takes one batch of rows: a dict of columns, a DataFrame or an Arrow table"
            )
        bags = self.model.bags(batch.sparse)
        ids = bags.values[: bags.offsets[-1]].long()
        weights = torch.ones(len(ids)) if bags.weights is None else bags.weights[: len(ids)]
        return batch.dense, ids, bags.lengths.long(), weights

    def outputs(self, rows: Any, form: Mapping[str, Any], *, labels: bool) -> Iterator[tuple[Tensor, Batch]]:
        """Batch by batch, the tower's outputs on the CPU. A batch has labels if they are wanted and there."""
        for batch in read_batches(rows, self.encoder, labels=labels, form=form):
            yield self.run(batch), batch

    @torch.no_grad()
    @plain_modes()
    def run(self, batch: Batch) -> Tensor:
        batch, tasks = batch.to(self.device), self.model.tasks
        shape = (len(batch), len(tasks.members)) if tasks.named else (len(batch),)
        outputs = self.model(batch.dense, batch.sparse).float().cpu().reshape(shape)
        self.model.tables.check_ids()
        return outputs


def load(path: str | PathLike[str], *, device: Device = None) -> Predictor:
    """Open an exported artifact, or a run's folder. The device is by default a GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "auto" or (str(device).startswith("cuda") and not torch.cuda.is_available()):
        device = choose_device(str(device))
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {device!r}") from None
    model, _, encoder = open_model(*_find_model(Path(path).expanduser()))
    return Predictor(copy_to(model, device), encoder, device)


def open_model(folder: Path, kind: Format) -> tuple[ClickModel, ModelDescription, FeatureEncoder]:
    """Memory-mapped, with its encoder. It has no raw-id table."""
    (model, description), encoder = map_model(folder, kind), FeatureEncoder.load(folder / ENCODER_FOLDER)
    spread = model.tower.spread_names if isinstance(model.tower, NamedTower) else list
    expected = [(table.name, table.num_embeddings, spread(table.features)) for table in encoder.tables]
    found = [(table.name, table.num_embeddings, list(table.features)) for table in description.tables]
    labels = tuple(model.tasks.labels) if model.tasks.named else ()
    if (
        found != expected
        or description.label not in (None, encoder.schema.label)
        or labels != encoder.schema.labels
    ):
        raise StorageError(f"{folder / ENCODER_FOLDER} is not the encoder of {folder / kind.manifest}")
    return with_vocabularies(model, description, encoder)


def _find_model(folder: Path) -> tuple[Path, Format]:
    if (folder / ARTIFACT.manifest).exists() or (folder / PROGRAM_FILE).exists():
        return folder, ARTIFACT
    for candidate in (inside(folder, "model"), folder):
        if (candidate / MODEL.manifest).exists():
            return candidate, MODEL
    cause = (
        f"has no {ARTIFACT.manifest} and no model/{MODEL.manifest}" if folder.is_dir() else "is not a folder"
    )
    raise MissingFileError(f"{folder} {cause}; give the folder of an artifact or of a finished run")
