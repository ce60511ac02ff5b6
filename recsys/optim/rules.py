"""The fused optimizers. In their rules, `g` is a row's summed gradient plus `weight_decay * w`.

Only rows that were looked up change. `lr` may be a scalar tensor on the tables' device, for CUDA graphs.
`seed` keys the stochastic rounding of 16-bit tables, and is `torch.initial_seed()` by default.
"""

from functools import partialmethod

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from recsys.optim.fused import FusedOptimizer


class SparseSGD(FusedOptimizer):
    """`w -= lr * g`."""

    _action = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, seed, lr=lr, weight_decay=weight_decay)


class _Adagrad(FusedOptimizer):
    _moments = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            params,
            seed,
            lr=lr,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
        )


class SparseAdagrad(_Adagrad):
    """`sum += g²; w -= lr * g / (sqrt(sum) + eps)`, as `torch.optim.Adagrad`."""

    _action = "adagrad"


class RowWiseAdagrad(_Adagrad):
    """Adagrad with one number per row: `sum += mean(g²); w -= lr * g / (sqrt(sum) + eps)`."""

    _action = "rowwise_adagrad"
    __init__ = partialmethod(_Adagrad.__init__, eps=1e-8)  # type: ignore[assignment]

    def _moment_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape[:1]


class SparseAdam(FusedOptimizer):
    """Lazy Adam, as `torch.optim.SparseAdam`: a row's moments move only when it is looked up."""

    _action = "adam"
    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(params, seed, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
