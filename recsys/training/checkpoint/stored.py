"""One checkpoint: a folder of `checkpoint.json`, `encoder/` and the ranks' tensor files."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from recsys.config.checks import describe_differences
from recsys.data import FeatureEncoder, PreparedData
from recsys.models.stored import ENCODER_FOLDER, StreamedWeight
from recsys.storage import Format, Manifest, StorageError, atomic_path
from recsys.training.checkpoint.blocks import (
    Block,
    Index,
    load_blocks,
    read_by_rows,
    save_blocks,
    stored_dtype,
)
from recsys.training.progress import Progress
from recsys.training.world import World

# More tensors, settings or fields of the manifest keep the version, so long as a reader can do without them.
CHECKPOINT = Format(
    "checkpoint", "checkpoint.json", lists_sizes=False, remedy="move the checkpoint away to go on without it"
)
WEIGHT_PREFIXES = ("tables.", "tower.")


class CheckpointError(StorageError):
    """A checkpoint that cannot be found, or used with this run."""


@dataclass(frozen=True)
class Checkpoint:
    """Call `verify` before reading anything but the manifest.

    Attributes:
        settings: Those of the run.
    """

    path: Path
    manifest: Manifest
    settings: dict[str, Any]
    progress: Progress
    tensors: Index

    @classmethod
    def open(cls, path: Path) -> Self:
        manifest = CHECKPOINT.read(path)
        with CHECKPOINT.interpreting(path):
            tensors = manifest["tensors"]
            used = {block["file"] for tensor in tensors.values() for block in tensor["blocks"]}
            if unlisted := used - manifest["files"].keys():
                raise ValueError(f"{min(unlisted)!r} is not among its files")
            try:
                progress = Progress.from_dict(manifest["progress"])
            except TypeError as error:
                raise CheckpointError(f"{path} is from a newer recsys; upgrade it ({error})") from error
            return cls(path, manifest, manifest["settings"], progress, tensors)

    def verify(self, world: World) -> None:
        """Check every byte. The ranks share the reading."""
        with world.together():
            CHECKPOINT.verify(
                self.path, self.manifest, sorted(self.manifest["files"])[world.rank :: world.size]
            )

    def check_data(self, data: PreparedData) -> None:
        """Raise unless these are the rows that the run was trained on."""
        if differences := describe_differences(self.manifest["data"], _rows_fingerprint(data)):
            raise CheckpointError(
                f"cannot resume {self.path} on other rows ({data.source}): {differences}; "
                "to train its model on new data, use init_from"
            )

    def load(self, blocks: Mapping[str, Block]) -> None:
        load_blocks(blocks, self.path, self.tensors)

    def load_encoder(self) -> FeatureEncoder:
        return FeatureEncoder.load(self.path / ENCODER_FOLDER)

    def weights(self) -> dict[str, StreamedWeight]:
        """The model's, whole. Reading them takes neither other ranks nor memory for a table."""
        index = self.tensors
        return {
            name: StreamedWeight(
                stored["shape"], stored_dtype(index, name), read_by_rows(name, self.path, index)
            )
            for name, stored in index.items()
            if name.startswith(WEIGHT_PREFIXES)
        }


def write_checkpoint(
    path: Path,
    blocks: Mapping[str, Block],
    progress: Progress,
    settings: Mapping[str, Any],
    data: PreparedData,
    world: World,
) -> None:
    """Create `path`, whole or not at all. Every rank calls this, with its own blocks."""
    with ExitStack() as publishing:

        def begin() -> Path:
            draft = publishing.enter_context(atomic_path(path))
            data.encoder.save(draft / ENCODER_FOLDER)
            return draft

        def finish() -> None:
            manifest = {
                "data_source": data.source,
                "settings": settings,
                "data": _rows_fingerprint(data),
                "progress": asdict(progress),
                "tensors": tensors,
            }
            CHECKPOINT.write(draft, manifest, known=digests)
            publishing.close()

        try:
            draft = world.on_first(begin)
            tensors, digests = save_blocks(blocks, draft, world)
            world.on_first(finish)
        except OSError as error:
            raise OSError(
                f"cannot write the checkpoint {path}: {error.strerror or error}; earlier ones are intact"
            ) from error


def _rows_fingerprint(data: PreparedData) -> dict[str, Any]:
    # The settings are stored whole, and so is the encoder.
    return {k: v for k, v in data.fingerprint.items() if k != "encoder" and not k.startswith("dataset.")}
