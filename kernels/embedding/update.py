"""What happens to a row once its gradient is summed: an optimizer's update, or a plain store.

`tables` is (features, places, weights, first_state, second_state, steps, row_squares, order, slots).
"""

import triton
import triton.language as tl

from ..common.geometry import (
    BY_FREQUENCY,
    FIRST_COLUMN,
    FIRST_KEY,
    FIRST_ROW,
    FIRST_STATE,
    FULL_DIM,
    RESIDENT_ROWS,
    ROW_STEP,
    SALT,
    SECOND_STATE,
    STEP,
    WEIGHT,
    aligned,
    field,
    place,
    slot_at,
)
from ..common.rounding import round_nearest, round_stochastic, uniform_noise
from ..common.rows import spread, sum_each_row, thread_columns

STORE, SQUARES, SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = (tl.constexpr(code) for code in range(6))
ACTIONS = {
    "store": STORE.value,  # write the gradient into the target
    "squares": SQUARES.value,  # write its sum of squares, at the sorted index where the run starts
    "sgd": SGD.value,
    "adagrad": ADAGRAD.value,
    "rowwise_adagrad": ROWWISE_ADAGRAD.value,
    "adam": ADAM.value,
}
STATES = {"adagrad": 1, "adam": 2}  # those with a value for each weight


@triton.jit
def read_settings(
    factor, lr_tensor, lr, eps, weight_decay, beta1, beta2, seed, OPTIONS: tl.constexpr, COMPUTE: tl.constexpr
):
    """The scalars of an update, as one tuple in the type that it computes in."""
    if lr_tensor is not None:
        lr = tl.load(lr_tensor).to(tl.float64)
    scale = tl.full([], 1, COMPUTE)
    if factor is not None:
        scale = tl.load(factor).to(COMPUTE)
    beta1, beta2 = tl.full([], beta1, tl.float64), tl.full([], beta2, tl.float64)
    return (
        scale,
        tl.full([], lr, tl.float64).to(COMPUTE),
        tl.full([], eps, tl.float64).to(COMPUTE),
        tl.full([], weight_decay, tl.float64).to(COMPUTE),
        (1 - beta1).to(COMPUTE),
        (1 - beta2).to(COMPUTE),
        tl.log(beta1 if OPTIONS.action == ADAM else beta1 + 1).to(COMPUTE),
        tl.log(beta2 if OPTIONS.action == ADAM else beta2 + 1).to(COMPUTE),
        seed,
    )


@triton.jit
def one_minus_exp(x):
    """For x <= 0. Near 0, where Adam starts, the plain form cancels badly in fp32."""
    result = 1 - tl.exp(x)
    if x.dtype == tl.float32:
        series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
        result = tl.where(x > -0.2, series, result)
    return result


@triton.jit
def load_rows(
    tables, feature, key, start, dim, live, OPTIONS: tl.constexpr, TILE: tl.constexpr, COMPUTE: tl.constexpr
):
    """The rows and their row-wise state. Called ahead of the sum, so that the loads overlap it."""
    features, places, weights, first_state = tables[0], tables[1], tables[2], tables[3]
    row, columns = key - field(features, feature, FIRST_KEY), thread_columns(TILE)
    slot = row
    if tables[8] is not None:
        slot, live = slot_at(
            tables[8], tl.load(tables[7] + start, live, 0), field(features, feature, RESIDENT_ROWS), live
        )
        slot = slot.to(tl.int64)
    row_start, mask = spread(slot, TILE) * dim, spread(live, TILE) & (columns < dim)
    target = (
        weights + (aligned(spread(place(places, feature, WEIGHT), TILE), OPTIONS.align) + row_start) + columns
    )
    weight = tl.zeros(columns.shape, COMPUTE)
    moment = tl.zeros(row.shape, COMPUTE)
    if OPTIONS.action >= SGD or OPTIONS.decay:
        weight = tl.load(target, mask, 0.0).to(COMPUTE)
    if OPTIONS.action == ROWWISE_ADAGRAD:
        moment = tl.load(first_state + place(places, feature, FIRST_STATE) + slot, live, 0.0)
    return feature, row, slot, live, row_start + columns, mask, target, weight, moment


@triton.jit
def update_rows(tables, rows, gradient, length, start, settings, OPTIONS: tl.constexpr, TILE: tl.constexpr):
    """Act on the `rows` that are live. Their runs have `length` ids from the sorted index `start` on."""
    features, places, weights, first_state, second_state, steps, row_squares, _order, _slots = tables
    feature, row, slot, live, cells, mask, target, weight, moment = rows
    scale, lr, eps, weight_decay, rate1, rate2, log_beta1, log_beta2, seed = settings
    COMPUTE: tl.constexpr = gradient.dtype
    STORED: tl.constexpr = weights.dtype.element_ty
    if OPTIONS.divide:
        gradient /= spread(
            tl.where(live & (field(features, feature, BY_FREQUENCY) != 0), length, 1).to(COMPUTE), TILE
        )
    gradient *= scale
    if OPTIONS.decay:
        gradient += weight_decay * weight

    if OPTIONS.action == SQUARES:
        tl.store(row_squares + start, sum_each_row(gradient * gradient, TILE), live)
    elif OPTIONS.action == STORE:
        tl.store(target, round_nearest(gradient, STORED), mask)
    else:
        if OPTIONS.action == SGD:
            weight -= lr * gradient
        elif OPTIONS.action == ROWWISE_ADAGRAD:
            if row_squares is None:
                squares = sum_each_row(gradient * gradient, TILE)
            else:
                squares = tl.load(row_squares + start, live, 0.0)
            if row_squares is None and OPTIONS.common_dim > 0:
                moment += squares / OPTIONS.common_dim
            else:
                moment += squares / field(features, feature, FULL_DIM).to(COMPUTE)
            # A wide row spans warps, and all must have read the old state before one replaces it.
            tl.debug_barrier()
            tl.store(first_state + place(places, feature, FIRST_STATE) + slot, moment, live)
            weight -= spread(lr / (tl.sqrt(moment) + eps), TILE) * gradient
        else:
            first_at = (
                first_state
                + aligned(spread(place(places, feature, FIRST_STATE), TILE), OPTIONS.align)
                + cells
            )
            first = tl.load(first_at, mask, 0.0)
            if OPTIONS.action == ADAGRAD:
                first += gradient * gradient
                weight -= lr * gradient / (tl.sqrt(first) + eps)
            else:
                second_at = (
                    second_state
                    + aligned(spread(place(places, feature, SECOND_STATE), TILE), OPTIONS.align)
                    + cells
                )
                second = tl.load(second_at, mask, 0.0)
                first += rate1 * (gradient - first)
                second += rate2 * (gradient * gradient - second)
                step = tl.load(steps + place(places, feature, STEP), live, 1).to(COMPUTE)
                correction = tl.sqrt(one_minus_exp(step * log_beta2)) / one_minus_exp(step * log_beta1)
                weight -= spread(lr * correction, TILE) * first / (tl.sqrt(second) + eps)
            tl.debug_barrier()
            tl.store(first_at, first, mask)
            if OPTIONS.action == ADAM:
                tl.store(second_at, second, mask)

        if STORED.primitive_bitwidth == 16:
            noise = uniform_noise(
                spread(seed + field(features, feature, SALT), TILE),
                spread(tl.load(steps + place(places, feature, STEP), live, 0), TILE),
                spread(field(features, feature, FIRST_ROW) + row * field(features, feature, ROW_STEP), TILE),
                spread(field(features, feature, FIRST_COLUMN), TILE) + thread_columns(TILE),
            )
            weight = round_stochastic(weight, noise, STORED)
        tl.store(target, weight, mask)
