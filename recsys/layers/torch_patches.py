"""Making torch's clipping, `zero_grad` and `backward` right for our tables, and refusing what cannot be.

They go by `.grad`, which a fused table lacks and which a shard has only in part, and they offer no hook.
Frameworks call them on the user's behalf. So they are wrapped, once the process has such a table.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import utils
from torch.optim.swa_utils import AveragedModel

from recsys.layers.base import is_fused
from recsys.layers.base_collection import BaseCollection
from recsys.layers.clipping import clip_grad_norm_
from recsys.layers.fusion import find_tables
from recsys.ops.embedding.pending import sparing_records
from recsys.torch_private import check_backward_inputs, constant_when_compiled, never_compiled, reroute

Parameters = Tensor | Iterable[Tensor]


@cache
def patch_torch() -> None:
    """Calls that involve no such table behave as before."""
    reroute(utils.clip_grad_norm_, _clipping_tables_too)
    reroute(utils.clip_grad_value_, _refusing_fused_tables)
    reroute(utils.clip_grads_with_norm_, _refusing_fused_tables)
    check_backward_inputs(_refuse_fused_inputs)
    zero_grad = torch.optim.Optimizer.zero_grad

    # An optimizer that was given `model.parameters()` holds the stand-in, but not the tables' gradients.
    @never_compiled
    @wraps(zero_grad)
    def sparing_zero_grad(*arguments: Any, **options: Any) -> None:
        sparing_records(zero_grad, *arguments, **options)

    torch.optim.Optimizer.zero_grad = sparing_zero_grad  # type: ignore[method-assign]


@cache
def refuse_averaging_raw_ids() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, AveragedModel) and child is not None:
        for layer in child.modules():
            if isinstance(layer, BaseCollection) and any(
                spec.raw_ids and weight.requires_grad
                for spec, weight in zip(layer.specs, layer._weights(), strict=True)
            ):
                raise ValueError(
                    "AveragedModel cannot follow a table with raw ids, whose rows pass from id to id; "
                    "average the rest of the model, or freeze the table first"
                )


def _clipping_tables_too(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def clip(
        parameters: Parameters,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        listed = _listed(parameters)
        if _has_fused(*listed) or _has_shards(*listed):
            return clip_grad_norm_(listed, max_norm, norm_type, error_if_nonfinite)
        # torch warns of a generator that was empty.
        return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, *rest, **options)

    return clip


def _refusing_fused_tables(original: Callable[..., None]) -> Callable[..., None]:
    def clip(parameters: Parameters, *arguments: Any, **options: Any) -> None:
        listed = _listed(parameters)
        if _has_fused(*listed):
            raise RuntimeError(
                f"{original.__name__.strip('_')}_ cannot clip tables under an optimizer from recsys.optim; "
                'use clip_grad_norm_ (in Lightning, gradient_clip_algorithm="norm"), or leave the tables out'
            )
        original(listed, *arguments, **options)

    return clip


def _refuse_fused_inputs(inputs: Iterable[Any]) -> None:
    if any(map(is_fused, inputs)):
        raise RuntimeError(
            "backward(inputs=...) cannot reach a table under an optimizer from recsys.optim, which would not "
            "be trained; call backward() with no inputs, and freeze what is to get no gradient"
        )


def _listed(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


@constant_when_compiled
def _has_fused(*parameters: Tensor) -> bool:
    return any(is_fused(parameter) and parameter.requires_grad for parameter in parameters)


@constant_when_compiled
def _has_shards(*parameters: Tensor) -> bool:
    return any(subset.tables.ranks is not None for subset in find_tables(parameters))
