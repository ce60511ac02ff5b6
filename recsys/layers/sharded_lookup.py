"""A sharded lookup in autograd. It is one node, so every rank runs the same collectives in the same order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from recsys.layers.courier import Courier
from recsys.layers.lanes import Lane, Parcel, Types
from recsys.layers.replicas import average_over_ranks
from recsys.ops.backends import backend_for
from recsys.ops.embedding.autograd import dense_gradients, sparse_gradients
from recsys.ops.embedding.gradient import Gradient
from recsys.torch_private import will_reach

# Keeps the lookup in the graph of a rank that has no gradient of its own to compute, but others' to serve.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class Call(NamedTuple):
    courier: Courier
    parcel: Parcel
    weights: Sequence[Tensor]
    types: Types
    fused: set[int]  # tables whose gradient is recorded
    returned: Sequence[int]  # tables whose gradient goes to autograd
    sparse: bool
    stand_in: Tensor | None

    @property
    def weights_need_gradient(self) -> bool:
        return self.parcel.weighted == 2


def lookup(call: Call, per_sample_weights: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (call.fused or call.returned or call.weights_need_gradient):
        returned = [call.weights[table] for table in call.returned]
        function = _ShardedLookup if returned or call.weights_need_gradient else _RecordedLookup
        return function.apply(_ANCHOR, per_sample_weights, call, *returned)
    with torch.no_grad():
        return _forward(call, per_sample_weights, traced=False)[0]


def _forward(call: Call, per_sample_weights: Tensor | None, *, traced: bool) -> tuple[Tensor, list[Any]]:
    parcel, routes, lanes = call.parcel, call.courier.routes, call.courier.lanes
    scales = output = None
    if parcel.weighted:
        # Each weight travels in the place that its id had in the message.
        if per_sample_weights is None:
            scales = torch.ones_like(parcel.sent.words, dtype=call.types.sums)
        else:
            scales = F.pad(per_sample_weights.to(call.types.sums), (0, 1))[parcel.sent.origins]
        scales = call.courier.ranks.exchange(scales, *parcel.capacities.sizes)
    if not routes.is_output(lanes[0].kind):
        output = parcel.sources.new_empty(
            (parcel.bags.batch_size, routes.output_dim), dtype=call.types.output
        )
    saved = []
    for lane in lanes:
        weights = [call.weights[table] for table in lane.members]
        output, own = lane.forward(parcel, weights, scales, call.types, output, traced)
        saved.append(own)
    assert output is not None
    return output, saved


class _ShardedLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, per_sample_weights: Tensor | None, call: Call, *_: Tensor
    ) -> Tensor:
        output, ctx.saved = _forward(call, per_sample_weights, traced=True)
        ctx.call = call
        # Saved only so that autograd notices a change to the rows that the weights' gradient is made of.
        if call.weights_need_gradient:
            ctx.save_for_backward(*call.weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        parcel, all_weights, output_gradient = call.parcel, ctx.saved_tensors, output_gradient.contiguous()
        # `autograd.grad` of some other input also comes through here, and must not touch the tables.
        fused = call.fused if will_reach(ctx.next_functions[0][0]) else set()
        per_word = None
        if call.weights_need_gradient:
            per_word = torch.zeros_like(parcel.received.words, dtype=call.types.sums)
        returned: dict[int, Tensor] = {}
        for lane, saved in zip(call.courier.lanes, ctx.saved, strict=True):
            if (served := lane.backward(parcel, saved, output_gradient, call.types)) is None:
                continue
            gradient, counts = served
            if per_word is not None:
                weights = [all_weights[table] for table in lane.members]
                per_id = backend_for(per_word.device).per_sample_gradient(gradient, weights, counts)
                per_word[parcel.origins[lane.kind][: len(per_id)]] = per_id
            returned |= _hand_over(call, lane, gradient, fused)
        per_sample = None if per_word is None else _return_to_weights(call, per_word)
        for table in set(call.returned) - returned.keys():
            absent = torch.zeros_like(call.weights[table])
            returned[table] = absent.to_sparse(1) if call.sparse else absent
        return None, per_sample if ctx.needs_input_grad[1] else None, None, *map(returned.get, call.returned)


class _RecordedLookup(_ShardedLookup):
    """Returns no gradient, which spares autograd's thread most of its Python."""

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, ...]:
        call: Call = ctx.call
        if output_gradient.requires_grad:
            output_gradient = output_gradient.detach()
        output_gradient, is_wanted = output_gradient.contiguous(), will_reach(ctx.next_functions[0][0])
        for lane, saved in zip(call.courier.lanes, ctx.saved, strict=True):
            served = lane.backward(call.parcel, saved, output_gradient, call.types)
            if served is not None and is_wanted:
                _hand_over(call, lane, served[0], call.fused)
        return None, None, None


def _return_to_weights(call: Call, per_word: Tensor) -> Tensor | None:
    """A number for each word that arrived, summed into one for each of this rank's per-sample weights."""
    (sent, received), origins = call.parcel.capacities.sizes, call.parcel.sent.origins
    per_word = call.courier.ranks.exchange(per_word, received, sent)
    if origins is None:
        return None
    assert call.parcel.bags.per_sample_weights is not None
    sums = per_word.new_zeros(len(call.parcel.bags.per_sample_weights) + 1)
    # Rank by rank, so that the column shards of an id are added in a fixed order.
    for positions, part in zip(origins.split(sent), per_word.split(sent), strict=True):
        sums.index_add_(0, positions, part)
    return sums[:-1]


def _hand_over(call: Call, lane: Lane, gradient: Gradient, fused: set[int]) -> dict[int, Tensor]:
    """Average a lane's gradient over ranks, record it for fused tables, and form it for the others."""
    recorded, formed = (
        [index for index, table in enumerate(lane.members) if table in wanted] if wanted else []
        for wanted in (fused, set(call.returned))
    )
    if not (recorded or formed):
        return {}
    ranks, tables, share = lane.ranks, lane.tables, None
    if tables.replicated:
        gradient = average_over_ranks(ranks, gradient, tables.layout)
    elif ranks.size > 1:
        share = gradient.output_gradient.new_full((), 1 / ranks.size, dtype=call.types.sums)
    if recorded:
        assert call.stand_in is not None
        tables.pending.add(gradient, recorded, call.stand_in, share)
    if not formed:
        return {}
    if share is not None:
        keys, _, scales = gradient.trace
        scales = share.expand(len(keys)).contiguous() if scales is None else scales * share
        gradient = replace(gradient, trace=gradient.trace._replace(scales=scales))
    form = sparse_gradients if call.sparse else dense_gradients
    results = form(tables.layout, gradient, formed, call.weights[0].dtype)
    return {lane.members[index]: result for index, result in zip(formed, results, strict=True)}
