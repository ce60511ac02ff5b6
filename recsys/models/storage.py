"""The saved model: a folder of `model.json`, `weights.safetensors` and `encoder/`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from recsys.models.atomic import atomic_path
from recsys.models.click_model import ClickModel
from recsys.models.description import ModelDescription
from recsys.models.streaming import StreamedWeight, write_streamed
from recsys.tables import TableSpec

FORMAT_VERSION = 1
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
ENCODER_FOLDER = "encoder"

# A model whose tables are whole, or its state dict in a form that is read while it is written.
Weights = ClickModel | Mapping[str, StreamedWeight]


def save_model(
    model: Weights,
    description: ModelDescription,
    folder: Path,
    *,
    data_source: str,
    save_encoder: Callable[[Path], object],
) -> None:
    """Create `folder`, whole or not at all. `save_encoder` is given the path that the encoder belongs at."""
    manifest = {"format_version": FORMAT_VERSION, "data_source": data_source, "model": asdict(description)}
    with atomic_path(folder) as draft:
        draft.mkdir()
        (draft / DESCRIPTION_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        save_weights(model, draft, data_source=data_source)
        save_encoder(draft / ENCODER_FOLDER)


def save_weights(model: Weights, folder: Path, *, data_source: str) -> None:
    """Replace the weights in `folder`. If that fails, the earlier ones stay."""
    if isinstance(model, ClickModel):
        model = {name: StreamedWeight(t.shape, t.dtype, [t]) for name, t in model.state_dict().items()}
    with atomic_path(folder / WEIGHTS_FILE) as draft:
        try:
            write_streamed(model, draft, {"data_source": data_source})
        except OSError as error:
            raise OSError(f"cannot write the model's {WEIGHTS_FILE}: {error}") from error


def load_model(folder: str | PathLike[str], *, device: torch.device | str = "cpu") -> ClickModel:
    """Open the `model` folder of a run, in evaluation mode. A custom tower's class is imported by name."""
    folder = Path(folder)
    model = read_description(folder).build(device)
    load_weights(model, folder)
    return model.eval()


def read_description(folder: Path) -> ModelDescription:
    path = folder / DESCRIPTION_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: give the 'model' folder inside a run's folder")
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this recsys reads {FORMAT_VERSION}")
        fields = manifest["model"]
        return ModelDescription(**fields | {"tables": tuple(TableSpec(**spec) for spec in fields["tables"])})
    except KeyError as error:
        raise ValueError(f"cannot read {path}: it has no {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def load_weights(model: ClickModel, folder: Path) -> None:
    """Copy the weights in `folder` into `model`, which is left as it was unless all of them fit."""
    path = folder / WEIGHTS_FILE
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    found, expected = (
        {name: tuple(tensor.shape) for name, tensor in state.items()}
        for state in (weights, model.state_dict())
    )
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise ValueError(
                f"{path} does not fit the model: {name} is {found.get(name, 'absent')} in the file "
                f"and {expected.get(name, 'absent')} in the model"
            )
    model.load_state_dict(weights)
