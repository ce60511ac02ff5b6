"""One optimizer step. On a GPU nothing here waits for the device."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

from recsys.data import Batch
from recsys.distributed import data_parallel
from recsys.models import ClickModel
from recsys.models.dropout import keyed_dropout
from recsys.ops import fault_flag
from recsys.optim import clip_grad_norm_
from recsys.training.optimizers import Optimizers
from recsys.training.world import ALONE, World


def replicate_tower(model: ClickModel, num_dense: int, device: torch.device) -> nn.Module:
    """The tower under DDP, or with no process group the tower itself."""
    tower = data_parallel(model.tower)
    if tower is not model.tower:
        # DDP rearranges its buckets after its first pass, and with them the order in which ranks' gradients
        # are added. A resumed run would round its first step differently, so that pass is spent here.
        tower.eval()
        dense, pooled = (
            torch.zeros(1, width, device=device) for width in (num_dense, model.tables.output_dim)
        )
        tower(dense, pooled).sum().backward()
        tower.zero_grad()
        tower.train()
    return tower


class TrainStep:
    """Forward, backward and update. What changes from step to step is kept in device tensors.

    Args:
        tower: Runs in place of `model.tower` and shares its weights: see `replicate_tower`.

    Attributes:
        count: Steps taken, 0-dim int64.
        diverged: Whether a loss or gradient norm has been non-finite, 0-dim bool. No update is made once
            it is set, nor while a bad id is unreported.
    """

    def __init__(
        self,
        model: ClickModel,
        optimizers: Optimizers,
        *,
        device: torch.device,
        seed: int,
        max_grad_norm: float | None = None,
        world: World = ALONE,
        tower: nn.Module | None = None,
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.device = device
        self.seed = seed
        self.max_grad_norm = max_grad_norm
        self.world = world
        self.tower = model.tower if tower is None else tower
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)

    def __call__(self, batches: Sequence[tuple[Batch, int]], rows: float) -> Tensor:
        """Accumulate gradients over `batches` and update once. Returns the loss over all ranks, 0-dim.

        Args:
            batches: Each on the device, with the position of its first row among all the step's rows.
            rows: What the summed loss is divided by: the step's rows per rank.
        """
        *early, last = batches
        with self.tower.no_sync() if isinstance(self.tower, DistributedDataParallel) else nullcontext():
            losses = [self._backward(*batch, rows) for batch in early]
        loss = torch.stack([*losses, self._backward(*last, rows)]).sum()
        if self.world.group is not None:
            # All ranks must hold back the same step.
            dist.all_reduce(loss)
            loss /= self.world.size
        self.diverged |= ~loss.isfinite()
        if self.max_grad_norm is not None:
            self.diverged |= ~clip_grad_norm_(self.model.parameters(), self.max_grad_norm).isfinite()
        self.optimizers.step(skip=self.diverged.logical_or(fault_flag(self.device)))
        self.count += 1
        return loss

    def _backward(self, batch: Batch, first_row: int, rows: float) -> Tensor:
        assert batch.labels is not None
        with (
            keyed_dropout(self.model.tower, seed=self.seed, step=self.count, first_row=first_row),
            # Autocast's weight cache cannot be captured in a CUDA graph, and each weight is cast once anyway.
            torch.autocast(
                self.device.type, torch.bfloat16, enabled=self.device.type == "cuda", cache_enabled=False
            ),
        ):
            logits = self.tower(batch.dense, self.model.tables(batch.sparse))
        loss = binary_cross_entropy_with_logits(logits.float(), batch.labels, reduction="sum") / rows
        loss.backward()
        return loss.detach()
