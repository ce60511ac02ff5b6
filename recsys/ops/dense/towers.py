"""The blocks of a tower on fused kernels, for training: an MLP with any cross layers, and DLRM's interaction.

They compute with `copies` of the weights, which have the activations' type and zeros up to a `padded` shape,
and give the weights themselves fp32 gradients. Each pass is one op, which a compiled graph holds as it is.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op, infer_schema

from recsys.ops.backends import dense_kernels, is_on_kernels

Tensors = list[Tensor]
# By the address of a weight. Not a context variable, which autograd's thread would not see.
gradient_hooks: dict[int, Callable[[Tensor], object]] = {}


@contextmanager
def hooked(weights: Iterable[Tensor], hook: Callable[[Tensor], object]) -> Iterator[set[Tensor]]:
    """Have `hook` change each fused weight's gradient in place, beside the rest of its backward pass.

    Yields the set of those that it has been called for.
    """

    def call(weight: Tensor, gradient: Tensor) -> None:
        done.add(weight)
        hook(gradient)

    done: set[Tensor] = set()
    hooks = {weight.data_ptr(): partial(call, weight) for weight in weights}
    gradient_hooks.update(hooks)
    try:
        yield done
    finally:
        for address in hooks:
            del gradient_hooks[address]


def padded(width: int) -> int:
    return -(-width // 16) * 16


def can_fuse(weight: Tensor) -> bool:
    return weight.is_cuda and weight.dtype == torch.float32 and is_on_kernels(weight.device)


def _op(allocate: Callable[..., list[Tensor]], **options: Any) -> Any:
    """The op that runs the function of this name in `triton.py`. `allocate` describes its results."""
    name = allocate.__name__.removeprefix("_")

    def run(*arguments: Any) -> Any:
        return dense_kernels().run(name, *arguments, **options)

    op = custom_op(f"recsys::{name}", run, mutates_args=(), schema=infer_schema(allocate, mutates_args=()))
    op.register_fake(allocate)

    def call(*arguments: Any) -> Any:
        # An op's first call would import Dynamo.
        return op(*arguments) if torch.compiler.is_compiling() else run(*arguments)

    return call


@_op
def _layers(
    input: Tensor, copies: Tensors, biases: Tensors, keys: Tensors, dropout: float, crossing: int
) -> Tensors:
    """The output of each cross layer, then the result of each weight."""
    widths = [input.shape[1]] * crossing + [copy.shape[0] for copy in copies]
    return [input.new_empty(input.shape[0], width) for width in widths]


@partial(_op, hooks=gradient_hooks)
def _layers_backward(
    gradient: Tensor,
    values: Tensors,
    copies: Tensors,
    weights: Tensors,
    widths: list[int],
    dropout: float,
    to_input: bool,
) -> Tensors:
    """The gradients of the input, of all biases in a row, and of each weight.

    `values` are the input and all that `_layers` gave, and `widths` the padded ones of the biases.
    """
    of_input = values[0].new_empty(values[0].shape if to_input else 0)
    return [of_input, weights[0].new_empty(sum(widths)), *map(torch.empty_like, weights)]


@_op
def _interact(bottom: Tensor, pooled: Tensor, kept: int, width: int) -> Tensors:
    return [bottom.new_empty(bottom.shape[0], width)]


@_op
def _interact_backward(gradient: Tensor, bottom: Tensor, pooled: Tensor, kept: int) -> Tensors:
    return [torch.empty_like(bottom), torch.empty_like(pooled)]


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, settings: tuple[Any, ...], *parameters: Tensor) -> Tensor:
        copies, keys, ctx.dropout, crossing, ctx.to_input = settings
        weights, biases = parameters[: len(copies)], list(parameters[len(copies) :])
        results = _layers(input, copies, biases, keys, ctx.dropout, crossing)
        ctx.save_for_backward(*copies, *weights, input, *results)
        ctx.count, ctx.widths = len(copies), [bias.shape[0] for bias in biases]
        return results[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, widths = list(ctx.saved_tensors), ctx.count, [padded(width) for width in ctx.widths]
        values, copies, weights = saved[2 * count :], saved[:count], saved[count : 2 * count]
        of_input, sums, *of_weights = _layers_backward(
            gradient.contiguous(), values, copies, weights, widths, ctx.dropout, ctx.to_input
        )
        of_biases = [part[:width] for part, width in zip(sums.split(widths), ctx.widths, strict=True)]
        return of_input if ctx.to_input else None, None, *of_weights, *of_biases


def layers(
    input: Tensor,
    parameters: Sequence[Tensor],
    copies: Sequence[Tensor],
    keys: Sequence[Tensor],
    dropout: float,
    crossing: int,
) -> Tensor:
    """`crossing` cross layers, of one or of two weights each, and then an MLP. `input` may be padded.

    `keys` are those of each `KeyedDropout` in the MLP, unless `dropout` is 0.
    """
    weights, biases = ([parameter for parameter in parameters if parameter.dim() == dims] for dims in (2, 1))
    input, spare = input.to(copies[0].dtype), copies[0].shape[1] - input.shape[1]
    input = (F.pad(input, (0, spare)) if spare else input).contiguous()
    settings = (list(copies), list(keys), dropout, crossing, input.requires_grad)
    output = _Layers.apply(input, settings, *weights, *biases)
    return output if output.shape[1] == biases[-1].shape[0] else output[:, : biases[-1].shape[0]]


class _Interaction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bottom: Tensor, pooled: Tensor, kept: int, width: int) -> Tensor:
        ctx.save_for_backward(bottom, pooled)
        ctx.kept = kept
        return _interact(bottom, pooled, kept, width)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_interact_backward(gradient.contiguous(), *ctx.saved_tensors, ctx.kept), None, None


def interact(bottom: Tensor, pooled: Tensor, kept: int, next_copy: Tensor) -> Tensor:
    """The first `kept` vectors and the dot products of all pairs, as the layer of `next_copy` takes them."""
    bottom, pooled = (vectors.to(next_copy.dtype).contiguous() for vectors in (bottom, pooled))
    return _Interaction.apply(bottom, pooled, kept, next_copy.shape[1])
