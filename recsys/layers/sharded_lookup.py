"""A sharded lookup in autograd. It is one node, so every rank runs the same collectives in the same order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recsys.distributed import partials
from recsys.distributed.dispatch import Dispatch
from recsys.kernels.arguments import Bags, Trace, compute_dtype
from recsys.layers.replicas import average_over_ranks
from recsys.layers.shard_sets import ShardSet, ShardSets
from recsys.ops import passes
from recsys.ops.autograd import dense_gradients, sparse_gradients
from recsys.ops.backends import backend_for
from recsys.ops.gradient import Gradient, Pooled
from recsys.torch_private import will_reach

# Keeps the lookup in the graph of a rank that has no gradient of its own to compute, but others' to serve.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class Call(NamedTuple):
    dispatch: Dispatch
    sets: ShardSets
    bags: Sequence[Bags]  # of the owned, column and replicated sets
    weights: Sequence[Tensor]
    output_dtype: torch.dtype
    fused: Sequence[int]  # tables whose gradient is recorded
    returned: Sequence[int]  # tables whose gradient goes to autograd
    sparse: bool
    stand_in: Tensor | None


def lookup(call: Call, per_sample_weights: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (call.fused or call.returned or call.dispatch.weights_need_gradient):
        returned = [call.weights[table] for table in call.returned]
        return _ShardedLookup.apply(_ANCHOR, per_sample_weights, call, *returned)
    with torch.no_grad():
        return _forward(call, traced=False)[0]


def _forward(call: Call, *, traced: bool) -> tuple[Tensor, list[Pooled], Tensor | None]:
    routes, dtype = call.dispatch.routes, compute_dtype(call.weights[0].dtype)
    results = []
    for shards, bags in zip(call.sets, call.bags, strict=False):
        if shards is None:
            results.append(Pooled(bags.ids.new_empty((bags.batch_size, 0), dtype=dtype), None, None, None))
        else:
            weights = [call.weights[table] for table in shards.members]
            needs_winners = routes.has_maxima and shards is call.sets.owned
            results.append(passes.pool(shards.lookup, weights, bags, dtype, traced=traced or needs_winners))
    owned, column, local = results
    output, winning_ranks = partials.combine(
        call.dispatch,
        owned.output if call.sets.column is None else torch.cat([owned.output, column.output], 1),
        owned.winners if routes.has_maxima else None,
        local.output,
    )
    return output.to(call.output_dtype), results, winning_ranks


class _ShardedLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, per_sample_weights: Tensor | None, call: Call, *_: Tensor
    ) -> Tensor:
        output, results, winning_ranks = _forward(call, traced=True)
        ctx.call = call._replace(bags=())
        saved = [
            tensor
            for result in results
            for tensor in (*(result.trace or (None, None, None)), result.counts, result.winners)
        ]
        # Saved only so that autograd notices a change to the rows that the weights' gradient is made of.
        guarded = call.weights if call.dispatch.weights_need_gradient else ()
        ctx.save_for_backward(winning_ranks, *saved, *guarded)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        dispatch, dtype = call.dispatch, compute_dtype(call.weights[0].dtype)
        winning_ranks, *saved = ctx.saved_tensors
        served, local = partials.distribute(dispatch, output_gradient.to(dtype), winning_ranks)
        cut = 0 if call.sets.owned is None else call.sets.owned.lookup.output_dim
        # `autograd.grad` of some other input also comes through here, and must not touch the tables.
        fused = call.fused if will_reach(ctx.next_functions[0][0]) else ()

        per_id = [served.new_empty(0)] * 3
        returned: dict[int, Tensor] = {}
        for at, (shards, part) in enumerate(
            zip(call.sets, (served[:, :cut], served[:, cut:], local), strict=False)
        ):
            if shards is None:
                continue
            keys, bags, scales, counts, winners = saved[5 * at : 5 * at + 5]
            gradient = Gradient(shards.lookup, Trace(keys, bags, scales), part, winners)
            if dispatch.weights_need_gradient:
                weights = [call.weights[table] for table in shards.members]
                per_id[at] = backend_for(keys.device).per_sample_gradient(gradient, weights, counts)
            returned |= _hand_over(call, shards, gradient, fused)
        per_sample = dispatch.return_per_id(*per_id) if dispatch.weights_need_gradient else None
        for table in set(call.returned) - returned.keys():
            absent = torch.zeros_like(call.weights[table])
            returned[table] = absent.to_sparse(1) if call.sparse else absent
        return None, per_sample if ctx.needs_input_grad[1] else None, None, *map(returned.get, call.returned)


def _hand_over(call: Call, shards: ShardSet, gradient: Gradient, fused: Sequence[int]) -> dict[int, Tensor]:
    """Average a set's gradient over ranks, record it for fused tables, and form it for the others."""
    recorded, formed = (
        [index for index, table in enumerate(shards.members) if table in wanted]
        for wanted in (set(fused), set(call.returned))
    )
    if not (recorded or formed):
        return {}
    ranks, tables = call.dispatch.ranks, shards.tables
    if tables.replicated:
        gradient = average_over_ranks(ranks, gradient, sorted(recorded + formed), tables.layout)
    else:
        # Not in place: all sets' gradients are views of one buffer, and a record notices any write to it.
        gradient.output_gradient = gradient.output_gradient / ranks.size
    if recorded:
        assert call.stand_in is not None
        tables.pending.add(gradient, recorded, call.stand_in)
    if not formed:
        return {}
    form = sparse_gradients if call.sparse else dense_gradients
    results = form(tables.layout, gradient, formed, call.weights[0].dtype)
    return {shards.members[index]: result for index, result in zip(formed, results, strict=True)}
