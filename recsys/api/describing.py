"""From the settings and the encoder to the description of a model."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import torch

from recsys.config.settings import ModelSettings, TrainSettings
from recsys.data import FeatureEncoder
from recsys.errors import ConfigError
from recsys.models import Features, NamedTower, Task, Tasks
from recsys.models.description import ModelDescription, import_tower
from recsys.models.input_block import core_of
from recsys.models.tasks import Loss
from recsys.tables import Attended, TableSpec


def check_custom_tower(model: ModelSettings, *, has_labels: bool) -> None:
    """What can be told of a user's class before the rows are read."""
    if model._target_ is None:
        return
    try:
        tower = import_tower(model._target_)
    except ValueError as error:
        raise ConfigError(f"model._target_: {error}") from error
    required = ["features"] if issubclass(tower, NamedTower) else ["num_dense", "num_sparse", "embedding_dim"]
    required += ["num_labels"] * (has_labels and not issubclass(tower, NamedTower))
    if repeated := sorted({*required, "embedding_dim"} & model.args.keys()):
        raise ConfigError(f"model.args.{repeated[0]} must be left out: every tower is given it")
    try:
        inspect.signature(tower).bind(**dict.fromkeys(required), **model.args)
    except TypeError as error:
        raise ConfigError(
            f"{model._target_} must take {', '.join(required)} and the keys of model.args: {error}"
        ) from error


def _describe_tasks(settings: TrainSettings, encoder: FeatureEncoder, losses: Mapping[str, Loss]) -> Tasks:
    named = bool(encoder.schema.labels)
    if named != bool(settings.dataset.labels):
        raise ConfigError(f"dataset.labels must be the model's, {list(encoder.schema.labels)}")
    tasks = []
    # The files may spell a label otherwise than the settings do.
    for label, key in zip(encoder.schema.targets, settings.labels, strict=True):
        task = Task(label, settings.task(key).kind, settings.task(key).weight, custom_loss=losses.get(key))
        tasks.append(task.centred(*encoder.label_moments[label]) if named else task)
    return Tasks((replace(tasks[0], negative_rate=settings.dataset.negative_rate), *tasks[1:]), named)


def describe_tables(
    settings: TrainSettings, encoder: FeatureEncoder, attended: Sequence[Attended]
) -> Iterator[TableSpec]:
    tables, usual_dim = settings.tables, settings.model.embedding_dim
    names = [table.name for table in encoder.tables]
    for name in tables.per_table:
        if name not in names:
            raise ConfigError(f"tables.per_table.{name} names no table; the tables are {', '.join(names)}")
    dims = {name: table.embedding_dim for name, table in tables.per_table.items()}
    owners = {feature: table.name for table in encoder.tables for feature in table.features}
    followed = {owners[extra]: owners[history.name] for history in attended for extra in history.extras}
    unpooled = {name for history in attended for name in (history.name, *history.extras)}
    # Lists repeat the clicked ids, which would be admitted first. Having a row would then tell the label.
    repeated = {owners[history.name] for history in encoder.sequences}
    for table in encoder.tables:
        options, is_raw = tables.per_table.get(table.name, tables), table.kind == "raw"
        yield TableSpec(
            table.name,
            num_embeddings=table.num_embeddings,
            embedding_dim=dims.get(table.name) or dims.get(followed.get(table.name, "")) or usual_dim,
            features=table.features,
            mode=options.mode,
            padding_idx=None if is_raw else options.padding_idx,  # It names a row, which no raw id keeps.
            scale_grad_by_freq=options.scale_grad_by_freq,
            unpooled=[name for name in table.features if name in unpooled],
            raw_ids=is_raw,
            admit_after=tables.admit_after if is_raw and table.name not in repeated else 1,
        )


def describe_model(
    settings: TrainSettings, encoder: FeatureEncoder, losses: Mapping[str, Loss]
) -> ModelDescription:
    model, tables, labels = settings.model, settings.tables, encoder.schema.labels
    # Such a tower has its own way to ask for lists.
    is_named = model._target_ is not None and issubclass(import_tower(model._target_), NamedTower)
    attended = () if is_named else encoder.sequences
    try:
        specs = tuple(describe_tables(settings, encoder, attended))
        description = ModelDescription(
            model.name,
            model.tower_options() | ({"num_labels": len(labels)} if labels else {}),
            encoder.num_dense,
            specs,
            tables.dtype,
            model._target_,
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
    if found != (shape := list(description.tasks.shape(2))):
        wanted = f"an output for each label, [batch, {shape[1]}]" if shape[1:] else "logits [batch]"
        raise ConfigError(f"{description.target} must return {wanted}, but for 2 rows it gave {found}")
    return description
