"""From the settings to a training step: where the tables go, and how the step runs on this machine."""

import torch

from recsys.api.starting import Data
from recsys.config.settings import AUTO, TablesSettings, TrainerSettings, TrainSettings
from recsys.data import FeatureEncoder
from recsys.devices import HOST, USABLE_SHARE, device_memory, identify
from recsys.distributed import Plan, plan_sharding
from recsys.errors import ConfigError
from recsys.host import format_bytes
from recsys.models.description import ModelDescription
from recsys.ops.backends import backend_name
from recsys.training.optimizers import Optimizers
from recsys.training.step import TrainStep, replicate_tower
from recsys.training.world import World

# The steps after which each has repaid its warm-up. Compiling takes 20 s, and all that it can fuse are the
# few dozen small kernels around ours, at a few microseconds each.
STEPS_FOR_A_GRAPH = 200
STEPS_FOR_COMPILING = 200_000
EXPECTED_AUTO_EPOCHS = 4
# Small batches only help the optimizer; scoring is faster in large ones.
MIN_EVALUATION_BATCH_SIZE = 4096


def evaluation_batch_size(trainer: TrainerSettings, world: World) -> int:
    return max(trainer.batch_size, MIN_EVALUATION_BATCH_SIZE * world.size)


def check_speed_settings(trainer: TrainerSettings, device: torch.device, world: World) -> None:
    if trainer.cuda_graph and device.type != "cuda":
        raise ConfigError(f"trainer.cuda_graph=true needs a GPU, but the device is {device}")
    if trainer.cuda_graph and not _can_replay(device, world):
        raise ConfigError("trainer.cuda_graph=true needs the Triton kernels, and NCCL between any ranks")


def check_padding(tables: TablesSettings, encoder: FeatureEncoder) -> None:
    """For a run that grows an earlier one's vocabularies."""
    for name in encoder.growths:
        if padding := tables.per_table.get(name, tables).padding_idx:
            raise ConfigError(
                f"dataset.grow moves ids to other rows, so the padding_idx of table {name} must be 0 or "
                f"null, got {padding}; set dataset.grow=false"
            )


def _can_replay(device: torch.device, world: World) -> bool:
    # The PyTorch backend waits for the device.
    return device.type == "cuda" and backend_name(device) == "triton" and world.can_be_captured


def build_step(
    settings: TrainSettings,
    description: ModelDescription,
    data: Data,
    device: torch.device,
    world: World,
    *,
    under_ddp: bool,
) -> TrainStep:
    """Without DDP, the step averages the tower's gradients after backward."""
    trainer, plan = settings.trainer, _plan_tables(settings, description, data, device, world)
    # Such a lookup waits for the device.
    waits = world.size > 1 and any(spec.raw_ids or spec.cache_rows for spec in plan.specs)
    if waits and trainer.cuda_graph:
        raise ConfigError("trainer.cuda_graph=true cannot go with raw ids or cached tables on several ranks")
    # Not torch.manual_seed, which would reach the generators of other GPUs.
    torch.default_generator.manual_seed(settings.seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(settings.seed)
    model = description.build(device, plan=plan)
    step = TrainStep(
        model,
        Optimizers(model, settings.optimizer),
        device=device,
        seed=settings.seed,
        max_grad_norm=trainer.max_grad_norm,
        world=world,
        tower=replicate_tower(model, description.num_dense, device) if under_ddp else None,
        bfloat16=None if trainer.precision == AUTO else trainer.precision == "bfloat16",
    )
    # The choice goes by the whole run's length, so that a resumed run makes the same one.
    rows = trainer.batch_size * trainer.accumulation_steps
    steps = len(data.train) // rows * (EXPECTED_AUTO_EPOCHS if trainer.epochs == AUTO else trainer.epochs)
    # A user's own tower or loss may wait for the device, which a graph cannot hold.
    is_custom = description.target is not None or any(task.custom_loss for task in description.tasks.members)
    suited = _can_replay(device, world) and not is_custom

    def choose(setting: bool | None, least_steps: int) -> bool:
        return suited and steps >= least_steps if setting is None else setting

    step.speed_up(
        rows / world.size,
        compiled=choose(trainer.compile, STEPS_FOR_COMPILING),
        replayed=choose(trainer.cuda_graph, STEPS_FOR_A_GRAPH) and not waits,
    )
    return step


def _plan_tables(
    settings: TrainSettings, model: ModelDescription, data: Data, device: torch.device, world: World
) -> Plan:
    """Refuses a model that does not fit, before any of it is allocated. All ranks get the same plan."""
    shardings = {spec.name: settings.tables.sharding for spec in model.tables}
    shardings |= {name: table.sharding for name, table in settings.tables.per_table.items() if table.sharding}
    memory, host_memory = (_least_memory(place, world) for place in (device, HOST))
    if memory is not None and model.target is None:
        memory -= _tower_bytes(model, memory)
    spills = device.type == "cuda" and memory is not None and host_memory is not None
    trainer, scored = settings.trainer, max(len(data.valid), len(data.test))
    try:
        return plan_sharding(
            model.tables,
            world_size=world.size,
            batch_size=trainer.batch_size,
            bag_sizes={name: data.bag_sizes.get(name, 1) for spec in model.tables for name in spec.features},
            memory_per_device=memory and (USABLE_SHARE if spills else 1) * memory,
            dtype=model.dtype,
            optimizer=settings.optimizer.name,
            overrides={name: sharding for name, sharding in shardings.items() if sharding != AUTO},
            host_memory=USABLE_SHARE * host_memory if host_memory and spills else None,
            cache_fraction=settings.tables.cache_fraction,
            # A step's rows stay while those of the next are prefetched.
            cached_examples=max(
                2 * trainer.batch_size * trainer.accumulation_steps,
                min(evaluation_batch_size(trainer, world), scored),
            ),
        )
    except ValueError as error:
        keys = "dataset.hash_rows, dataset.min_count, model.embedding_dim, tables.dtype and tables.sharding"
        raise ConfigError(f"{error}. The settings for that are {keys}") from error


def _least_memory(device: torch.device, world: World) -> int | None:
    """What every rank can have of its `device`, which it may share with others."""
    sharers = world.gather(identify(device)).count(identify(device))
    return min(filter(None, world.gather(device_memory(device, sharers))), default=None)


def _tower_bytes(model: ModelDescription, memory: int) -> int:
    """Of its weights, their gradients and AdamW's two moments."""
    try:
        with torch.device("meta"):
            need = 4 * sum(weight.nbytes for weight in model.build_tower().parameters())
        amount = format_bytes(need)
    except (RuntimeError, ValueError):  # Its sizes overflow.
        need, amount = memory, "more than can be counted"
    if need >= memory:
        sizes = {
            key: size for key, size in model.options.items() if size and not isinstance(size, bool | float)
        }
        raise ConfigError(
            f"the tower does not fit: training it takes {amount}, and the device has {format_bytes(memory)}; "
            f"lower {', '.join(f'model.{key}={size}' for key, size in sizes.items())}, or use fewer columns"
        )
    return need
