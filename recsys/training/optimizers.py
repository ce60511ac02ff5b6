"""The two optimizers of a run, a fused one for the tables and AdamW for the tower, and their schedule."""

from dataclasses import dataclass

import torch

from recsys.config.settings import OptimizerSettings
from recsys.models import ClickModel
from recsys.models.input_block import core_of, is_built_in
from recsys.models.mlp import MLP, copies_for
from recsys.ops.dense.towers import can_fuse
from recsys.ops.streams import SideStream
from recsys.optim import RowWiseAdagrad, SparseAdagrad, SparseAdam, SparseSGD
from recsys.optim.dense import EagerAdamW, RoundingAdamW

TABLE_OPTIMIZERS = {
    "sgd": SparseSGD,
    "adagrad": SparseAdagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": SparseAdam,
}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up at the start of the run, and a linear decay at the end of every epoch.

    Every epoch that is validated has thus settled, so any of them can be the one that is kept. And no step's
    rate depends on the number of epochs, so a run that is lengthened equals one that was planned so.
    """

    steps_per_epoch: int
    warmup_steps: int
    decay_fraction: float

    def factor(self, step: int) -> float:
        """`step` counts from 0 over the whole run. The factor is never 0, so every row is learnt from."""
        steps_left = self.steps_per_epoch - step % self.steps_per_epoch
        warmup = (step + 1) / (self.warmup_steps + 1)
        decay = steps_left / max(self.decay_fraction * self.steps_per_epoch, 1)
        return min(warmup, 1.0) * min(decay, 1.0)


class Optimizers:
    """Steps tables and tower together, or neither."""

    def __init__(self, model: ClickModel, config: OptimizerSettings) -> None:
        device = model.tables._device
        # Rates are tensors, so that a captured step reads their current values. Fused AdamW wants fp32.
        self._peak_rates = torch.tensor([config.lr, config.dense_lr], dtype=torch.float32, device=device)
        self._rates, self._factor = self._peak_rates.clone(), 1.0
        self.tables = TABLE_OPTIMIZERS[config.name](
            model.tables.parameters(), lr=self._rates[0], weight_decay=config.weight_decay
        )
        self.tower: torch.optim.AdamW
        # A user's own tower might change its weights behind the copies' back, or hook into its layers.
        if is_built_in(model.tower) and can_fuse(next(model.tower.parameters())):
            self.tower = RoundingAdamW(model.tower.parameters(), self._rates[1], config.dense_weight_decay)
        else:
            self.tower = EagerAdamW(
                model.tower.parameters(),
                lr=self._rates[1],
                weight_decay=config.dense_weight_decay,
                fused=True,
                capturable=device.type == "cuda",
            )

    def keep_copies(self, tower: torch.nn.Module) -> dict[MLP, list[torch.Tensor]]:
        """From now on keep the bf16 weights that `mlp.fused` takes, if the tower can run fused."""
        return copies_for(core_of(tower), self.tower.copy_of) if isinstance(self.tower, RoundingAdamW) else {}

    def refresh_copies(self) -> None:
        """Call this before each step, outside any CUDA graph."""
        if isinstance(self.tower, RoundingAdamW):
            self.tower.refresh_copies()

    def scale_rates(self, factor: float) -> None:
        """From now on, use the configured learning rates times `factor`."""
        if factor != self._factor:
            torch.mul(self._peak_rates, factor, out=self._rates)
            self._factor = factor

    def set_table_rule(self, lr: float, weight_decay: float) -> bool:
        """In place of the configured ones. Returns whether a captured step is out of date."""
        self._peak_rates[0] = lr
        torch.mul(self._peak_rates, self._factor, out=self._rates)
        (group,) = self.tables.param_groups
        before, group["weight_decay"] = group["weight_decay"], weight_decay
        return before != weight_decay

    def create_table_state(self) -> None:
        """A table gets its state at its first update, which a rank may not yet have made for its shard.

        That of a cached table is brought up to date.
        """
        self.tables._create_state()
        self.tables._write_back()

    def step(self, *, skip: torch.Tensor) -> None:
        """Update, unless the 0-dim bool `skip` is set, then drop the gradients. No host sync."""
        with SideStream(skip.device) as side_stream:
            with side_stream.branch():
                if isinstance(self.tower, RoundingAdamW):
                    self.tower.step(skip=skip)
                else:
                    # The attribute through which GradScaler holds back a fused optimizer.
                    self.tower.found_inf = skip.float()  # type: ignore[attr-defined]
                    self.tower.step()
            self.tables.step(skip=skip)
        self.tables.zero_grad()
        self.tower.zero_grad()
