"""Writing a run's `model/` from a checkpoint, which takes neither other ranks nor memory for a table."""

from pathlib import Path

from recsys.data import PreparedData
from recsys.models.description import ModelDescription
from recsys.models.storage import save_model, save_weights
from recsys.models.streaming import StreamedWeight
from recsys.training.blocks import read_by_rows, stored_dtype
from recsys.training.checkpoint import Checkpoint
from recsys.training.state import WEIGHT_PREFIXES


def write_model(
    checkpoint: Checkpoint, description: ModelDescription, data: PreparedData, folder: Path
) -> None:
    index = checkpoint.tensors
    weights = {
        name: StreamedWeight(
            stored["shape"], stored_dtype(index, name), read_by_rows(name, checkpoint.path, index)
        )
        for name, stored in index.items()
        if name.startswith(WEIGHT_PREFIXES)
    }
    if folder.exists():  # The run had finished before, and was resumed.
        save_weights(weights, folder, data_source=data.source)
    else:
        save_model(weights, description, folder, data_source=data.source, save_encoder=data.encoder.save)
