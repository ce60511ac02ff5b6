"""One optimizer step. On a GPU nothing here waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from recsys.data import Batch
from recsys.models import ClickModel
from recsys.models.dropout import keyed_dropout
from recsys.ops import fault_flag
from recsys.optim import clip_grad_norm_
from recsys.training.optimizers import Optimizers


class TrainStep:
    """Forward, backward and update. What changes from step to step is kept in device tensors.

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
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.device = device
        self.seed = seed
        self.max_grad_norm = max_grad_norm
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.diverged = torch.zeros((), dtype=torch.bool, device=device)

    def __call__(self, batches: Sequence[tuple[Batch, int]], rows: float) -> Tensor:
        """Accumulate gradients over `batches` and update once. Returns the loss, 0-dim.

        Args:
            batches: Each on the device, with the position of its first row among all the step's rows.
            rows: What the summed loss is divided by: the step's rows per rank.
        """
        loss = torch.stack([self._backward(batch, first_row, rows) for batch, first_row in batches]).sum()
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
            logits = self.model(batch.dense, batch.sparse)
        loss = binary_cross_entropy_with_logits(logits.float(), batch.labels, reduction="sum") / rows
        loss.backward()
        return loss.detach()
