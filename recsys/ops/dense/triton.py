"""The dense layers on our Triton kernels. No later launch needs a weight's gradient, so those run beside."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.common import tiles
from recsys.kernels.common.launch import on_device
from recsys.kernels.dense import adamw as optimizer
from recsys.kernels.dense import interaction
from recsys.kernels.dense.attention import backward as attend_backward
from recsys.kernels.dense.attention import forward as attend
from recsys.kernels.dense.products import (
    cross_backward_kernel,
    cross_input_kernel,
    cross_kernel,
    linear_backward_kernel,
    linear_kernel,
    multiply,
)
from recsys.ops.streams import SideStream

__all__ = ["adamw", "attend", "attend_backward", "run"]

Tensors = list[Tensor]
Hooks = Mapping[int, Callable[[Tensor], object]]  # by the address of a weight


def run(name: str, first: Tensor, *arguments: Any, **options: Any) -> Tensors:
    """Call the function of this name."""
    with on_device(first.device), torch.autocast(first.device.type, enabled=False):
        return globals()[name](first, *arguments, **options)


def _weight_gradient(
    streams: tuple[SideStream, SideStream], hooks: Hooks, gradient: Tensor, input: Tensor, weight: Tensor
) -> Tensor:
    with streams[0].branch(gradient):
        wider: dict[str, Any] = {} if weight.dtype == input.dtype else {"out_dtype": weight.dtype}
        product = torch.mm(gradient.T, input, **wider)
        if product.shape != weight.shape:
            product = torch.empty_like(weight).copy_(product[: weight.shape[0], : weight.shape[1]])
        if (hook := hooks.get(weight.data_ptr())) is not None:
            with streams[1].branch():
                hook(product)
        return product


def layers(
    input: Tensor, copies: Tensors, biases: Tensors, keys: Tensors, dropout: float, crossing: int
) -> Tensors:
    each = 1 + (len(copies) > len(biases))  # weights in a cross layer
    results, crossed, rest = [], [input], iter(copies)
    for layer, bias in enumerate(biases[:crossing]):
        left, previous = crossed[-1], crossed[-1] if layer else None
        if each == 2:
            results.append(left := left @ next(rest).T)
        results.append(torch.empty_like(input))
        crossed.append(torch.empty_like(input))
        multiply(cross_kernel, left, next(rest), (crossed[-1], results[-1], input, previous), bias, len(bias))
    left = crossed[-1]
    for layer, (copy, bias) in enumerate(zip(rest, biases[crossing:], strict=True)):
        results.append(input.new_empty(len(input), len(copy)))
        dropped = (keys[layer] if keys else None, round(dropout * 2**32), 1 / (1 - dropout))
        multiply(linear_kernel, left, copy, (results[-1],), bias, len(bias), *dropped)
        left = results[-1]
    return crossed[1:] + results


def layers_backward(
    left: Tensor,
    values: Tensors,
    copies: Tensors,
    weights: Tensors,
    widths: list[int],
    dropout: float,
    to_input: bool,
    hooks: Hooks,
) -> Tensors:
    """The gradient of a layer's output is `left @ later`, which that layer's own launch multiplies out."""
    crossed, results = values[: -len(copies)], values[-len(copies) :]
    first, crossing, each = values[0], len(crossed) - 1, 1 + (len(copies) > len(widths))
    sums = weights[0].new_empty(-(-len(left) // tiles.product_rows(len(left))), sum(widths))
    parts = [(part, sums.stride(0)) for part in sums.split(widths, 1)]
    of_crossed: Tensors = []
    of_weights, later, scale = [], None, 1 / (1 - dropout)
    with SideStream(left.device) as products, SideStream(left.device, urgent=True) as hooked:
        streams = (products, hooked)
        for at in reversed(range(crossing * each, len(copies))):
            gradient = torch.empty_like(results[at])
            multiply(linear_backward_kernel, left, later, (gradient, results[at]), *parts.pop(), scale)
            input = results[at - 1] if at > crossing * each else crossed[-1]
            of_weights.append(_weight_gradient(streams, hooks, gradient, input, weights[at]))
            left, later = gradient, copies[at]
        for layer in reversed(range(crossing)):
            at, gradients = layer * each, (torch.empty_like(first), torch.empty_like(first))
            matrices = (*gradients, first, of_crossed[0] if of_crossed else None)
            multiply(cross_backward_kernel, left, later, matrices, *parts.pop())
            of_crossed.insert(0, gradients[0])
            left, later = gradients[1], copies[at]
            if each == 2:
                of_weights.append(_weight_gradient(streams, hooks, left, results[at], weights[at + 1]))
                left = left @ copies[at + 1]
            of_weights.append(_weight_gradient(streams, hooks, left, crossed[layer], weights[at]))
        of_biases = sums.sum(0)
        if to_input and crossing:
            of_input, projections = torch.empty_like(first), tuple(results[each - 1 : crossing * each : each])
            multiply(cross_input_kernel, left, later, (of_input,), tuple(of_crossed), projections, len(first))
        else:
            of_input = left @ copies[0] if to_input else left.new_empty(0)
    return [of_input, of_biases, *reversed(of_weights)]


def interact(bottom: Tensor, pooled: Tensor, kept: int, width: int) -> Tensors:
    features = bottom.new_empty(len(bottom), width)
    interaction.interact(interaction.interact_kernel, bottom, pooled, features, kept=kept)
    return [features]


def interact_backward(gradient: Tensor, bottom: Tensor, pooled: Tensor, kept: int) -> Tensors:
    results = [torch.empty_like(bottom), torch.empty_like(pooled)]
    interaction.interact(interaction.interact_backward_kernel, bottom, pooled, gradient, *results, kept=kept)
    return results


def adamw(tensors: Sequence[Any], skip: Tensor, *settings: Any) -> None:
    with on_device(skip.device):
        optimizer.adamw(tensors, skip, *settings)
