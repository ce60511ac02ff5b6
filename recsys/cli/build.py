"""Turning settings into objects, where that takes more than the config: the machine, or the data."""

import re
import socket

import torch

from recsys.cli.launch import ConfigError
from recsys.cli.model_settings import tower_options
from recsys.cli.schema import AUTO, TrainConfig
from recsys.data import FeatureEncoder
from recsys.distributed import Plan, plan_sharding
from recsys.distributed.memory import device_memory
from recsys.models.description import TABLE_DTYPES, ModelDescription
from recsys.tables import TableSpec
from recsys.training.world import World, local_rank, ranks_on_host


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if setting == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", setting)
    if match is None:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {setting!r}")
    found = torch.cuda.device_count()
    index = int(match[1]) if match[1] else local_rank() % max(found, 1)
    if index >= found:
        raise ConfigError(f"device is {setting!r}, but PyTorch finds {found} CUDA devices")
    # Triton launches on the current device.
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def shares_device(setting: str) -> bool:
    """Whether some ranks of this host are given the same GPU."""
    return ranks_on_host() > (1 if ":" in setting else torch.cuda.device_count())


def plan_tables(
    config: TrainConfig,
    description: ModelDescription,
    bag_sizes: dict[str, float],
    device: torch.device,
    world: World,
) -> Plan:
    """Refuses tables that do not fit, before any is allocated. All ranks get the same plan."""
    shardings = {spec.name: config.tables.sharding for spec in description.tables}
    shardings |= {name: table.sharding for name, table in config.tables.per_table.items() if table.sharding}
    places = world.gather((socket.gethostname(), _identity(device), device_memory(device)))
    shares = [place[2] // places.count(place) for place in places if place[2] is not None]
    try:
        return plan_sharding(
            description.tables,
            world_size=world.size,
            batch_size=config.trainer.batch_size,
            bag_sizes=bag_sizes,
            memory_per_device=min(shares, default=None),
            dtype=TABLE_DTYPES[description.table_dtype],
            optimizer=config.optimizer.name,
            overrides={name: sharding for name, sharding in shardings.items() if sharding != AUTO},
        )
    except ValueError as error:
        raise ConfigError(str(error)) from error


def _identity(device: torch.device) -> str:
    # Not the index, which is 0 for all where a scheduler shows each process only its own GPU.
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type


def describe_model(config: TrainConfig, encoder: FeatureEncoder) -> ModelDescription:
    names = [table.name for table in encoder.tables]
    for name in config.tables.per_table:
        if name not in names:
            raise ConfigError(f"tables.per_table.{name} names no table; the tables are {', '.join(names)}")
    specs = []
    for table in encoder.tables:
        settings = config.tables.per_table.get(table.name, config.tables)
        try:
            spec = TableSpec(
                table.name,
                num_embeddings=table.num_embeddings,
                embedding_dim=config.model.embedding_dim,
                features=table.features,
                mode=settings.mode,
                padding_idx=settings.padding_idx,
                scale_grad_by_freq=settings.scale_grad_by_freq,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from error
        specs.append(spec)
    description = ModelDescription(
        architecture=config.model.name,
        options=tower_options(config.model),
        num_dense=encoder.num_dense,
        tables=tuple(specs),
        table_dtype=config.tables.dtype,
        target=config.model._target_,
    )
    if description.target is not None:
        _try_tower(description, config.model.embedding_dim)
    return description


@torch.no_grad()
def _try_tower(description: ModelDescription, embedding_dim: int) -> None:
    """Refuse a user's tower that does not keep the contract, before there is a run."""
    try:
        tower = description.build_tower().eval()
    except ValueError as error:
        raise ConfigError(str(error)) from error
    if not list(tower.parameters()):
        raise ConfigError(f"{description.target} has no parameter to train")
    width = embedding_dim * sum(len(table.features) for table in description.tables)
    logits = tower(torch.zeros(2, description.num_dense), torch.zeros(2, width))
    found = list(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
    if found != [2]:
        raise ConfigError(f"{description.target} must return logits [batch], but for 2 rows it gave {found}")
