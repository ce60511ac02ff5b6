"""The exported folder: a manifest, packed weights, the feature encoder and a program."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from recsys.data import FeatureEncoder
from recsys.inference import program
from recsys.inference.mapped import map_weights
from recsys.layers import QuantizedEmbeddingBagCollection
from recsys.models import ClickModel
from recsys.models.description import ModelDescription
from recsys.models.storage import ENCODER_FOLDER, WEIGHTS_FILE
from recsys.models.streaming import StreamedWeight, write_streamed
from recsys.tables import TableSpec

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
PROGRAM_FILE = "program.pt2"


def write_artifact(
    folder: Path,
    tables: QuantizedEmbeddingBagCollection,
    tower: torch.nn.Module,
    description: ModelDescription,
    *,
    encoder: FeatureEncoder,
    data_source: str,
) -> None:
    """Create `folder`. The tables and the tower are on the CPU."""
    folder.mkdir()
    packed = tables.state_dict(prefix="tables.")
    state = packed | tower.state_dict(prefix="tower.")
    weights = {name: StreamedWeight(tensor.shape, tensor.dtype, [tensor]) for name, tensor in state.items()}
    write_streamed(weights, folder / WEIGHTS_FILE, {"data_source": data_source})
    encoder.save(folder / ENCODER_FOLDER)
    program.save_program(tables, tower, description.num_dense, folder / PROGRAM_FILE)
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    manifest = {
        "format_version": FORMAT_VERSION,
        "data_source": data_source,
        "torch_version": torch.__version__,
        "model": asdict(description),
        "bits": tables.bits,
        "program": program.signature(tables.features, description.num_dense, packed),
        "files": {
            path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": _sha256(path)}
            for path in files
        },
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def load_artifact(folder: Path, device: torch.device) -> ClickModel:
    """Check every file against the manifest, and build the model. The program is not opened."""
    path = folder / MANIFEST_FILE
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this recsys reads {FORMAT_VERSION}")
        fields = manifest["model"]
        specs = tuple(TableSpec(**spec) for spec in fields["tables"])
        tower = ModelDescription(**fields | {"tables": specs}).build_tower()
        tables: Any = QuantizedEmbeddingBagCollection(specs, bits=manifest["bits"], device="meta")
        files = {name: (entry["bytes"], entry["sha256"]) for name, entry in manifest["files"].items()}
    except FileNotFoundError:
        raise _missing(path) from None
    except KeyError as error:
        raise ValueError(f"cannot read {path}: it has no {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    for name, (size, digest) in files.items():
        _check_file(folder / name, size, digest)
    model = ClickModel(tables, tower)
    map_weights(model, folder / WEIGHTS_FILE)
    # A copy is aligned for wide loads, and outlives a file that is overwritten under a running server.
    model.load_state_dict(
        {name: tensor.to(device, copy=True) for name, tensor in model.state_dict().items()}, assign=True
    )
    return model.to(device).eval()


def _check_file(path: Path, size: int, digest: str) -> None:
    if not path.is_file():
        raise _missing(path)
    if (found := path.stat().st_size) != size:
        cause = f"has {found:,} bytes where {MANIFEST_FILE} says {size:,}"
    elif _sha256(path) != digest:
        cause = f"does not have the checksum in {MANIFEST_FILE}"
    else:
        return
    raise ValueError(f"{path} {cause}: it is damaged, or belongs to another artifact")


def _missing(path: Path) -> FileNotFoundError:
    return FileNotFoundError(f"{path} is missing; copy the artifact's whole folder")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
