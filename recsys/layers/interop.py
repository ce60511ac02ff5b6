"""Making torch's own clipping and `zero_grad` right for our tables, and refusing what cannot be.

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

from recsys.layers.base import find_holdings, is_fused
from recsys.layers.clipping import clip_grad_norm_
from recsys.layers.staged import StagedTables
from recsys.ops.embedding.pending import sparing_records
from recsys.torch_private import constant_when_compiled, never_compiled, reroute

Parameters = Tensor | Iterable[Tensor]


@cache
def adapt_torch() -> None:
    """Calls that involve no such table behave as before."""
    reroute(utils.clip_grad_norm_, _clipping_tables_too)
    reroute(utils.clip_grad_value_, _refusing_fused_tables)
    reroute(utils.clip_grads_with_norm_, _refusing_fused_tables)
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
            raw = layer._raw if isinstance(layer, StagedTables) else None
            if raw and any(layer._parameters[name].requires_grad for name in raw.tables):  # type: ignore[union-attr]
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


def _listed(parameters: Parameters) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


@constant_when_compiled
def _has_fused(*parameters: Tensor) -> bool:
    return any(is_fused(parameter) and parameter.requires_grad for parameter in parameters)


@constant_when_compiled
def _has_shards(*parameters: Tensor) -> bool:
    return any(holding.tables.ranks is not None for holding in find_holdings(parameters))
