"""AdamW on many dense fp32 tensors at once, which also rounds each weight into its 16-bit copy."""

from collections.abc import Sequence
from itertools import accumulate
from math import log
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..common.launch import on_grid
from ..embedding.update import one_minus_exp

BLOCK = tl.constexpr(1024)
MOST_TENSORS = tl.constexpr(32)  # in a launch: each has its own arguments, and its own code


class Dense(NamedTuple):
    """Contiguous tensors. A matrix's `copy` may have more rows and columns, which are left alone."""

    weight: Tensor
    gradient: Tensor
    first: Tensor
    second: Tensor
    step: Tensor
    copy: Tensor | None


@triton.jit
def count_steps_kernel(steps, skip):
    lane = tl.arange(0, MOST_TENSORS)
    counters = steps[0] + 0 * lane
    for at in tl.static_range(1, len(steps)):
        counters = tl.where(lane == at, steps[at], counters)
    tl.store(counters, tl.load(counters) + 1, (lane < len(steps)) & (tl.load(skip) == 0))


@triton.jit
def _update(tensors, block, rate, settings, SIZE: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    weights, gradients, firsts, seconds, steps, copy = tensors
    eps, weight_decay, rate1, rate2, log_beta1, log_beta2 = settings
    lr = tl.load(rate)
    index = (block.to(tl.int64) if SIZE >= 2**31 - BLOCK else block) * BLOCK + tl.arange(0, BLOCK)
    live = index < SIZE
    gradient, weight = tl.load(gradients + index, live), tl.load(weights + index, live)
    first, second, step = tl.load(firsts + index, live), tl.load(seconds + index, live), tl.load(steps)
    first += rate1 * (gradient - first)
    second += rate2 * (gradient * gradient - second)
    spread = tl.sqrt(second / one_minus_exp(step * log_beta2)) + eps
    weight -= lr * weight_decay * weight + lr / one_minus_exp(step * log_beta1) * first / spread
    tl.store(firsts + index, first, live)
    tl.store(seconds + index, second, live)
    tl.store(weights + index, weight, live)
    if STRIDE:
        tl.store(copy + index + index // COLUMNS * (STRIDE - COLUMNS), weight, live)


@triton.jit
def adamw_kernel(
    weights, gradients, firsts, seconds, steps, copies, skip, lr, settings,
    STARTS: tl.constexpr, SIZES: tl.constexpr, COLUMNS: tl.constexpr, STRIDES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if tl.load(skip) == 0:
        for at in tl.static_range(len(weights)):
            if (program >= STARTS[at]) & (program < STARTS[at + 1]):
                tensors = (weights[at], gradients[at], firsts[at], seconds[at], steps[at], copies[at])
                _update(tensors, program - STARTS[at], lr, settings, SIZES[at], COLUMNS[at], STRIDES[at])


def adamw(
    tensors: Sequence[Dense],
    skip: Tensor,
    lr: Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Take a step unless `skip` is non-zero. Both betas are positive."""
    settings = (eps, float(weight_decay), *(1 - beta for beta in betas), *map(log, betas))
    for first in range(0, len(tensors), MOST_TENSORS.value):
        weights, *rest, steps, copies = zip(*tensors[first : first + MOST_TENSORS.value], strict=True)
        sizes = tuple(weight.numel() for weight in weights)
        starts = (0, *accumulate(-(-size // BLOCK.value) for size in sizes))
        on_grid(count_steps_kernel, 1)(steps, skip, num_warps=1)
        on_grid(adamw_kernel, starts[-1])(
            weights, *rest, steps, tuple(weights[0] if copy is None else copy for copy in copies),
            skip, lr, settings, starts, sizes,
            tuple(weight.shape[-1] if weight.dim() else 1 for weight in weights),
            tuple(0 if copy is None else copy.shape[1] for copy in copies),
        )  # fmt: skip
