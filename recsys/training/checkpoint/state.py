"""The tensors of a training step, under names that depend on neither the sharding nor the world size.

tables.NAME, tower.*         weights, named as in the saved model
optimizer.WEIGHT.KEY         the optimizers' state
random.RANK.DEVICE_TYPE      torch's generators, for layers that draw from them
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from recsys.layers import ShardedEmbeddingBagCollection
from recsys.models import ClickModel
from recsys.training.checkpoint.blocks import Block, stored_dtype
from recsys.training.checkpoint.stored import WEIGHT_PREFIXES, Checkpoint, CheckpointError
from recsys.training.step import TrainStep


def collect_state(step: TrainStep) -> dict[str, Block]:
    """This rank's part of everything. The weights and the optimizers' state are not copies."""
    blocks = _weights(step.model)
    step.optimizers.create_table_state()
    for name, parameter, optimizer in _optimized(step):
        if parameter.numel():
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
    restore_weights(step.model, checkpoint)
    _restore_optimizers(step, checkpoint)
    if with_generators:
        _restore_generators(step, checkpoint)


def restore_weights(model: ClickModel, checkpoint: Checkpoint) -> None:
    """Nothing is changed unless every weight fits."""
    weights = _weights(model)
    wanted = {name: f"{block.values.dtype} {list(block.shape)}" for name, block in weights.items()}
    found = {
        name: f"{stored_dtype(checkpoint.tensors, name)} {stored['shape']}"
        for name, stored in checkpoint.tensors.items()
        if name.startswith(WEIGHT_PREFIXES)
    }
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise CheckpointError(
                f"{checkpoint.path} does not fit the model: {name} is {found.get(name, 'absent')} there "
                f"and {wanted.get(name, 'absent')} in the model"
            )
    checkpoint.load(weights)


def _restore_optimizers(step: TrainStep, checkpoint: Checkpoint) -> None:
    """Only the state: learning rates and the like come from the settings."""
    weights = _weights(step.model)
    owners = {f"optimizer.{name}": (name, parameter, owner) for name, parameter, owner in _optimized(step)}
    blocks = {}
    for stored_name, stored in checkpoint.tensors.items():
        prefix, _, key = stored_name.rpartition(".")
        if prefix in owners:
            name, parameter, optimizer = owners[prefix]
            values = parameter.new_zeros(
                parameter.shape[: len(stored["shape"])], dtype=stored_dtype(checkpoint.tensors, stored_name)
            )
            optimizer.state[parameter][key] = values
            blocks[stored_name] = _beside(weights[name], values)
    checkpoint.load(blocks)


def _restore_generators(step: TrainStep, checkpoint: Checkpoint) -> None:
    """A rank or a kind of device that the saving run did not have keeps its freshly seeded generator."""
    for name, generator in _generators(step).items():
        state = generator.get_state()
        if checkpoint.tensors.get(name, {}).get("shape") == list(state.shape):
            checkpoint.load({name: Block.whole(state)})
            generator.set_state(state)


def _weights(model: ClickModel) -> dict[str, Block]:
    blocks = {f"tower.{name}": Block.whole(values) for name, values in model.tower.state_dict().items()}
    for spec in model.tables.specs:
        offsets = (0, 0)
        if isinstance(model.tables, ShardedEmbeddingBagCollection):
            shard = model.tables.shard(spec.name)
            offsets = (shard.first_row, shard.first_column)
        shape = (spec.num_embeddings, spec.embedding_dim)
        blocks[f"tables.{spec.name}"] = Block(model.tables.table(spec.name), offsets, shape)
    return blocks


def _beside(weight: Block, state: Tensor) -> Block:
    """State is cut like its weight, in the leading dimensions that it has: all, the rows, or none."""
    return Block(state, weight.offsets[: state.dim()], weight.shape[: state.dim()])


def _optimized(step: TrainStep) -> Iterator[tuple[str, Tensor, torch.optim.Optimizer]]:
    for name, parameter in step.model.tower.named_parameters():
        yield f"tower.{name}", parameter, step.optimizers.tower
    for spec in step.model.tables.specs:
        yield f"tables.{spec.name}", step.model.tables.table(spec.name), step.optimizers.tables


def _generators(step: TrainStep) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if step.device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[step.count.device.index]
    return {f"random.{step.world.rank}.{kind}": generator for kind, generator in generators.items()}
