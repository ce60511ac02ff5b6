"""Turning settings into objects, where that takes more than the config: the machine, or the data."""

import re
from dataclasses import asdict

import torch

from recsys.cli.launch import ConfigError
from recsys.cli.schema import TrainConfig
from recsys.data import FeatureEncoder
from recsys.models.description import ModelDescription
from recsys.tables import TableSpec


def choose_device(setting: str) -> torch.device:
    if setting == "auto":
        setting = "cuda" if torch.cuda.is_available() else "cpu"
    if setting == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", setting)
    if match is None:
        raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, got {setting!r}")
    index, found = int(match[1] or 0), torch.cuda.device_count()
    if index >= found:
        raise ConfigError(f"device is {setting!r}, but PyTorch finds {found} CUDA devices")
    # Triton launches on the current device.
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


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
    options = asdict(config.model)
    return ModelDescription(
        architecture=options.pop("name"),
        options=options,
        num_dense=encoder.num_dense,
        tables=tuple(specs),
        table_dtype=config.tables.dtype,
    )
