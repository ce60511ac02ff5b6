"""A stored model, float or quantized: a folder of a manifest, `weights.safetensors` and `encoder/`."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from recsys.devices import HOST, USABLE_SHARE, device_memory, plain_modes
from recsys.distributed import plan_sharding
from recsys.layers import EmbeddingBagCollection, QuantizedEmbeddingBagCollection
from recsys.models.click_model import ClickModel
from recsys.models.description import ModelDescription
from recsys.storage import Format, MissingFileError, StorageError, fetched
from recsys.urls import locate

MODEL = Format("model", "model.json")
ARTIFACT = Format("artifact", "manifest.json", remedy="export it again")
RETRIEVER = Format("retriever", "retriever.json")
NOT_A_RANKER = "this model is a retriever, which scores no given rows; use recommend or similar"
NOT_A_RETRIEVER = "this model is a ranker; for recommendations, train one with dataset.user and dataset.item"
WEIGHTS_FILE = "weights.safetensors"
ENCODER_FOLDER = "encoder"
PROGRAM_FILE = "program.pt2"
SYNTHETIC = "synthetic"  # The `data_source` of generated rows.
SYNTHETIC_NOTICE = "the model was trained on synthetic rows, so its scores say nothing about real clicks"


class StreamedWeight(NamedTuple):
    """`pieces` gives the tensor's rows in order, some at a time."""

    shape: Sequence[int]
    dtype: torch.dtype
    pieces: Iterable[Tensor]


def write_model(
    draft: Path,
    kind: Format,
    weights: Mapping[str, Tensor | StreamedWeight],
    description: ModelDescription,
    save_encoder: Callable[[Path], Mapping[str, str] | None],
    data_source: str,
    **more: Any,
) -> None:
    """Fill a folder from `atomic_path`. Its manifest holds `more` too, and lists files already there."""
    draft.mkdir(exist_ok=True)
    streamed = {
        name: StreamedWeight(weight.shape, weight.dtype, [weight]) if isinstance(weight, Tensor) else weight
        for name, weight in weights.items()
    }
    _write_streamed(streamed, draft / WEIGHTS_FILE, {"data_source": data_source})
    digests = save_encoder(draft / ENCODER_FOLDER) or {}  # Those that it took need not be taken again.
    known = {f"{ENCODER_FOLDER}/{name}": digest for name, digest in digests.items()}
    kind.write(draft, {"data_source": data_source, "model": description.as_stored(), **more}, known)


@plain_modes()
def map_model(folder: Path, kind: Format) -> tuple[ClickModel, ModelDescription]:
    """Check every file, and build the model on the CPU, for evaluation. The tables stay in their file."""
    manifest = kind.read(folder)
    # Building a model draws initial weights, which should not move the caller's random numbers.
    with kind.interpreting(folder), torch.random.fork_rng([]):
        description = ModelDescription.from_stored(manifest["model"])
        tables: Any = (
            QuantizedEmbeddingBagCollection(description.tables, bits=manifest["bits"], device="meta")
            if kind is ARTIFACT
            else EmbeddingBagCollection(description.tables, device="meta", output_dtype=torch.float32)
        )
        model = ClickModel(tables, description.build_tower(), description.tasks)
        # Its stored numbers must be ones that torch can compute with.
        model.tasks.predict(torch.zeros(model.tasks.shape(1)))
    kind.verify(folder, manifest)
    path = folder / WEIGHTS_FILE
    try:
        weights = safetensors.torch.load_file(path)
        for half, module in model.named_children():
            state = {name.partition(".")[2]: weights[name] for name in weights if name.startswith(f"{half}.")}
            # The tower's are copied, which keeps weights that it shares between layers shared.
            module.load_state_dict(state, assign=module is tables)
    except safetensors.SafetensorError as error:
        raise StorageError(f"{path} is damaged: {error}") from error
    except (RuntimeError, ValueError) as error:
        raise StorageError(f"{path} does not fit the model: {' '.join(str(error).split())}") from error
    if description.probe is not None:
        now = description.outputs_of(model.tower).float().flatten()
        then = now.new_tensor(description.probe)
        if now.shape != then.shape or not torch.allclose(now, then, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise StorageError(
                f"{description.target} does not compute what it did when {folder} was trained; restore the "
                "class as it was then, or train again. It must keep all its state in its state_dict"
            )
    return model.eval(), description


def copy_to(model: ClickModel, device: torch.device | str) -> ClickModel:
    """A copy of the tables is aligned for wide loads, and outlives a file that is overwritten under it.

    Float tables that a GPU cannot hold stay on the host, behind a cache.
    """
    tables, device = model.tables, torch.device(device)
    if isinstance(tables, EmbeddingBagCollection) and device.type == "cuda":
        dtype, memory = next(tables.parameters()).dtype, device_memory(device)
        limits: Any = {
            "memory_per_device": memory and USABLE_SHARE * memory,
            "host_memory": device_memory(HOST),
        }
        specs = plan_sharding(tables.specs, world_size=1, dtype=dtype, **limits).specs
        if specs != tables.specs:
            with torch.random.fork_rng([]):
                model.tables = EmbeddingBagCollection(
                    specs, device="meta", dtype=dtype, output_dtype=tables.output_dtype
                )
            model.tables.to_empty(device=device).train(tables.training).load_state_dict(tables.state_dict())
            return model.to(device)
    copies = {name: tensor.to(device, copy=True) for name, tensor in model.tables.state_dict().items()}
    model.tables.load_state_dict(copies, assign=True)
    # Moving the tables would wait for the whole GPU, and end a capture that another thread has begun.
    model.tower.to(device)
    return model


def load_model(folder: str | PathLike[str], *, device: torch.device | str = "cpu") -> ClickModel:
    """Open the `model` folder of a run, in evaluation mode. A custom tower's class is imported by name."""
    path = locate(folder)
    if (path / RETRIEVER.manifest).is_file():
        raise StorageError(f"{folder} holds a retriever; open it with recsys.load")
    if not (manifest := path / MODEL.manifest).is_file():
        raise MissingFileError(f"{manifest} does not exist: give the 'model' folder inside a run's folder")
    with fetched(path) as local:
        return copy_to(map_model(local, MODEL)[0], device)


def _write_streamed(weights: Mapping[str, StreamedWeight], path: Path, metadata: Mapping[str, str]) -> None:
    """The library's own writer needs every tensor in memory."""
    # The widest types go first, which keeps every tensor aligned.
    names = sorted(weights, key=lambda name: (-weights[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        shape, dtype, _ = weights[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _type_code(dtype), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in weights[name].pieces:
                file.write(piece.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        assert file.tell() == 8 + len(text) + end


def _type_code(dtype: torch.dtype) -> str:
    """The format's name for `dtype`, as the library spells it."""
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return described["dtype"]
