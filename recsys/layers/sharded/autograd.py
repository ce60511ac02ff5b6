"""A sharded lookup in autograd. It is one node, so every rank runs the same collectives in the same order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.layers.sharded.exchanges import Dtypes, Exchange, RoutedIds
from recsys.layers.sharded.replicas import average_over_ranks
from recsys.layers.sharded.router import IdRouter
from recsys.ops.backends import backend_for
from recsys.ops.embedding.autograd import ANCHOR, differentiable_once, table_gradients
from recsys.ops.embedding.gradient import Gradient
from recsys.torch_private import will_reach


class Call(NamedTuple):
    router: IdRouter
    routed: RoutedIds
    weights: Sequence[Tensor]
    dtypes: Dtypes
    fused: frozenset[int]  # tables whose gradient is recorded
    returned: Sequence[int]  # tables whose gradient goes to autograd
    sparse: bool
    stand_in: Tensor | None

    @property
    def weights_need_gradient(self) -> bool:
        return self.routed.weighted == 2


def lookup(call: Call, per_sample_weights: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and (call.fused or call.returned or call.weights_need_gradient):
        returned = [call.weights[table] for table in call.returned]
        # The anchor also keeps it in the graph of a rank that has only others' gradients to serve.
        return _ShardedLookup.apply(ANCHOR, per_sample_weights, call, *returned)
    with torch.no_grad():
        return _forward(call, per_sample_weights, traced=False)[0]


def _forward(call: Call, per_sample_weights: Tensor | None, *, traced: bool) -> tuple[Tensor, list[Any]]:
    routed, routes, exchanges = call.routed, call.router.routes, call.router.exchanges
    scales = output = None
    if routed.weighted:
        # Each weight travels in the place that its id had in the message.
        if per_sample_weights is None:
            scales = torch.ones_like(routed.sent.words, dtype=call.dtypes.sums)
        else:
            scales = F.pad(per_sample_weights.to(call.dtypes.sums), (0, 1))[routed.sent.origins]
        scales = call.router.ranks.all_to_all(scales, *routed.capacities.sizes)
    if not routes.is_output(exchanges[0].kind):
        output = routed.sources.new_empty(
            (routed.bags.batch_size, routes.output_dim), dtype=call.dtypes.output
        )
    saved = []
    for exchange in exchanges:
        weights = exchange.tables.select(call.weights)
        output, for_backward = exchange.forward(routed, weights, scales, call.dtypes, output, traced)
        saved.append(for_backward)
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
    @differentiable_once
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        routed, all_weights, output_gradient = call.routed, ctx.saved_tensors, output_gradient.contiguous()
        # `autograd.grad` of some other input also comes through here, and must not touch the tables.
        fused = call.fused if will_reach(ctx.next_functions[0][0]) else frozenset()
        per_word = None
        if call.weights_need_gradient:
            per_word = torch.zeros_like(routed.received.words, dtype=call.dtypes.sums)
        returned: dict[int, Tensor] = {}
        for exchange, saved in zip(call.router.exchanges, ctx.saved, strict=True):
            if (served := exchange.backward(routed, saved, output_gradient, call.dtypes)) is None:
                continue
            gradient, counts = served
            if per_word is not None:
                weights = exchange.tables.select(all_weights)
                per_id = backend_for(per_word.device).per_sample_gradient(gradient, weights, counts)
                per_word[routed.origins[exchange.kind][: len(per_id)]] = per_id
            returned |= _record_or_form(call, exchange, gradient, fused)
        per_sample = None if per_word is None else _return_to_weights(call, per_word)
        for table in set(call.returned) - returned.keys():
            absent = torch.zeros_like(call.weights[table])
            returned[table] = absent.to_sparse(1) if call.sparse else absent
        return None, per_sample if ctx.needs_input_grad[1] else None, None, *map(returned.get, call.returned)


def _return_to_weights(call: Call, per_word: Tensor) -> Tensor | None:
    """A number for each word that arrived, summed into one for each of this rank's per-sample weights."""
    (sent, received), origins = call.routed.capacities.sizes, call.routed.sent.origins
    per_word = call.router.ranks.all_to_all(per_word, received, sent)
    if origins is None:
        return None
    assert call.routed.bags.per_sample_weights is not None
    sums = per_word.new_zeros(len(call.routed.bags.per_sample_weights) + 1)
    # Rank by rank, so that the column shards of an id are added in a fixed order.
    for positions, part in zip(origins.split(sent), per_word.split(sent), strict=True):
        sums.index_add_(0, positions, part)
    return sums[:-1]


def _record_or_form(
    call: Call, exchange: Exchange, gradient: Gradient, fused: frozenset[int]
) -> dict[int, Tensor]:
    """Average an exchange's gradient over ranks, record it for fused tables, and form it for the others."""
    recorded, formed = exchange.indices_of(fused), exchange.indices_of(call.returned)
    if not (recorded or formed):
        return {}
    ranks, tables, share = exchange.ranks, exchange.tables, None
    if tables.sharding == "replicated":
        gradient = average_over_ranks(ranks, gradient, tables.layout)
    elif ranks.size > 1:
        share = gradient.output_gradient.new_full((), 1 / ranks.size, dtype=call.dtypes.sums)
    if recorded:
        assert call.stand_in is not None
        tables.pending.add(recorded, call.stand_in, gradient, share)
    if not formed:
        return {}
    if share is not None:
        keys, _, scales = gradient.trace
        scales = share.expand(len(keys)).contiguous() if scales is None else scales * share
        gradient = replace(gradient, trace=gradient.trace._replace(scales=scales))
    results = table_gradients(tables.layout, gradient, formed, call.weights[0].dtype, call.sparse)
    return {exchange.members[index]: result for index, result in zip(formed, results, strict=True)}
