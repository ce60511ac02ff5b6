"""The second phase of `trainer.epochs=auto`, for rows that repay many passes, once those stop paying.

Each further epoch moves the tables with larger steps and under more weight decay, and then only a share of
its whole move is kept: a half, a third and so on. The noise keeps ids from being memorised, and the shares
average it out again.
"""

import torch

from recsys.config.settings import OptimizerSettings
from recsys.training.checkpoint.blocks import Block
from recsys.training.checkpoint.stored import Checkpoint, weight_blocks
from recsys.training.progress import Progress
from recsys.training.step import TrainStep

_LEAST_BEST_EPOCH = 4
_STALLED_GAIN = 0.0005
_RATE_FACTOR, _LEAST_WEIGHT_DECAY = 4, 0.002
_MOST_WEIGHTS = 2**27  # They are held twice.
_PREFIX = "epoch_start."


class Averaging:
    """`Progress.averaged_from` says whether it has begun.

    Attributes:
        starts: Within an epoch, the weights that it began with. Checkpoints hold them too.
    """

    def __init__(self, step: TrainStep, optimizer: OptimizerSettings) -> None:
        self._step, self._optimizer = step, optimizer
        self.starts: dict[str, Block] = {}

    def is_due(self, progress: Progress, select_by: str | None) -> bool:
        specs = self._step.model.tables.specs
        return (
            progress.averaged_from is None
            and not progress.current.batches
            and (progress.best_epoch or 0) >= _LEAST_BEST_EPOCH
            and progress.latest_gain(select_by) < _STALLED_GAIN
            and progress.best_network_epoch(select_by) < len(progress.history)
            # Others can diverge at the larger rate. A raw table's row may pass to another id.
            and self._optimizer.name in ("adagrad", "rowwise_adagrad")
            and not any(spec.raw_ids for spec in specs)
            and sum(spec.num_embeddings * spec.embedding_dim for spec in specs) <= _MOST_WEIGHTS
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.progress.averaged_from is not None and checkpoint.progress.current.batches:
            self._note_starts()
            checkpoint.load(self.starts)

    def begin_epoch(self) -> None:
        if not self._step.model.tasks.members[0].TOUCHES_ALL_ROWS:  # The decay would erase them.
            decay = max(self._optimizer.weight_decay, _LEAST_WEIGHT_DECAY)
            self._step.set_table_rule(self._optimizer.lr * _RATE_FACTOR, decay)
        if not self.starts:
            self._note_starts()

    @torch.no_grad()
    def end_epoch(self, progress: Progress) -> None:
        """A second call changes nothing, as for a run that was stopped in validation."""
        assert progress.averaged_from is not None
        share = 1 / (progress.epoch - progress.averaged_from + 2)
        for name, block in self._weights().items():
            start = self.starts[name].values
            block.values.copy_(start.lerp_(block.values, share))
        self._step.model.tables._refresh_caches()

    def _note_starts(self) -> None:
        self.starts = {
            name: block._replace(values=block.values.detach().clone())
            for name, block in self._weights().items()
        }

    def _weights(self) -> dict[str, Block]:
        self._step.optimizers.create_table_state()  # It writes cached rows back to the host.
        blocks = weight_blocks(self._step.model).items()
        return {_PREFIX + name: block for name, block in blocks if block.values.is_floating_point()}
