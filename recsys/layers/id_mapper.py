"""The one stage from id to row, in front of the kernels of plain and sharded collections alike.

    Identity      In a plain table an id is its row, which the lookup checks as it reads it.
    Raw ids       A hash map gives each id a row. From there on the table is a plain one.
    Host cache    A row also gets a slot, which says only where its values lie on the device. Sums are
                  ordered, and rounding is keyed, by the row, so a cache changes no bit.

A sharded layer routes the rows to their shards between the second case and the third.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from recsys.kernels.common.arguments import Bags
from recsys.layers.base import TableSet, is_fused
from recsys.ops.embedding.passes import check_weights
from recsys.ops.faults import raise_reported
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.host_memory import caches
from recsys.ops.id_map.raw_ids import RawIds
from recsys.ops.id_map.rows import Claims, Found, Ids, MovePlans
from recsys.ops.layout import Layout
from recsys.tables import TableSpec
from recsys.torch_private import as_plain_tensors, in_backward, nodes_in_forward

Weights = Sequence[Tensor]  # all of a layer's, which may replace them at any time


class IdMapper:
    """The hash maps and caches of one collection. `layout` is that of its whole tables.

    Args:
        sets: What this process holds of the tables. A collection that is never trained has none.
    """

    def __init__(
        self, specs: Sequence[TableSpec], layout: Layout, sets: Sequence[TableSet], device: torch.device
    ) -> None:
        self.specs, self.sets = specs, sets
        self.has_caches = any(spec.cache_rows for spec in specs)  # on any rank
        has_raw_ids = any(spec.raw_ids for spec in specs)
        self.raw = RawIds(specs, layout, device, trains=bool(sets)) if has_raw_ids else None
        for tables in sets:
            tables.raw_tables = [index for index, table in enumerate(tables.members) if specs[table].raw_ids]
        self.make_caches(device)

    def make_caches(self, device: torch.device) -> None:
        """Empty ones, in place of any others."""
        for tables in self.sets:
            if any(table.cache_rows for table in tables.layout.tables):
                if tables.cache is not None:
                    caches.discard(tables.cache)
                tables.cache = Cache(tables.layout, device)

    def cached(self) -> Iterator[tuple[TableSet, Cache]]:
        return ((tables, tables.cache) for tables in self.sets if tables.cache is not None)

    def device(self, weights: Weights) -> torch.device:
        """Where lookups run."""
        for _, cache in self.cached():
            # Loading with `assign` gives a layer from the meta device its weights before its cache.
            if cache.device.type != "meta":
                return cache.device
        return weights[0].device

    def raw_ids(self, weights: Weights) -> RawIds:
        """`raw`, brought to the tables, which may have moved."""
        assert self.raw is not None
        self.raw.follow(self.device(weights), weights[0].dtype)
        return self.raw

    def has_pending_gradients(self) -> bool:
        return any(tables.pending for tables in self.sets)

    def plan_resets(self, raw: RawIds, weights: Weights) -> list[tuple[MovePlans, Cache | None]]:
        """For each set, the tensors in which the row of a new raw id must start anew."""
        plans = []
        for tables in self.sets:
            layout, members, cache = tables.layout, tables.select(weights), tables.cache
            if indices := [index for index in tables.raw_tables if all(layout.shapes[index])]:
                check_weights(layout, range(len(members)), tables.resident(members), raw.hash_map.device)
                groups = tables.raw_tensors.of(members, indices, cache)
                plans.append((raw.move_plans(layout, groups, cache), cache))
        return plans

    def prefetch(
        self, tables: TableSet, weights: Weights, make_ids: Callable[[], Ids], inputs: Sequence[Tensor] = ()
    ) -> None:
        """Begin to fetch a later call's rows into a set's cache. The ids are made from the `inputs`."""
        cache, pinned = _ready_cache(tables, weights)
        cache.prefetch(make_ids, pinned, inputs)

    def read(self, weights: Weights, table: int, rows: Tensor) -> Tensor:
        """The present values of these rows of this process's part of a table. It fetches nothing."""
        for tables, cache in self.cached():
            if table in tables.members:
                tables.resident(tables.select(weights))
                with as_plain_tensors():
                    return cache.read(weights[table], rows)
        return weights[table].detach()[rows]

    def write_back(self, weights: Weights, hosts: Sequence[Tensor] | None = None) -> None:
        for tables, _ in self.cached():
            tables.write_back(tables.select(weights), hosts)


def _ready_cache(tables: TableSet, weights: Weights) -> tuple[Cache, list[Found]]:
    """A set's cache, brought up to its tensors, and the earlier calls whose rows must stay in it."""
    cache = tables.cache
    assert cache is not None
    tables.resident(tables.select(weights))
    return cache, cache.claims.keep(cache.claims.open(bool(tables.pending)))


class MappedCall:
    """One call's way through the stage: `rows` for raw ids, `slots` for caches, `commit`, and then `pin`.

    Attributes:
        raw: The raw ids' map, if there is one.
        frozen: The raw-id tables that the call does not train. None if it trains none, and so admits no id.
    """

    def __init__(self, mapper: IdMapper, weights: Weights, training: bool) -> None:
        self.mapper, self.weights = mapper, weights
        self.raw = None if mapper.raw is None else mapper.raw_ids(weights)
        self.frozen = self._frozen(self.raw) if self.raw is not None and training else None
        self._claims: list[tuple[Claims, Found]] = []
        self._resets: list[Callable[[], None]] = []
        self._restore: Callable[[], None] | None = None

    def _frozen(self, raw: RawIds) -> tuple[int, ...] | None:
        # Activation checkpointing repeats a call in backward, and must get the same rows.
        if in_backward() or not (torch.is_grad_enabled() or nodes_in_forward()):
            return None
        frozen = tuple([index for index in raw.tables.values() if not self.weights[index].requires_grad])
        return None if len(frozen) == len(raw.tables) else frozen

    def open_calls(self) -> list[bool]:
        """For each earlier call with raw ids, whether it still awaits its backward pass or its step."""
        assert self.raw is not None
        return self.raw.claims.open(self.mapper.has_pending_gradients())

    def rows(
        self, ids: Ids, open_calls: Sequence[bool], *, is_valid: bool = True, unchecked: Bags | None = None
    ) -> Tensor:
        """The row of each raw id. If the call trains, new ids get theirs.

        Args:
            is_valid: False if the lookup is going to refuse the call, which must then admit no id.
            unchecked: The call's bags, if a kernel is to find that out.
        """
        raw = self.raw
        assert raw is not None
        pinned, is_cpu = raw.claims.keep(open_calls), ids.values.is_cpu
        if self.frozen is None or not is_valid:
            self._claims.append((raw.claims, found := raw.find(ids)))
            return found.rows
        plans = self.mapper.plan_resets(raw, self.weights)
        # A CPU learns in time whether the caches can hold the rows, so it resets none before that.
        restore = raw.snapshot() if is_cpu and self.mapper.has_caches else None
        found, moves = raw.admit(ids, pinned, self.frozen, unchecked)
        self._claims.append((raw.claims, found))
        if is_cpu:
            raise_reported(ids.values.device)
        self._resets, self._restore = [partial(raw.renew, moves, *plan) for plan in plans], restore
        if restore is None:
            self.commit()
        return raw.find(ids).rows if self.frozen else found.rows

    def slots(self, tables: TableSet, ids: Ids, inputs: Sequence[Tensor] = ()) -> Tensor:
        """Fetch rows into a set's cache, and say where each lies. The ids were made from the `inputs`."""
        cache, pinned = _ready_cache(tables, self.weights)
        self._claims.append((cache.claims, found := cache.fetch(ids, pinned, inputs)))
        return found.rows

    def commit(self) -> None:
        """Give the rows of new ids their first values and state. The admissions are then final."""
        resets, self._resets, self._restore = self._resets, [], None
        for reset in resets:
            reset()

    def roll_back(self) -> None:
        if self._restore is not None:
            self._restore()

    def pin(self, output: Tensor, mapped: frozenset[int], weighted: bool) -> None:
        """Keep the call's rows where they are for as long as its backward pass or its step may need them.

        `mapped` are the tables with raw ids or a cache. `weighted` says whether backward may read the rows.
        """
        if output.grad_fn is None:
            if self.raw is not None:  # Reentrant checkpointing will repeat the call in backward.
                for node in nodes_in_forward()[-1:]:
                    self.raw.claims.add(self._claims[0][1], node)
            return
        trained = [index for index in mapped if self.weights[index].requires_grad]
        if unfused := [
            self.mapper.specs[index].name for index in trained if not is_fused(self.weights[index])
        ]:

            def refuse(_: object) -> None:
                raise RuntimeError(
                    f"the tables {unfused} have raw ids or a cache, so their rows move, and only an "
                    "optimizer from recsys.optim can follow them; make one before the call, or freeze them"
                )

            output.grad_fn.register_prehook(refuse)
        elif trained or weighted:
            for claims, found in self._claims:
                claims.add(found, output.grad_fn)
