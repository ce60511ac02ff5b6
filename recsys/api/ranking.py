"""A ranker's part of `fit`: its step, its batches, its scores and its saved model.

`retrieval/fitting.py` has the same methods for a retriever. Every rank calls each of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from recsys.api.building import build_step, evaluation_batch_size
from recsys.api.describing import describe_model
from recsys.api.starting import prepare_data
from recsys.config.settings import TrainSettings
from recsys.data import Loader, PreparedData, Split
from recsys.metrics import Scores
from recsys.metrics.pooled import Curves
from recsys.models.stored import MODEL, write_model
from recsys.models.task_metrics import ModelMetrics
from recsys.models.tasks import Loss
from recsys.training.checkpoint.stored import Checkpoint
from recsys.training.loop import evaluate
from recsys.training.stopping import StopRequest
from recsys.training.world import World


class Ranking:
    prepare = staticmethod(prepare_data)

    def __init__(
        self,
        settings: TrainSettings,
        data: PreparedData,
        device: torch.device,
        world: World,
        losses: Mapping[str, Loss],
    ) -> None:
        self._settings, self._data = settings, data
        self._description = describe_model(settings, data.encoder, losses)
        self.step = build_step(settings, self._description, data, device, world, under_ddp=True)

    def batches(self) -> Loader:
        """Those to train on. The kernels for them are compiled by the time that it returns."""
        train, valid = self._loader(self._data.train, shuffle=True), self._loader(self._data.valid)
        self.step.feed_from_device(train)
        if self.step.can_dry_run:
            firsts = range(0, len(train), self._settings.trainer.accumulation_steps)
            # The last step is shorter, and so may have other tiles.
            steps = (range(len(train))[first : first + firsts.step] for first in (firsts[0], firsts[-1]))
            self.step.dry_run(
                ([*map(train.sample, step)] for step in steps), map(valid.sample, range(len(valid))[:1])
            )
        return train

    def validate(self, stop: StopRequest) -> Scores:
        return self._evaluate("valid", stop).compute()

    def test(self, stop: StopRequest, valid: Scores | None) -> tuple[Scores, dict[str, Curves]]:
        """The scores, and the curves to draw. `valid` are those of the epoch that is tested."""
        tested = self._evaluate("test", stop)
        return tested.compute(), tested.curves()

    def model_writer(
        self, checkpoint: Checkpoint, valid: Scores | None, save_encoder: Callable[[Path], dict[str, str]]
    ) -> Callable[[Path], None]:
        """The first rank gives the result a folder to fill."""
        description = self._description
        if description.target is not None:
            tower = description.build_tower()
            tower.load_state_dict(self.step.model.tower.state_dict())
            description = replace(description, probe=description.outputs_of(tower).float().flatten().tolist())
        return lambda draft: write_model(
            draft, MODEL, checkpoint.weights(), description, save_encoder, self._data.source
        )

    def _evaluate(self, split: str, stop: StopRequest) -> ModelMetrics:
        step, down_sampled = self.step, split in self._settings.down_sampled
        loader = self._loader(getattr(self._data, split))
        return evaluate(
            step.model, loader, step.device, world=step.world, stop=stop, down_sampled=down_sampled
        )

    def _loader(self, split: Split, *, shuffle: bool = False) -> Loader:
        world, trainer = self.step.world, self._settings.trainer
        return Loader(
            split,
            trainer.batch_size if shuffle else evaluation_batch_size(trainer, world),
            shuffle=shuffle,
            seed=self._settings.seed,
            rank=world.rank,
            world_size=world.size,
            pin_memory=self.step.device.type == "cuda",
        )
