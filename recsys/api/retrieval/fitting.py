"""A retriever's job: its batches, its validation over the whole catalogue, and the model that it saves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsys.api.fitting import Job
from recsys.data import DataError
from recsys.data.events.loader import EventLoader
from recsys.data.events.log import TEST, VALID
from recsys.data.events.preparation import PreparedEvents
from recsys.inference.retrieval.evaluation import WEIGHTS, Evaluation, Known
from recsys.inference.retrieval.search import Weights
from recsys.inference.retrieval.stored import StoredRetriever
from recsys.metrics.retrieval import RetrievalScores
from recsys.models.description import ModelDescription
from recsys.models.retrieval import unit
from recsys.training.loop import DivergedError, Trainer


class _Scored(NamedTuple):
    compute: Callable[[], RetrievalScores]


@dataclass
class _Trainer(Trainer):
    validate: Any = None

    def evaluate(self, loader: Any, down_sampled: bool) -> Any:
        return _Scored(self.validate)


@dataclass(frozen=True)
class RetrievalJob(Job):
    data: PreparedEvents  # type: ignore[assignment]

    def _trainer(self, *arguments: Any) -> Trainer:
        return _Trainer(*arguments, validate=self._validate)  # type: ignore[misc]

    def _loader(self, split: Any, *, shuffle: bool = False) -> EventLoader:
        settings, world = self.settings, self.step.world
        return EventLoader(
            split,
            self.data.entities,
            settings.trainer.batch_size,
            settings.model.history,
            settings.model.negatives,
            shuffle=shuffle,
            seed=settings.seed,
            rank=world.rank,
            world_size=world.size,
            pin_memory=self.step.device.type == "cuda",
        )

    def _validate(self) -> RetrievalScores:
        scores = self._validation.score(*self._trained(), WEIGHTS, self.settings.trainer.select_by)
        if not scores.users:
            raise DataError(
                "every validation event is also a training event; give other rows as dataset.valid_path"
                if self.data.encoder.events.repeats
                else "every validation event repeats an item that its user had seen, and those are left out "
                "of the lists; set dataset.repeats=true"
            )
        return scores

    def _test(self, trainer: Trainer) -> tuple[Any, Any]:
        vars(self).pop("_validation", None)
        return self._evaluation(TEST).score(*self._trained(), [self._weights]), {}

    def _model_writer(self, checkpoint: Any, description: ModelDescription) -> Callable[..., None]:
        tower, items, users = self._trained()

        def write(draft: Any) -> None:
            known = Known(self.data.encoder.events, TEST)
            vectors = {"items": known.search(tower, items, users).items} | (
                {} if users is None else {"users": users}
            )
            options = {"name": description.architecture, **description.options}
            parts = (~items.any(1)).cpu().numpy(), known.neighbours, self._weights, known.events
            log = self.data.columns, self.data.source
            StoredRetriever(tower, options, vectors, *parts, *log, schema=self.data.encoder.schema).write(
                draft
            )

        return write

    @property
    def _weights(self) -> Weights:
        """Those that the best epoch's validation chose."""
        valid = self.progress.best and self.progress.best.valid
        return Weights(**valid.weights) if isinstance(valid, RetrievalScores) else WEIGHTS[0]

    @cached_property
    def _validation(self) -> Evaluation:
        return self._evaluation(VALID)

    def _evaluation(self, split: int) -> Evaluation:
        world = self.step.world
        return Evaluation(
            self.data.encoder.events, split, self.settings.trainer.k, world.rank, world.size, world.gather
        )

    @torch.no_grad()
    def _trained(self) -> tuple[Any, Tensor, Tensor | None]:
        """The query tower, and the vectors of all items and of the users' features. Every rank calls this."""
        model, entities = self.step.model.eval(), self.data.entities
        vectors = torch.empty(len(entities), self.settings.model.embedding_dim, device=self.step.device)
        # No more at once than in a step, for which a cached table has room.
        size = entities.in_a_step(self.settings.trainer.batch_size, self.settings.model.negatives)
        for start in range(0, len(entities), size):
            batch = entities.read(np.arange(start, min(start + size, len(entities)))).to(self.step.device)
            vectors[start : start + size] = model(batch.dense, batch.sparse)
        with self.step.world.together():
            model.tables.check_ids()
        if not torch.stack(vectors.aminmax()).isfinite().all():
            raise DivergedError(self.progress.epoch)
        items, users = vectors.split([entities.num_items, len(entities) - entities.num_items])
        return model.tower.query, items.copy_(unit(items)), users if entities.has_users else None
