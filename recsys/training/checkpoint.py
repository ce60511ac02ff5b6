"""One checkpoint: a folder of `checkpoint.json`, `encoder/` and the ranks' tensor files."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from recsys.data import FeatureEncoder, PreparedData
from recsys.models.atomic import atomic_path
from recsys.models.storage import ENCODER_FOLDER
from recsys.training.blocks import Block, Index, load_blocks, save_blocks
from recsys.training.progress import Progress
from recsys.training.world import World

# More tensors, settings or fields of the manifest keep this version, so long as a reader can do without them.
FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, trusted or used with this run."""


class DamagedCheckpointError(CheckpointError):
    def __init__(self, folder: Path, file: str, cause: str) -> None:
        super().__init__(
            f"the checkpoint {folder} is damaged: {file} {cause}; restore it from a copy, or move the "
            "checkpoint away to go on without it"
        )


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's manifest. Call `verify` before `load` or `load_encoder`.

    Attributes:
        settings: The config of the run.
        data: The fingerprint of its rows.
        files: The SHA-256 of every other file.
    """

    path: Path
    settings: dict[str, Any]
    data: dict[str, Any]
    progress: Progress
    tensors: Index
    files: dict[str, str]

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            manifest = json.loads((path / MANIFEST_FILE).read_bytes())
            version = manifest["format_version"]
        except FileNotFoundError as error:
            raise DamagedCheckpointError(path, MANIFEST_FILE, "is missing") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(path, MANIFEST_FILE, "cannot be parsed") from error
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version!r}, and this recsys reads {FORMAT_VERSION}; upgrade it"
            )
        if manifest.pop("sha256", None) != _digest_of(manifest):
            raise DamagedCheckpointError(path, MANIFEST_FILE, "does not match its checksum")
        try:
            progress = Progress.from_dict(manifest["progress"])
        except TypeError as error:
            raise CheckpointError(f"{path} is from a newer recsys; upgrade it ({error})") from error
        return cls(
            path, manifest["settings"], manifest["data"], progress, manifest["tensors"], manifest["files"]
        )

    def verify(self, world: World) -> None:
        """Check every byte. The ranks share the reading."""
        with world.together():
            for name in sorted(self.files)[world.rank :: world.size]:
                if not (self.path / name).is_file():
                    raise DamagedCheckpointError(self.path, name, "is missing")
                if _digest_of_file(self.path / name) != self.files[name]:
                    raise DamagedCheckpointError(self.path, name, "does not match its checksum")

    def check_data(self, data: PreparedData) -> None:
        """Raise unless these are the rows that the run was trained on."""
        if differences := describe_differences(self.data, _rows_fingerprint(data)):
            raise CheckpointError(
                f"cannot resume {self.path} on other rows ({data.source}): {differences}; "
                "to train its model on new data, use init_from"
            )

    def load(self, blocks: Mapping[str, Block]) -> None:
        load_blocks(blocks, self.path, self.tensors)

    def load_encoder(self) -> FeatureEncoder:
        return FeatureEncoder.load(self.path / ENCODER_FOLDER)


def write_checkpoint(
    path: Path,
    blocks: Mapping[str, Block],
    progress: Progress,
    *,
    settings: Mapping[str, Any],
    data: PreparedData,
    world: World,
) -> None:
    """Create `path`, whole or not at all. Every rank calls this, with its own blocks."""
    with ExitStack() as publishing:

        def begin() -> Path:
            path.parent.mkdir(exist_ok=True)
            draft = publishing.enter_context(atomic_path(path))
            data.encoder.save(draft / ENCODER_FOLDER)
            return draft

        def finish() -> None:
            for file in sorted((draft / ENCODER_FOLDER).iterdir()):
                files[f"{ENCODER_FOLDER}/{file.name}"] = _digest_of_file(file)
            manifest = {
                "format_version": FORMAT_VERSION,
                "data_source": data.source,
                "settings": settings,
                "data": _rows_fingerprint(data),
                "progress": asdict(progress),
                "tensors": tensors,
                "files": files,
            }
            manifest["sha256"] = _digest_of(manifest)
            (draft / MANIFEST_FILE).write_text(json.dumps(manifest) + "\n", encoding="utf-8")
            publishing.close()

        try:
            draft = world.on_first(begin)
            tensors, files = save_blocks(blocks, draft, world)
            world.on_first(finish)
        except OSError as error:
            raise OSError(
                f"cannot write the checkpoint {path}: {error.strerror or error}; earlier ones are intact"
            ) from error


def describe_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Empty if `now` has all the values of `before`."""
    return ", ".join(
        f"{key} was {value!r} and is now {now.get(key)!r}"
        for key, value in before.items()
        if now.get(key) != value
    )


def _rows_fingerprint(data: PreparedData) -> dict[str, Any]:
    # The settings are stored whole, and so is the encoder.
    return {k: v for k, v in data.fingerprint.items() if k != "encoder" and not k.startswith("dataset.")}


def _digest_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
