"""One checkpoint: a folder of `checkpoint.json`, `encoder/` and the tensors of a training step.

Their names depend on neither the sharding nor the world size:

tables.NAME, tower.*         weights, named as in the saved model
tables._PART_NAME            the map of a raw-id table, as in its `state_dict`
optimizer.WEIGHT.KEY         the optimizers' state
epoch_start.WEIGHT           within an epoch that is averaged, the weights that it began with
random.RANK.DEVICE_TYPE      torch's generators, for layers that draw from them
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from recsys.data import FeatureEncoder, PreparedData
from recsys.data.events.preparation import PreparedEvents
from recsys.errors import describe_differences
from recsys.layers import ShardedEmbeddingBagCollection
from recsys.models import ClickModel
from recsys.models.stored import ENCODER_FOLDER, StreamedWeight
from recsys.ops.id_map.host_memory import host_zeros
from recsys.storage import Format, Manifest, StorageError, atomic_path, fetched
from recsys.stored_fields import conforming
from recsys.training.checkpoint.blocks import (
    Block,
    Index,
    load_blocks,
    read_by_rows,
    save_blocks,
    stored_dtype,
)
from recsys.training.progress import Progress
from recsys.training.step import TrainStep
from recsys.training.world import World
from recsys.urls import Url

# More tensors, settings or fields of the manifest keep the version, so long as a reader can do without them.
CHECKPOINT = Format(
    "checkpoint", "checkpoint.json", lists_sizes=False, remedy="move the checkpoint away to go on without it"
)
_WEIGHT_PREFIXES = ("tables.", "tower.")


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
            tensors, settings = manifest["tensors"], manifest["settings"]
            for name, tensor in tensors.items():
                conforming(torch.dtype, stored_dtype(tensors, name))
                for block in tensor["blocks"]:
                    edges = conforming(list[list[int]], [tensor["shape"], block["offsets"], block["sizes"]])
                    if any(not 0 <= at <= at + size <= whole for whole, at, size in zip(*edges, strict=True)):
                        raise ValueError(f"a block of {name} lies outside it")
                    if block["file"] not in manifest["files"]:
                        raise ValueError(f"{block['file']!r} is not among its files")
            conforming(
                list[dict], [manifest["data"], settings["dataset"], settings["model"], settings["optimizer"]]
            )
            progress = conforming(Progress, manifest["progress"])
            steps = [point.step for point in progress.losses] + [epoch.step for epoch in progress.history]
            if not all(0 <= step <= progress.step < 2**63 for step in steps):
                raise ValueError("a step lies outside the run")
            if progress.averaged_from not in (None, *range(1, progress.epoch + 1)):
                raise ValueError(f"it has no epoch {progress.averaged_from}")
            if progress.best_epoch not in (None, *range(1, progress.epoch)):
                raise ValueError(f"it has no epoch {progress.best_epoch}")
        return cls(path, manifest, settings, progress, tensors)

    def verify(self, world: World) -> None:
        """Check every byte. The ranks share the reading."""
        with world.together():
            CHECKPOINT.verify(
                self.path, self.manifest, sorted(self.manifest["files"])[world.rank :: world.size]
            )

    def check_data(self, data: PreparedData | PreparedEvents) -> None:
        """Raise unless these are the rows that the run was trained on."""
        if differences := describe_differences(self.manifest["data"], _rows_fingerprint(data)):
            raise StorageError(
                f"cannot resume {self.path} on other rows ({data.source}): {differences}; "
                "to train its model on new data, use init_from"
            )

    def load(self, blocks: Mapping[str, Block]) -> None:
        load_blocks(blocks, self.path, self.tensors)

    def load_encoder(self) -> FeatureEncoder:
        with fetched(self.path / ENCODER_FOLDER) as folder:
            return FeatureEncoder.load(folder)

    def weights(self) -> dict[str, StreamedWeight]:
        """The model's, whole. Reading them takes neither other ranks nor memory for a table."""
        index = self.tensors
        return {
            name: StreamedWeight(
                stored["shape"], stored_dtype(index, name), read_by_rows(name, self.path, index)
            )
            for name, stored in index.items()
            if name.startswith(_WEIGHT_PREFIXES)
        }


def write_checkpoint(
    path: Path,
    blocks: Mapping[str, Block],
    progress: Progress,
    settings: Mapping[str, Any],
    data: PreparedData | PreparedEvents,
    save_encoder: Callable[[Path], Mapping[str, str]],
    world: World,
) -> None:
    """Create `path`, whole or not at all. Every rank calls this, with its own blocks."""
    known: dict[str, str] = {}
    with ExitStack() as publishing:

        def begin() -> Path:
            draft = publishing.enter_context(atomic_path(path))
            for name, digest in save_encoder(draft / ENCODER_FOLDER).items():
                known[f"{ENCODER_FOLDER}/{name}"] = digest
            return draft

        def finish() -> None:
            manifest = {
                "data_source": data.source,
                "settings": settings,
                "data": _rows_fingerprint(data),
                "progress": asdict(progress),
                "tensors": tensors,
            }
            CHECKPOINT.write(draft, manifest, known=known | digests)
            publishing.close()

        try:
            draft = world.on_first(begin)
            # The draft for a store is on rank 0's own disk.
            tensors, digests = save_blocks(blocks, path if isinstance(path, Url) else draft, world)
            world.on_first(finish)
        except OSError as error:
            raise OSError(
                f"cannot write the checkpoint {path}: {error.strerror or error}; earlier ones are intact"
            ) from error


def _rows_fingerprint(data: PreparedData | PreparedEvents) -> dict[str, Any]:
    # The settings are stored whole, and so is the encoder.
    return {k: v for k, v in data.fingerprint.items() if k != "encoder" and not k.startswith("dataset.")}


def collect_state(step: TrainStep) -> dict[str, Block]:
    """This rank's part of everything. The weights and the optimizers' state are not copies."""
    blocks = weight_blocks(step.model)
    step.optimizers.create_table_state()
    for name, parameter, optimizer in _optimized(step):
        # Interleaved rows are regrouped by all ranks together, so one that has none takes part too.
        if parameter.numel() or blocks[name].row_step > 1:
            for key, values in optimizer.state.get(parameter, {}).items():
                blocks[f"optimizer.{name}.{key}"] = _beside(blocks[name], values)
    for name, generator in _generators(step).items():
        blocks[name] = Block.whole(generator.get_state())
    return blocks


def is_finite(blocks: Mapping[str, Block]) -> bool:
    # The extremes show a NaN too, with no temporary of a table's size.
    floats = (block.values.detach() for block in blocks.values() if block.values.is_floating_point())
    return all(torch.stack(values.aminmax()).isfinite().all() for values in floats if values.numel())


def restore(step: TrainStep, checkpoint: Checkpoint, *, with_generators: bool) -> None:
    with CHECKPOINT.interpreting(checkpoint.path):
        restore_weights(step.model, checkpoint)
        _restore_optimizers(step, checkpoint)
        if with_generators:
            _restore_generators(step, checkpoint)


def restore_weights(model: ClickModel, checkpoint: Checkpoint) -> None:
    """Nothing is changed unless every weight fits."""
    weights = weight_blocks(model)
    wanted = {name: f"{block.values.dtype} {list(block.shape)}" for name, block in weights.items()}
    found = {
        name: f"{stored_dtype(checkpoint.tensors, name)} {stored['shape']}"
        for name, stored in checkpoint.tensors.items()
        if name.startswith(_WEIGHT_PREFIXES)
    }
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise StorageError(
                f"{checkpoint.path} does not fit the model: {name} is {found.get(name, 'absent')} there "
                f"and {wanted.get(name, 'absent')} in the model"
            )
    checkpoint.load(weights)
    model.tables._load_maps({name.removeprefix("tables."): block.values for name, block in weights.items()})
    model.tables._refresh_caches()


def _restore_optimizers(step: TrainStep, checkpoint: Checkpoint) -> None:
    """Only the state: learning rates and the like come from the settings."""
    weights = weight_blocks(step.model)
    owners = {f"optimizer.{name}": (name, parameter, owner) for name, parameter, owner in _optimized(step)}
    blocks = {}
    for stored_name, stored in checkpoint.tensors.items():
        prefix, _, key = stored_name.rpartition(".")
        if prefix in owners:
            name, parameter, optimizer = owners[prefix]
            shape = parameter.shape[: len(stored["shape"])]
            dtype = stored_dtype(checkpoint.tensors, stored_name)
            hosted = parameter.device.type != step.device.type
            values = (
                host_zeros(shape, dtype, step.device) if hosted else parameter.new_zeros(shape, dtype=dtype)
            )
            optimizer.state[parameter][key] = values
            blocks[stored_name] = _beside(weights[name], values)
    if any(0 < len(state) < 3 for state in step.optimizers.tower.state.values()):
        raise ValueError("a weight of the tower has only part of AdamW's state")
    checkpoint.load(blocks)


def _restore_generators(step: TrainStep, checkpoint: Checkpoint) -> None:
    """A rank or a kind of device that the saving run did not have keeps its freshly seeded generator."""
    for name, generator in _generators(step).items():
        state = generator.get_state()
        if checkpoint.tensors.get(name, {}).get("shape") == list(state.shape):
            checkpoint.load({name: Block.whole(state)})
            generator.set_state(state)


def weight_blocks(model: ClickModel) -> dict[str, Block]:
    blocks = {f"tower.{name}": Block.whole(values) for name, values in model.tower.state_dict().items()}
    for spec in model.tables.specs:
        offsets, row_step = (0, 0), 1
        if isinstance(model.tables, ShardedEmbeddingBagCollection):
            shard = model.tables.shard(spec.name)
            offsets, row_step = (shard.first_row, shard.first_column), shard.row_step
        shape = (spec.as_rows().num_embeddings, spec.embedding_dim)
        blocks[f"tables.{spec.name}"] = Block(model.tables.table(spec.name), offsets, shape, row_step)
    return blocks | {f"tables.{name}": Block.whole(part) for name, part in model.tables._map_state().items()}


def _beside(weight: Block, state: Tensor) -> Block:
    """State is cut like its weight, in the leading dimensions that it has: all, the rows, or none."""
    dims = state.dim()
    return Block(state, weight.offsets[:dims], weight.shape[:dims], weight.row_step if dims else 1)


def _optimized(step: TrainStep) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
    for name, parameter in step.model.tower.named_parameters():
        yield f"tower.{name}", parameter, step.optimizers.tower
    for spec, weight in zip(step.model.tables.specs, step.model.tables._weights(), strict=True):
        yield f"tables.{spec.name}", weight, step.optimizers.tables


def _generators(step: TrainStep) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if step.device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[step.count.device.index]
    return {f"random.{step.world.rank}.{kind}": generator for kind, generator in generators.items()}
