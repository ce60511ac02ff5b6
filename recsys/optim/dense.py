"""AdamW for a tower: torch's, or in two launches that also keep 16-bit copies of its weights up to date."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from recsys.ops.backends import dense_kernels
from recsys.ops.dense.towers import padded
from recsys.torch_private import version_of, without_dynamo


class EagerAdamW(torch.optim.AdamW):
    """torch's own, for a run that may never need Dynamo."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        without_dynamo(torch.optim.AdamW.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        without_dynamo(torch.optim.AdamW.zero_grad)(self, set_to_none)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # Always unwrapped: torch wraps this method to call the hooks, and may have wrapped that one too.
        inspect.unwrap(torch.optim.AdamW.step)(self)


class RoundingAdamW(EagerAdamW):
    """torch's rule and state, for contiguous fp32 weights on a device that Triton serves."""

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        super().__init__(weights, lr=lr, weight_decay=weight_decay, fused=True, capturable=lr.is_cuda)
        self._copies: dict[Tensor, Tensor] = {}
        self._versions: list[int] = []

    def copy_of(self, weight: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """A rounded copy of a matrix, with zeros up to a padded shape. Use it after `refresh_copies`."""
        self._copies[weight] = weight.new_zeros([padded(size) for size in weight.shape], dtype=dtype)
        return self._copies[weight]

    def refresh_copies(self) -> None:
        """Catch up if something else has changed the weights, such as loading a checkpoint."""
        if (versions := list(map(version_of, self._copies))) != self._versions:
            for weight, copy in self._copies.items():
                copy[: weight.shape[0], : weight.shape[1]] = weight.detach()
            self._versions = versions

    def step(self, *, skip: Tensor) -> None:  # type: ignore[override]
        """Update, unless the 0-dim `skip` is set. No host sync, and no change of version."""
        for group in self.param_groups:
            tensors = [self._tensors_of(weight) for weight in group["params"] if weight.grad is not None]
            settings = (group[name] for name in ("lr", "betas", "eps", "weight_decay"))
            dense_kernels().adamw(tensors, skip, *settings)

    def _tensors_of(self, weight: Any) -> tuple[Tensor | None, ...]:
        if not (state := self.state[weight]):
            state.update(
                step=weight.new_zeros(()),
                exp_avg=torch.zeros_like(weight),
                exp_avg_sq=torch.zeros_like(weight),
            )
        moments = (state["exp_avg"], state["exp_avg_sq"], state["step"])
        return weight, weight.grad.contiguous(), *moments, self._copies.get(weight)
