"""Models whose weights stay in their file, so that the operating system pages them in and out."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from recsys.layers import EmbeddingBagCollection
from recsys.models import ClickModel
from recsys.models.description import ModelDescription
from recsys.models.storage import WEIGHTS_FILE


def map_model(folder: Path, description: ModelDescription) -> ClickModel:
    """The model in a run's `model` folder, on the CPU and in evaluation mode."""
    tables = EmbeddingBagCollection(description.tables, device="meta", output_dtype=torch.float32)
    model = ClickModel(tables, description.build_tower())
    map_weights(model, folder / WEIGHTS_FILE)
    return model.requires_grad_(False).eval()


def map_weights(model: ClickModel, path: Path) -> None:
    try:
        model.load_state_dict(load_file(path), assign=True)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the model: {' '.join(str(error).split())}") from error
