"""Opening the model of a run or an artifact, together with its encoder."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from recsys.data import FeatureEncoder
from recsys.errors import ConfigError
from recsys.layers import EmbeddingBagCollection
from recsys.models import ClickModel, NamedTower
from recsys.models.description import ModelDescription
from recsys.models.stored import (
    ARTIFACT,
    ENCODER_FOLDER,
    MODEL,
    NOT_A_RANKER,
    PROGRAM_FILE,
    RETRIEVER,
    map_model,
)
from recsys.storage import Format, MissingFileError, StorageError, fetched, inside


class StoredModel(NamedTuple):
    model: ClickModel
    description: ModelDescription
    encoder: FeatureEncoder
    data_source: str | None


def find_retriever(folder: Path) -> Path | None:
    return next((at for at in (inside(folder, "model"), folder) if (at / RETRIEVER.manifest).exists()), None)


def find_model(folder: Path) -> tuple[Path, Format]:
    if find_retriever(folder):
        raise ConfigError(NOT_A_RANKER)
    if (folder / ARTIFACT.manifest).exists() or (folder / PROGRAM_FILE).exists():
        return folder, ARTIFACT
    for candidate in (inside(folder, "model"), folder):
        if (candidate / MODEL.manifest).exists():
            return candidate, MODEL
    cause = (
        f"has no {ARTIFACT.manifest} and no model/{MODEL.manifest}" if folder.is_dir() else "is not a folder"
    )
    raise MissingFileError(f"{folder} {cause}; give the folder of an artifact or of a finished run")


def open_model(folder: Path, kind: Format, *, map_encoder: bool = False) -> StoredModel:
    """The tables are memory-mapped. One that was trained on raw ids becomes a plain one with a vocabulary."""
    with fetched(folder) as local:
        model, description = map_model(local, kind)
        encoder = FeatureEncoder.load(local / ENCODER_FOLDER, mapped=map_encoder)
    spread = model.tower.spread_names if isinstance(model.tower, NamedTower) else list
    expected = [(table.name, table.num_embeddings, spread(table.features)) for table in encoder.tables]
    found = [(table.name, table.num_embeddings, list(table.features)) for table in description.tables]
    schema, labels = encoder.schema, [task.label for task in model.tasks.members]
    # The first release stored no label with the model.
    same_labels = labels in ([None], list(schema.targets)) and model.tasks.named == bool(schema.labels)
    if found != expected or not same_labels:
        raise StorageError(f"{folder / ENCODER_FOLDER} is not the encoder of {folder / kind.manifest}")
    stored = StoredModel(model, description, encoder, kind.read(folder).get("data_source"))
    return _with_vocabularies(*stored) if any(spec.raw_ids for spec in description.tables) else stored


def _with_vocabularies(
    model: ClickModel, description: ModelDescription, encoder: FeatureEncoder, data_source: str | None
) -> StoredModel:
    """It predicts the same. A raw-id table keeps only the row of unknown ids and the rows in use."""
    specs, weights = [], {}
    for spec in description.tables:
        weight = model.tables.table(spec.name).detach()
        if spec.raw_ids:
            hashes = model.tables.known_ids(spec.name).numpy().view(np.uint64)
            order = hashes.argsort()
            encoder = encoder.with_vocabulary(spec.name, hashes[order], spec.admit_after)
            weight = weight[torch.from_numpy(np.append(0, order + spec.reserved_rows))]
            spec = replace(spec, num_embeddings=len(weight), raw_ids=False, admit_after=1)
        specs.append(spec)
        weights[spec.name] = weight
    with torch.random.fork_rng([]):  # Building draws a seed.
        tables = EmbeddingBagCollection(specs, device="meta", output_dtype=torch.float32)
    tables.load_state_dict(weights, assign=True)
    model = ClickModel(tables, model.tower, model.tasks).eval()
    return StoredModel(model, replace(description, tables=tuple(specs)), encoder, data_source)
