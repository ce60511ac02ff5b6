"""A trainable collection's side of raw ids and caches: admitting, fetching and writing back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import Bags
from recsys.layers.base import TableLayer, TableSet, is_fused
from recsys.layers.inputs import bags_from_batch
from recsys.layers.raw import KnowsIds
from recsys.layers.unpooled import ReadsBatches
from recsys.ops.backends import is_on_kernels
from recsys.ops.embedding.passes import check_weights
from recsys.ops.embedding.torch_pooling import check_bags, checked_offsets
from recsys.ops.faults import raise_reported
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.host_memory import HostRows, caches, host_zeros, up_to_date
from recsys.ops.id_map.raw_ids import RawIds
from recsys.ops.id_map.rows import Claims, Found, Ids, MovePlans, checked_bags
from recsys.torch_private import as_plain_tensors, in_backward, never_compiled, nodes_in_forward

NOTHING_TO_UNDO: AbstractContextManager[None] = nullcontext()


@contextmanager
def _either(on_success: Callable[[], None], on_failure: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        on_failure()
        raise
    on_success()


class StagedTables(KnowsIds, TableLayer, ReadsBatches):
    """A cached table's parameter is its home on the host. Kernels get the cache's twin of it."""

    output_dtype: torch.dtype | None
    _tables: TableSet

    def _weights(self) -> list[Tensor]:
        raise NotImplementedError

    @property
    def _device(self) -> torch.device:
        for tables, _ in self._cached_sets():
            # Loading with `assign` gives a layer from the meta device its weights before its cache.
            if (device := tables.cache.device).type != "meta":  # type: ignore[union-attr]
                return device
        return self._weights()[0].device

    def _cached_sets(self) -> list[tuple[TableSet, Sequence[Tensor]]]:
        sets = self._table_sets() if self._staged else ()
        return [(tables, weights) for tables, weights in sets if tables.cache is not None]

    def _raw_ids(self) -> RawIds:
        assert self._raw is not None
        self._raw.follow(self._device, self._weights()[0].dtype)
        return self._raw

    def counters(self, name: str) -> dict[str, int]:
        """Waits for the device. Each rank counts its own cache.

        A raw-id table has `occupancy`, `admissions` and `evictions`; a cached one `cached`, `fetches` and
        `write_backs`. The first of each is in rows now, and the others in rows so far.
        """
        index, kinds = self._index_of(name), {}
        self._check_before_reading()
        if self.specs[index].raw_ids:
            kinds["occupancy", "admissions", "evictions"] = self._raw_ids().hash_map.counters(index)
        for tables, _ in self._cached_sets():
            for at, table in enumerate(tables.layout.tables):
                if table.name == name and table.cache_rows:
                    kinds["cached", "fetches", "write_backs"] = tables.cache.hash_map.counters(at)  # type: ignore[union-attr]
        return {
            key: count
            for keys, books in kinds.items()
            for key, count in zip(keys, (books.filled, books.admissions, books.evictions), strict=True)
        }

    @never_compiled
    def _forward_staged(self, batch: JaggedBatch) -> Any:
        with as_plain_tensors():
            return self._stage_and_look_up(batch)

    def _stage_and_look_up(self, batch: JaggedBatch) -> Any:
        tables, weights, slots = self._tables, self._weights(), None
        claims: list[tuple[Claims, Found]] = []
        bags, admission = checked_bags(tables.layout, self._bags(batch)), NOTHING_TO_UNDO
        raise_reported(bags.ids.device)
        if bags.ids.is_cpu and bags.batch_size:
            checked_offsets(tables.layout, bags)
        if self._raw is not None:
            raw, frozen, unchecked = self._raw_ids(), self._frozen_raw_tables(), None
            if frozen is not None and bags.batch_size:
                if is_on_kernels(bags.ids.device):
                    unchecked = bags
                else:
                    check_bags(tables.layout, bags, unchecked=raw.tables)
            held = raw.claims.keep(raw.claims.open(bool(tables.pending)))
            ids = raw.hash_map.ids_of(bags_from_batch(batch, self.features))
            rows, admission = self._admit(ids, held, frozen, claims, unchecked)
            bags = bags._replace(ids=rows)
        if (cache := tables.cache) is not None:
            with admission:
                tables.resident(weights)
                found = cache.fetch(cache.hash_map.ids_of(bags), tables.held(), self._given(batch))
                if bags.ids.is_cpu:
                    raise_reported(bags.ids.device)
            claims.append((cache.claims, found))
            slots = found.rows
        output = self._lookup_eagerly(tables, weights, bags, self.output_dtype or weights[0].dtype, slots)
        self._claim(claims, output, batch.weights is not None)
        if cache is not None and cache.deferred is not None:
            deferred, cache.deferred = cache.deferred, None
            if deferred.values is not batch.values:
                self.prefetch(deferred)
        return self._results(batch, output)

    def _given(self, batch: JaggedBatch) -> Sequence[Tensor]:
        """The tensors that settle a batch's rows, if any do."""
        return (batch.values, batch.offsets) if self._raw is None else ()

    def _frozen_raw_tables(self) -> tuple[int, ...] | None:
        """Those that this call does not train. None if it trains none of them, and so admits no id."""
        assert self._raw is not None
        # Activation checkpointing repeats a call in backward, and must get the same rows.
        if not self.training or in_backward() or not (torch.is_grad_enabled() or nodes_in_forward()):
            return None
        weights, tables = self._parameters, self._raw.tables
        frozen = tuple([index for name, index in tables.items() if not weights[name].requires_grad])  # type: ignore[union-attr]
        return None if len(frozen) == len(tables) else frozen

    def _admit(
        self,
        ids: Ids,
        held: Sequence[Found],
        frozen: tuple[int, ...] | None,
        claims: list[tuple[Claims, Found]],
        unchecked: Bags | None = None,
    ) -> tuple[Tensor, AbstractContextManager[None]]:
        """The rows of raw ids. New ids get theirs, which start anew in every tensor.

        Also a block in which to fetch the rows into any caches. On a CPU, its failure undoes the admissions.
        """
        raw = self._raw_ids()
        if frozen is None:
            claims.append((raw.claims, found := raw.find(ids)))
            return found.rows, NOTHING_TO_UNDO
        renewed, is_cpu = self._raw_spans(raw), ids.values.is_cpu
        undo = raw.snapshot() if is_cpu and any(spec.cache_rows for spec in self.specs) else None
        found, moves = raw.admit(ids, held, frozen, unchecked)
        claims.append((raw.claims, found))
        if is_cpu:
            raise_reported(ids.values.device)

        def renew() -> None:
            for spans, cache in renewed:
                raw.renew(moves, spans, cache)

        if undo is None:
            renew()
        return raw.find(ids).rows if frozen else found.rows, _either(renew, undo) if undo else NOTHING_TO_UNDO

    def _raw_spans(self, raw: RawIds) -> list[tuple[MovePlans, Cache | None]]:
        found = []
        for tables, weights in self._table_sets():
            layout = tables.layout
            if own := [
                at
                for at, (name, rows, dim, *_) in enumerate(layout.tables)
                if rows and dim and name in raw.tables
            ]:
                check_weights(layout, range(len(weights)), tables.resident(weights), raw.hash_map.device)
                found.append(
                    (raw.spans(layout, tables.raw.of(weights, own, tables.cache), tables.cache), tables.cache)
                )
        return found

    def _follow_state(self) -> None:
        if self._raw is not None:
            self._raw_spans(self._raw_ids())

    def _claim(self, claims: Sequence[tuple[Claims, Found]], output: Tensor, weighted: bool) -> None:
        """Keep the call's rows where they are for as long as its backward pass or its step may need them."""
        if output.grad_fn is None:
            if self._raw is not None:  # Reentrant checkpointing will repeat the call in backward.
                for node in nodes_in_forward()[-1:]:
                    self._raw.claims.add(claims[0][1], node)
            return
        weights = self._weights()
        trained = [index for index in self._staged if weights[index].requires_grad]
        if unfused := [self.specs[index].name for index in trained if not is_fused(weights[index])]:

            def refuse(_: object) -> None:
                raise RuntimeError(
                    f"the tables {unfused} have raw ids or a cache, so their rows move, and only an "
                    "optimizer from recsys.optim can follow them; make one before the call, or freeze them"
                )

            output.grad_fn.register_prehook(refuse)
        elif trained or weighted:
            for own, found in claims:
                own.add(found, output.grad_fn)

    @never_compiled
    def prefetch(self, batch: JaggedBatch) -> None:
        """Begin to fetch the rows that a later call with `batch` needs. It changes no result."""
        if (cache := self._tables.cache) is None:
            return
        bags_from_batch(batch, self.features)
        if cache.is_ahead:
            # The call that comes first would have to wait for these rows too.
            cache.deferred = batch
            return
        self._tables.resident(self._weights())

        def make_ids() -> Ids:
            return cache.hash_map.ids_of(checked_bags(self._tables.layout, self._bags(self.rows_of(batch))))

        with as_plain_tensors():
            cache.prefetch(make_ids, self._tables.held(), self._given(batch))

    def _write_back(self, homes: Sequence[Tensor]) -> None:
        for tables, weights in self._cached_sets():
            tables.write_back(weights, homes)

    def _wait_for_caches(self) -> None:
        """Before the homes are overwritten."""
        for tables, _ in self._cached_sets():
            tables.cache.wait(on_host=True)  # type: ignore[union-attr]

    def _read_again(self) -> None:
        """After the homes have been overwritten. Not left to the next call, which a CUDA graph may replay."""
        for tables, weights in self._cached_sets():
            tables.resident(weights, loaded=True)

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, bool]:
        weight = self._weights()[index]
        return self._own_rows(weight, rows).to(self.output_dtype or weight.dtype), True

    def _own_rows(self, weight: Tensor, rows: Tensor) -> Tensor:
        for tables, weights in self._cached_sets():
            if any(own is weight for own in weights):
                tables.resident(weights)
                with as_plain_tensors():
                    return tables.cache.read(weight, rows)  # type: ignore[union-attr]
        return weight.detach()[rows]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._write_back(self._weights())
        with as_plain_tensors():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _check_rows_may_change_hands(self) -> None:
        """A recorded gradient is by row, and would train whichever id had the row next."""
        if self._raw is not None and any(tables.pending for tables, _ in self._table_sets()):
            raise RuntimeError(
                "a raw-id table cannot be loaded or reset while a gradient awaits its step; take the step "
                "first, or call zero_grad()"
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if self._raw is not None and any(prefix + name in state_dict for name in self._raw.tables):
            self._check_rows_may_change_hands()
        self._wait_for_caches()
        own = {key: value for key, value in state_dict.items() if isinstance(value, HostRows)}
        state_dict = {**state_dict, **{key: up_to_date(value) for key, value in own.items()}}
        with as_plain_tensors():
            super()._load_from_state_dict(state_dict, prefix, *args)
        for tables, weights in self._cached_sets():
            if tables.cache.device.type == "meta" and not weights[0].is_meta:  # type: ignore[union-attr]
                tables.cache = Cache(tables.layout, weights[0].device)
        self._read_again()

    def __getstate__(self) -> dict[str, Any]:
        self._write_back(self._weights())
        return super().__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its kin move a cached table's cache, and leave the table on the host."""
        if not (cached := self._cached_sets()):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        like = fn(torch.empty(0, dtype=self._weights()[0].dtype, device=self._device))
        homes = {id(weights[at]) for tables, weights in cached for at in tables.cache.tables}  # type: ignore[union-attr]
        changed = (like.device, like.dtype) != (self._device, self._weights()[0].dtype)
        for tables, weights in cached if changed else ():
            if tables.pending:
                raise RuntimeError(
                    "a cached table cannot move while a gradient awaits its step; take the step first"
                )
            tables.write_back(weights)

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in homes or like.is_meta:
                return fn(tensor)
            if not changed:
                return tensor
            home = host_zeros(tensor.shape, like.dtype, like.device)
            return home if tensor.is_meta else home.copy_(tensor)

        with as_plain_tensors():
            super()._apply(convert, recurse)
        for tables, _ in cached if changed else ():
            caches.discard(tables.cache)  # type: ignore[arg-type]
            tables.cache = Cache(tables.layout, like.device)
        return self
