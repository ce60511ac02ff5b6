"""Clipping by the global norm of dense, sparse and recorded gradients together."""

from collections.abc import Iterable

import torch
from torch import Tensor

from recsys.distributed.ranks import Ranks
from recsys.kernels.common.arguments import compute_dtype
from recsys.layers.fusion import TableSubset, find_tables, pending_records
from recsys.ops.backends import backend_for
from recsys.ops.embedding.pending import Record
from recsys.torch_private import as_plain_tensors, multiply_each_, outside_the_graph


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of parameters, tables under a fused optimizer included.

    Returns the norm before clipping, without a host sync. `max_norm=float("inf")` only measures it.
    With sharded tables every rank must call it, and all get the norm over all shards.
    """
    if float(norm_type) != 2:
        raise ValueError(f"only the 2-norm is supported for tables, got norm_type={norm_type}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with torch.set_grad_enabled(False):
        return _clip(parameters, max_norm, error_if_nonfinite)


def _clip(parameters: list[Tensor], max_norm: float, error_if_nonfinite: bool) -> Tensor:
    # Not in the caller, which Dynamo passes over when it is given a generator.
    if torch.compiler.is_compiling():
        return outside_the_graph(_clip, parameters, max_norm, error_if_nonfinite)
    with as_plain_tensors():
        return _clip_eagerly(parameters, max_norm, error_if_nonfinite)


def _clip_eagerly(parameters: list[Tensor], max_norm: float, error_if_nonfinite: bool) -> Tensor:
    subsets = find_tables(parameters)
    records = pending_records(subsets)
    # Gradients by the ranks that they are split over. Under None are those that each rank has in full.
    parts: dict[Ranks | None, list[Tensor]] = {None: [], **{_split_over(subset): [] for subset in subsets}}
    splits = {
        id(weight): ranks
        for subset in subsets
        if (ranks := _split_over(subset))
        for weight in subset.weights.values()
    }
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            parts[splits.get(id(parameter))].append(parameter.grad.values())
        elif parameter.grad is not None and parameter.numel():
            parts[splits.get(id(parameter))].append(parameter.grad)
    gradients = [gradient for part in parts.values() for gradient in part]

    norms = []
    for ranks, part in parts.items():
        local = _norms(part, [pair for pair in records if _split_over(pair[0]) is ranks])
        if ranks is None:
            norms += local
        else:
            subset = next(subset for subset in subsets if _split_over(subset) is ranks)
            zero = torch.zeros((), dtype=compute_dtype(subset.first.dtype), device=subset.device)
            norms.append(ranks.sum_(torch.stack([zero, *local]).square().sum()).sqrt())
    if not norms:
        return torch.zeros((), device=parameters[0].device if parameters else None)
    total = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradient norm is {float(total)}, so it cannot be clipped")
    if max_norm == float("inf"):
        return total

    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for device in {gradient.device for gradient in gradients}:
        multiply_each_([gradient for gradient in gradients if gradient.device == device], factor.to(device))
    for subset, record in records:
        moved = factor.to(subset.device)
        record.factor = moved if record.factor is None else record.factor * moved
    return total


def _split_over(subset: TableSubset) -> Ranks | None:
    return None if subset.tables.sharding == "replicated" else subset.tables.ranks


def _norms(gradients: list[Tensor], records: list[tuple[TableSubset, Record]]) -> list[Tensor]:
    """Scalars whose norm is that of all these gradients."""
    # In 16 bits a norm would be coarse, and could overflow.
    norms = [gradient.norm(dtype=torch.float32) for gradient in gradients if gradient.element_size() == 2]
    wide = [gradient for gradient in gradients if gradient.element_size() != 2]
    if wide:
        norms.append(torch.nn.utils.get_total_norm(wide))
    for subset, record in records:
        weights = subset.resident(sorted(record.tables))
        squares = backend_for(subset.device).row_squares(record.gradient, weights, record.factor)
        norms.append(squares.sum().sqrt())
    return norms
