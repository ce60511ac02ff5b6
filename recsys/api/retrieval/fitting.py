"""A retriever's part of `fit`. `api/ranking.py` describes the methods."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsys.api.building import build_step
from recsys.api.describing import describe_tables
from recsys.api.starting import fill_cache, first_then_others, share_ingest
from recsys.config.settings import TrainSettings
from recsys.data import DataError
from recsys.data.events.loader import EventLoader
from recsys.data.events.log import TEST, VALID
from recsys.data.events.preparation import PreparedEvents, prepare_events
from recsys.inference.retrieval.evaluation import MIXTURES, Evaluation, Known
from recsys.inference.retrieval.search import Weights
from recsys.inference.retrieval.stored import StoredRetriever
from recsys.metrics import RetrievalScores, Scores
from recsys.models.retrieval import QueryTower, RetrieverDescription, unit
from recsys.models.stored import ENCODER_FOLDER
from recsys.models.tasks import Loss, RetrievalTask, Tasks
from recsys.storage import fetched
from recsys.training.checkpoint.stored import Checkpoint
from recsys.training.stopping import StoppedError, StopRequest
from recsys.training.warm_start import Start
from recsys.training.world import World


class Retrieval:
    @staticmethod
    def prepare(settings: TrainSettings, start: Start, world: World) -> PreparedEvents:
        def read() -> PreparedEvents:
            checkpoint = start.checkpoint
            with nullcontext() if checkpoint is None else fetched(checkpoint.path / ENCODER_FOLDER) as stored:
                return prepare_events(settings, stored, resumes=start.resumes)

        share_ingest(settings.dataset, world, partial(fill_cache, settings, start))
        return first_then_others(world, read)

    def __init__(
        self,
        settings: TrainSettings,
        data: PreparedEvents,
        device: torch.device,
        world: World,
        losses: Mapping[str, Loss],
    ) -> None:
        self._settings, self._data, self._events = settings, data, data.encoder.events
        self._options = settings.model.tower_options() | {"is_ordered": self._events.is_ordered}
        del self._options["negatives"]
        description = RetrieverDescription(
            settings.model.name,
            self._options,
            data.encoder.num_dense,
            tuple(describe_tables(settings, data.encoder, ())),
            settings.tables.dtype,
            tasks=Tasks([RetrievalTask(data.columns[1])]),
            has_users=data.entities.has_users,
        )
        self.step = build_step(settings, description, data, device, world, under_ddp=False)
        self._validation: Evaluation | None = None

    def batches(self) -> EventLoader:
        settings, world = self._settings, self.step.world
        return EventLoader(
            self._data.train,
            self._data.entities,
            settings.trainer.batch_size,
            settings.model.history,
            settings.model.negatives,
            shuffle=True,
            seed=settings.seed,
            rank=world.rank,
            world_size=world.size,
            pin_memory=self.step.device.type == "cuda",
        )

    def validate(self, stop: StopRequest) -> RetrievalScores:
        self._validation = self._validation or self._evaluation(VALID, stop)
        scores = self._validation.score(*self._trained(), select_by=self._settings.trainer.select_by)
        if not scores.users:
            raise DataError(
                "every validation event is also a training event; give other rows as dataset.valid_path"
                if self._events.repeats
                else "every validation event repeats an item that its user had seen, and those are left out "
                "of the lists; set dataset.repeats=true"
            )
        return scores

    def test(self, stop: StopRequest, valid: Scores | None) -> tuple[Scores, dict[str, Any]]:
        self._validation = None  # It is about as large as the test's.
        return self._evaluation(TEST, stop).score(*self._trained(), _chosen_by(valid)), {}

    def model_writer(self, checkpoint: Checkpoint, valid: Scores | None, *_: Any) -> Callable[[Path], None]:
        (tower, items, users), data = self._trained(), self._data

        def write(draft: Path) -> None:
            known = Known(self._events, TEST)
            vectors = {"items": known.search(tower, items, users).items, "users": users}
            StoredRetriever(
                tower,
                {"name": self._settings.model.name, **self._options},
                {name: values for name, values in vectors.items() if values is not None},
                (~items.any(1)).cpu().numpy(),
                known.neighbours,
                _chosen_by(valid),
                self._events,
                data.columns,
                data.source,
                schema=data.encoder.schema,
            ).write(draft)

        return write

    def _evaluation(self, split: int, stop: StopRequest) -> Evaluation:
        def check_stop() -> None:
            if signal_number := self.step.world.largest(stop.signal_number)[0]:
                raise StoppedError(signal_number)

        return Evaluation(self._events, split, self._settings.trainer.k, self.step.world, check_stop)

    @torch.no_grad()
    def _trained(self) -> tuple[QueryTower, Tensor, Tensor | None]:
        """The query tower, and the vectors of all items and of the users' features."""
        model: Any = self.step.model.eval()
        entities, device, settings = self._data.entities, self.step.device, self._settings
        vectors = torch.empty(len(entities), settings.model.embedding_dim, device=device)
        # No more at once than in a step, for which a cached table has room.
        size = entities.in_a_step(settings.trainer.batch_size, settings.model.negatives)
        for start in range(0, len(entities), size):
            batch = entities.read(np.arange(start, min(start + size, len(entities)))).to(device)
            vectors[start : start + size] = model.tower.vectors(batch.dense, model.tables(batch.sparse))
        with self.step.world.together():
            model.tables.check_ids()
        if not torch.stack(vectors.aminmax()).isfinite().all():
            raise FloatingPointError
        items, users = vectors.split([entities.num_items, len(entities) - entities.num_items])
        return model.tower.query, items.copy_(unit(items)), users if entities.has_users else None


def _chosen_by(valid: Scores | None) -> Weights:
    return Weights(**valid.weights) if isinstance(valid, RetrievalScores) else MIXTURES[0]
