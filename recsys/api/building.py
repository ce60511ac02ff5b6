"""Turning settings into a training step, where that takes more than they say: the data, or the machine."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import torch

from recsys.config.settings import AUTO, ModelSettings, TablesSettings, TrainerSettings, TrainSettings
from recsys.data import FeatureEncoder, PreparedData
from recsys.devices import HOST, USABLE_SHARE, device_memory, format_bytes, identify
from recsys.distributed import Plan, plan_sharding
from recsys.errors import ConfigError
from recsys.models import Features, NamedTower, Task
from recsys.models.description import ModelDescription, import_tower
from recsys.models.input_block import core_of
from recsys.models.tasks import Loss
from recsys.ops.backends import backend_name
from recsys.tables import Attended, TableSpec
from recsys.training.optimizers import Optimizers
from recsys.training.step import TrainStep, replicate_tower
from recsys.training.world import World

# The steps after which each has repaid its warm-up. docs/performance.md has the figures.
STEPS_FOR_A_GRAPH = 200
STEPS_FOR_COMPILING = 20_000
EXPECTED_AUTO_EPOCHS = 4
# Small batches only help the optimizer; scoring is faster in large ones.
MIN_EVALUATION_BATCH_SIZE = 4096


def evaluation_batch_size(trainer: TrainerSettings, world: World) -> int:
    return max(trainer.batch_size, MIN_EVALUATION_BATCH_SIZE * world.size)


def check_custom_tower(model: ModelSettings, *, has_labels: bool) -> None:
    """What can be told of a user's class before the rows are read."""
    if model._target_ is None:
        return
    try:
        tower = import_tower(model._target_)
    except ValueError as error:
        raise ConfigError(f"model._target_: {error}") from error
    given = ["features"] if issubclass(tower, NamedTower) else ["num_dense", "num_sparse", "embedding_dim"]
    given += ["num_labels"] * (has_labels and not issubclass(tower, NamedTower))
    if repeated := sorted({*given, "embedding_dim"} & model.args.keys()):
        raise ConfigError(f"model.args.{repeated[0]} must be left out: every tower is given it")
    try:
        inspect.signature(tower).bind(**dict.fromkeys(given), **model.args)
    except TypeError as error:
        raise ConfigError(
            f"{model._target_} must take {', '.join(given)} and the keys of model.args: {error}"
        ) from error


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


def _describe_tasks(
    settings: TrainSettings, encoder: FeatureEncoder, losses: Mapping[str, Loss]
) -> tuple[Task, ...]:
    labels, rate = encoder.schema.labels, settings.dataset.negative_rate
    if labels and not settings.dataset.labels:
        raise ConfigError(f"dataset.labels must be the model's, {list(labels)}")
    tasks = []
    for label, given in zip(labels, settings.dataset.labels, strict=True):
        own = settings.task(given)
        task = Task(label, own.kind, own.weight, custom_loss=losses.get(given))
        tasks.append(task.centred(*encoder.label_moments[label]))
    first, *others = tasks or [
        Task(encoder.schema.label, custom_loss=losses.get(settings.dataset.label or ""))
    ]
    return replace(first, negative_rate=rate), *others


def _describe_tables(
    settings: TrainSettings, encoder: FeatureEncoder, attended: Sequence[Attended]
) -> Iterator[TableSpec]:
    tables, usual_dim = settings.tables, settings.model.embedding_dim
    dims = {name: own.embedding_dim for name, own in tables.per_table.items()}
    owners = {feature: table.name for table in encoder.tables for feature in table.features}
    followed = {owners[extra]: owners[own.name] for own in attended for extra in own.extras}
    unpooled = {name for own in attended for name in (own.name, *own.extras)}
    # Lists repeat the clicked ids, which would be admitted first. Having a row would then tell the label.
    repeated = {owners[own.name] for own in encoder.sequences}
    for table in encoder.tables:
        own, is_raw = tables.per_table.get(table.name, tables), table.kind == "raw"
        yield TableSpec(
            table.name,
            num_embeddings=table.num_embeddings,
            embedding_dim=dims.get(table.name) or dims.get(followed.get(table.name, "")) or usual_dim,
            features=table.features,
            mode=own.mode,
            padding_idx=None if is_raw else own.padding_idx,  # It names a row, which no raw id keeps.
            scale_grad_by_freq=own.scale_grad_by_freq,
            unpooled=[name for name in table.features if name in unpooled],
            raw_ids=is_raw,
            admit_after=tables.admit_after if is_raw and table.name not in repeated else 1,
        )


def _describe_model(
    settings: TrainSettings, encoder: FeatureEncoder, losses: Mapping[str, Loss]
) -> ModelDescription:
    model, tables, labels = settings.model, settings.tables, encoder.schema.labels
    names = [table.name for table in encoder.tables]
    for name in tables.per_table:
        if name not in names:
            raise ConfigError(f"tables.per_table.{name} names no table; the tables are {', '.join(names)}")
    # Such a tower has its own way to ask for lists.
    is_named = model._target_ is not None and issubclass(import_tower(model._target_), NamedTower)
    attended = () if is_named else encoder.sequences
    try:
        specs = tuple(_describe_tables(settings, encoder, attended))
        description = ModelDescription(
            model.name,
            model.tower_options() | ({"num_labels": len(labels)} if labels else {}),
            encoder.num_dense,
            specs,
            tables.dtype,
            model._target_,
            label=None if labels else encoder.schema.label,
            tasks=_describe_tasks(settings, encoder, losses),
            attended=attended,
        )
        return description if model._target_ is None else _with_custom_tower(description, model, encoder)
    except ValueError as error:
        raise ConfigError(str(error)) from error


def _with_custom_tower(
    description: ModelDescription, model: ModelSettings, encoder: FeatureEncoder
) -> ModelDescription:
    """With the tables that it asks for. One that breaks the contract is refused before there is a run."""
    if issubclass(import_tower(str(model._target_)), NamedTower):
        widths = {feature: spec.embedding_dim for spec in description.tables for feature in spec.features}
        features = asdict(Features(encoder.dense_keys, widths, encoder.schema.labels))
        description = replace(description, options=model.args, features=features)
    tower = description.build_tower()
    if not list(core_of(tower).parameters()):
        raise ConfigError(f"{description.target} has no parameter to train")
    if isinstance(tower, NamedTower):
        description = replace(description, tables=tower.table_specs(description.tables))
    logits = description.outputs_of(tower)
    found = list(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
    count = len(encoder.schema.labels)
    if found != ([2, count] if count else [2]):
        wanted = f"an output for each label, [batch, {count}]" if count else "logits [batch]"
        raise ConfigError(f"{description.target} must return {wanted}, but for 2 rows it gave {found}")
    return description


def build_step(
    settings: TrainSettings,
    data: PreparedData,
    device: torch.device,
    world: World,
    losses: Mapping[str, Loss],
) -> tuple[TrainStep, ModelDescription]:
    description = _describe_model(settings, data.encoder, losses)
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
        tower=replicate_tower(model, description.num_dense, device),
        bfloat16=None if trainer.precision == AUTO else trainer.precision == "bfloat16",
    )
    # The choice goes by the whole run's length, so that a resumed run makes the same one.
    rows = trainer.batch_size * trainer.accumulation_steps
    steps = len(data.train) // rows * (EXPECTED_AUTO_EPOCHS if trainer.epochs == AUTO else trainer.epochs)
    # A user's own tower or loss may wait for the device, which a graph cannot hold.
    suited = _can_replay(device, world) and description.target is None and not losses

    def choose(setting: bool | None, least_steps: int) -> bool:
        return suited and steps >= least_steps if setting is None else setting

    step.speed_up(
        rows / world.size,
        compiled=choose(trainer.compile, STEPS_FOR_COMPILING),
        replayed=choose(trainer.cuda_graph, STEPS_FOR_A_GRAPH) and not waits,
    )
    return step, description


def _plan_tables(
    settings: TrainSettings, model: ModelDescription, data: PreparedData, device: torch.device, world: World
) -> Plan:
    """Refuses a model that does not fit, before any of it is allocated. All ranks get the same plan."""
    shardings = {spec.name: settings.tables.sharding for spec in model.tables}
    shardings |= {name: table.sharding for name, table in settings.tables.per_table.items() if table.sharding}
    memory, host_memory = (_least_memory(own, world) for own in (device, HOST))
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
