"""Once it trains no more, a raw-id table is a plain one with a vocabulary. Inference knows only those."""

from dataclasses import replace

import numpy as np
import torch

from recsys.data import FeatureEncoder
from recsys.layers import EmbeddingBagCollection
from recsys.models import ClickModel
from recsys.models.description import ModelDescription

Opened = tuple[ClickModel, ModelDescription, FeatureEncoder]


def with_vocabularies(model: ClickModel, description: ModelDescription, encoder: FeatureEncoder) -> Opened:
    """The same function of raw rows. Such a table keeps only its cold row and those that an id holds."""
    if not any(spec.raw_ids for spec in description.tables):
        return model, description, encoder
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
    return (
        ClickModel(tables, model.tower, model.tasks).eval(),
        replace(description, tables=tuple(specs)),
        encoder,
    )
