"""Looking up tables that are whole in this process. `sharded/tables.py` does the same over ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from recsys.distributed.ddp import refuse_unaveraged_tables
from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import Bags
from recsys.layers.base import STAND_IN, TableLayer, TableSet
from recsys.layers.id_mapper import MappedCall
from recsys.layers.inputs import bags_from_batch
from recsys.ops.backends import is_on_kernels
from recsys.ops.embedding import autograd, custom_ops, passes
from recsys.ops.embedding.torch_pooling import check_bags, checked_offsets
from recsys.ops.faults import raise_reported
from recsys.ops.id_map.rows import Ids, checked_bags
from recsys.ops.layout import Layout, Table
from recsys.torch_private import outside_the_graph


class LocalTables(TableSet):
    """All of a layer's tables, in one set. The layer has the weights, and passes itself to each method."""

    called_with: Sequence[int] = ()  # the ids of the last call's weights

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, range(len(layout.tables)))

    @property
    def sets(self) -> list[Self]:
        return [self]

    @property
    def blocks(self) -> Sequence[Table]:
        """What this process holds of each table."""
        return self.layout.tables

    def lookup(self, layer: Any, batch: JaggedBatch) -> Tensor:
        bags, weights = layer._bags(batch), layer._weights()
        return self.pool(layer, weights, bags, layer.output_dtype or weights[0].dtype)

    def pool(
        self, layer: TableLayer, weights: Sequence[Tensor], bags: Bags, output_dtype: torch.dtype
    ) -> Tensor:
        if not torch.compiler.is_compiling():
            return self._pool_eagerly(layer, weights, bags, output_dtype)
        if torch.is_grad_enabled() and (layer.sparse or STAND_IN in layer._parameters):
            # A compiled backward would reuse the memory of a recorded gradient before step() reads it.
            return outside_the_graph(self._pool_eagerly, layer, weights, bags, output_dtype)
        return custom_ops.lookup(self.layout, weights, bags, output_dtype)

    def _pool_eagerly(
        self,
        layer: TableLayer,
        weights: Sequence[Tensor],
        bags: Bags,
        output_dtype: torch.dtype,
        slots: Tensor | None = None,
    ) -> Tensor:
        fused, returned = layer._trained(weights)
        if self.cache is not None:
            weights = list(map(self.cache.resident, weights))
        weighs = bags.per_sample_weights is not None and bags.per_sample_weights.requires_grad
        if not (fused or returned or (weighs and torch.is_grad_enabled())):
            return passes.pool(self.layout, weights, bags, output_dtype, traced=False, slots=slots).output
        if fused:
            refuse_unaveraged_tables()
        self.pending.drop_lapsed()
        record = partial(self.pending.add, fused, layer._stand_in()) if fused else None
        plan = autograd.GradientPlan(returned, layer.sparse, record)
        return autograd.lookup(self.layout, weights, bags, output_dtype, plan, slots)

    def lookup_mapped(self, layer: Any, batch: JaggedBatch, call: MappedCall) -> Tensor:
        bags, slots = checked_bags(self.layout, layer._bags(batch)), None
        device = bags.ids.device
        raise_reported(device)
        if bags.ids.is_cpu and bags.batch_size:
            checked_offsets(self.layout, bags)
        if call.raw is not None:
            # Bad input must be found before it evicts an id: by a kernel, or else here.
            must_check, by_kernel = call.frozen is not None and bags.batch_size > 0, is_on_kernels(device)
            if must_check and not by_kernel:
                check_bags(self.layout, bags, unchecked=call.raw.tables)
            ids = call.raw.hash_map.ids_of(bags_from_batch(batch, layer.features))
            rows = call.rows(ids, call.open_calls(), unchecked=bags if must_check and by_kernel else None)
            bags = bags._replace(ids=rows)
        if self.cache is not None:
            slots = call.slots(self, self.cache.hash_map.ids_of(bags), self._inputs(batch))
            if bags.ids.is_cpu:
                raise_reported(device)
            call.commit()
        return self._pool_eagerly(
            layer, call.weights, bags, layer.output_dtype or call.weights[0].dtype, slots
        )

    def prefetch(self, layer: Any, batch: JaggedBatch) -> None:
        if (cache := self.cache) is None:
            return
        bags_from_batch(batch, layer.features)
        if cache.is_ahead:
            # The call that comes first would have to wait for these rows too.
            cache.deferred = batch
            return

        def make_ids() -> Ids:
            return cache.hash_map.ids_of(checked_bags(self.layout, layer._bags(layer.rows_of(batch))))

        layer._mapper.prefetch(self, layer._weights(), make_ids, self._inputs(batch))

    def prefetch_deferred(self, layer: Any, batch: JaggedBatch) -> None:
        """Start the prefetch that had to wait for the call with `batch`."""
        if self.cache is not None and (deferred := self.cache.deferred) is not None:
            self.cache.deferred = None
            if deferred.values is not batch.values:
                self.prefetch(layer, deferred)

    def _inputs(self, batch: JaggedBatch) -> Sequence[Tensor]:
        """The tensors that settle a batch's rows. None do for raw ids, whose rows change."""
        return () if self.raw_tables else (batch.values, batch.offsets)
