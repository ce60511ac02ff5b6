"""What happens to a row once its gradient is summed: an optimizer's update, or a plain store."""

import triton
import triton.language as tl

from .geometry import (
    FIRST_COLUMN,
    FIRST_ROW,
    FIRST_STATE,
    FULL_DIM,
    SALT,
    SECOND_STATE,
    STEP,
    WEIGHT,
    aligned,
    field,
    place,
)
from .rounding import round_nearest, round_stochastic, uniform_noise

STORE, SQUARES, SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = (tl.constexpr(code) for code in range(6))
ACTIONS = {
    "store": STORE.value,  # write the gradient into the target
    "squares": SQUARES.value,  # write its sum of squares, at the sorted index where the run starts
    "sgd": SGD.value,
    "adagrad": ADAGRAD.value,
    "rowwise_adagrad": ROWWISE_ADAGRAD.value,
    "adam": ADAM.value,
}


@triton.jit
def load_rows(
    weights, first_state, places, feature, row, cells, live, mask,
    ACTION: tl.constexpr, DECAY: tl.constexpr, ALIGN: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    """The rows and their row-wise state. Called ahead of the sum, so that the loads overlap with it."""
    weight = tl.zeros(cells.shape, COMPUTE)
    moment = tl.zeros(row.shape, COMPUTE)
    if ACTION >= SGD or DECAY:
        weight = tl.load(weights + aligned(place(places, feature, WEIGHT), ALIGN) + cells, mask, 0.0)
    if ACTION == ROWWISE_ADAGRAD:
        moment = tl.load(first_state + place(places, feature, FIRST_STATE) + row, live, 0.0)
    return weight.to(COMPUTE), moment


@triton.jit
def update_rows(
    gradient,  # [rows, width], zero outside the mask
    weight,
    moment,
    start,  # [rows, 1], like feature, row and live
    feature,
    row,
    columns,
    cells,  # row * dim + columns
    live,
    mask,
    features,
    places,
    weights,
    first_state,
    second_state,
    steps,
    row_squares,
    settings,
    ACTION: tl.constexpr,
    DECAY: tl.constexpr,
    ALIGN: tl.constexpr,
):
    lr, eps, weight_decay, beta1, beta2, seed = settings
    COMPUTE: tl.constexpr = gradient.dtype
    if DECAY:
        gradient += weight_decay.to(COMPUTE) * weight
    if ACTION == SQUARES:
        tl.store(row_squares + start, tl.sum(gradient * gradient, 1, keep_dims=True), live)
    else:
        target = weights + aligned(place(places, feature, WEIGHT), ALIGN) + cells
        STORED: tl.constexpr = weights.dtype.element_ty
        if ACTION == STORE:
            tl.store(target, round_nearest(gradient, STORED), mask)
        else:
            rate = lr.to(COMPUTE)
            if ACTION == SGD:
                weight -= rate * gradient
            elif ACTION == ROWWISE_ADAGRAD:
                if row_squares is None:
                    squares = tl.sum(gradient * gradient, 1, keep_dims=True)
                else:
                    squares = tl.load(row_squares + start, live, 0.0)
                moment += squares / field(features, feature, FULL_DIM).to(COMPUTE)
                # A wide row spans warps, and all must have read the old state before one replaces it.
                tl.debug_barrier()
                tl.store(first_state + place(places, feature, FIRST_STATE) + row, moment, live)
                weight -= rate / (tl.sqrt(moment) + eps.to(COMPUTE)) * gradient
            else:
                first_at = first_state + aligned(place(places, feature, FIRST_STATE), ALIGN) + cells
                first = tl.load(first_at, mask, 0.0)
                if ACTION == ADAGRAD:
                    first += gradient * gradient
                    weight -= rate * gradient / (tl.sqrt(first) + eps.to(COMPUTE))
                else:
                    second_at = second_state + aligned(place(places, feature, SECOND_STATE), ALIGN) + cells
                    second = tl.load(second_at, mask, 0.0)
                    first += (1 - beta1).to(COMPUTE) * (gradient - first)
                    second += (1 - beta2).to(COMPUTE) * (gradient * gradient - second)
                    # In fp64, because 1 - beta2 ** step cancels badly in the first steps.
                    step = tl.load(steps + place(places, feature, STEP), live, 1).to(tl.float64)
                    correction = tl.sqrt(1 - tl.exp(step * tl.log(beta2))) / (
                        1 - tl.exp(step * tl.log(beta1))
                    )
                    weight -= rate * correction.to(COMPUTE) * first / (tl.sqrt(second) + eps.to(COMPUTE))
                tl.debug_barrier()
                tl.store(first_at, first, mask)
                if ACTION == ADAM:
                    tl.store(second_at, second, mask)

            if STORED.primitive_bitwidth == 16:
                noise = uniform_noise(
                    seed + field(features, feature, SALT),
                    tl.load(steps + place(places, feature, STEP), live, 0),
                    field(features, feature, FIRST_ROW) + row,
                    field(features, feature, FIRST_COLUMN) + columns,
                )
                tl.store(target, round_stochastic(weight, noise, STORED), mask)
            else:
                tl.store(target, weight, mask)
