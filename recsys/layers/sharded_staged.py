"""Raw ids and caches in a sharded collection.

Every rank keeps the same map of raw ids, by giving it the ids of all. From there on they are rows of a plain
table, so any plan will do, and none changes which id has a row. Each shard has its own cache.
"""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from recsys.distributed.ranks import INPUT_ERRORS, Ranks
from recsys.jagged import JaggedBatch
from recsys.kernels.common.arguments import Bags
from recsys.layers.inputs import bags_from_batch
from recsys.layers.lanes import Parcel
from recsys.layers.sharded_base import ShardedLayer
from recsys.layers.staged import NOTHING_TO_UNDO, StagedTables
from recsys.ops.embedding.torch_pooling import check_bags
from recsys.ops.faults import NoRoomError, raise_reported
from recsys.ops.id_map.rows import Claims, Found, Ids
from recsys.torch_private import as_plain_tensors, never_compiled


class StagedShards(ShardedLayer, StagedTables):
    _reading: Callable[[JaggedBatch], tuple[tuple[Any, ...], Callable[[], Bags]]]

    @never_compiled
    def _forward_staged_across_ranks(self, batch: JaggedBatch) -> Any:
        with as_plain_tensors():
            return self._stage_across_ranks(batch)

    def _stage_across_ranks(self, batch: JaggedBatch) -> Any:
        ranks, device, claims = self._ranks, self._device, list[tuple[Claims, Found]]()
        assert ranks is not None
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "sharded tables with raw ids or a cache wait for the device, so no CUDA graph can hold them"
            )
        admission = NOTHING_TO_UNDO
        if self._raw is not None:
            batch, admission = self._rows_across_ranks(ranks, batch, claims)

        def fetch(parcel: Parcel) -> None:
            with admission:
                fetch_on_all(parcel)

        def fetch_on_all(parcel: Parcel) -> None:
            parcel.resident, error = (weights := self._weights()).copy(), None
            for lane in self._courier.lanes:
                if (cache := lane.tables.cache) is not None:
                    resident = lane.tables.resident([weights[table] for table in lane.members])
                    for table, twin in zip(lane.members, resident, strict=True):
                        parcel.resident[table] = twin
                    ids, order = lane.asked(parcel, cache)
                    claims.append((cache.claims, found := cache.fetch(ids, lane.tables.held())))
                    slots = found.rows
                    parcel.slots[lane.kind] = (
                        slots if order is None else torch.empty_like(slots).index_put_((order,), slots)
                    )
            try:
                raise_reported(device, wait=True)
            except NoRoomError as caught:
                error = caught
            refusals = [refused for (refused,) in ranks.gather_numbers([error is not None], device)]
            if any(refusals):
                ranks.raise_from(refusals.index(1), error, device, NoRoomError)

        cached = any(spec.cache_rows for spec in self.specs)
        output = self._lookup_across_ranks(
            *self._reading(batch), self.output_dtype, fetch if cached else None
        )
        self._claim(claims, output, True)
        self._prefetch_rows()
        return self._results(batch, output)

    @never_compiled
    def _prefetch_rows(self) -> None:
        """Those of the next prefetched call, unless the caches hold another's that has yet to come."""
        lanes = [(lane, cache) for lane in self._courier.lanes if (cache := lane.tables.cache) is not None]
        if lanes and not lanes[0][1].is_ahead and (parcel := self._courier.upcoming()) is not None:
            for lane, cache in lanes:
                lane.tables.resident([self._weights()[table] for table in lane.members])
                ids, _ = lane.asked(parcel, cache)
                with as_plain_tensors():
                    cache.prefetch(lambda ids=ids: ids, lane.tables.held(), ())  # type: ignore[misc]

    def _rows_across_ranks(
        self, ranks: Ranks, batch: JaggedBatch, claims: list[tuple[Claims, Found]]
    ) -> tuple[JaggedBatch, AbstractContextManager[None]]:
        """If a rank's batch is malformed, all get theirs back as it is, for the lookup to raise on all."""
        raw, device = self._raw_ids(), self._device
        is_raw = [spec.raw_ids for spec in self.specs for _ in spec.features]
        parts = self._by_feature(batch)
        sent = [part if wanted else part[:0] for part, wanted in zip(parts, is_raw, strict=False)]
        still_open = raw.claims.open(any(bool(tables.pending) for tables, _ in self._table_sets()))
        sizes = list(map(len, sent)) or [0] * len(is_raw)
        frozen = self._frozen_raw_tables()
        trained = [torch.is_grad_enabled() and weight.requires_grad for weight in self._weights()]
        mode = zlib.crc32(repr((frozen, trained)).encode())
        passes = bool(parts) and (frozen is None or self._will_pass(batch))
        gathered = ranks.gather_numbers([bool(parts), passes, mode, *sizes, *still_open], device)
        sound, passing, modes, *columns = zip(*gathered, strict=True)
        if len(set(modes)) > 1:
            raise RuntimeError(
                "raw-id tables must be in training mode on all ranks or on none; that goes for no_grad() and "
                "frozen tables too"
            )
        if not all(sound):
            return replace(batch, values=torch.zeros_like(batch.values)) if parts else batch, NOTHING_TO_UNDO
        held, counts = raw.claims.keep(list(map(any, columns[len(is_raw) :]))), columns[: len(is_raw)]
        # In the order of the joined batch: by feature, then by rank.
        by_rank = _from_all(ranks, torch.cat(sent).long(), list(zip(*counts, strict=True)))
        ids = torch.cat([own[feature] for feature in range(len(is_raw)) for own in by_rank])
        starts = [0, *accumulate(map(sum, counts))]
        joined = Ids(ids, ids.new_tensor([starts[first] for first in raw.hash_map.first_features]))
        all_rows, admission = self._admit(joined, held, frozen if all(passing) else None, claims)
        raise_reported(device, wait=True)
        rows = all_rows.to(batch.values.dtype).split([count for own in counts for count in own])[
            ranks.rank :: ranks.size
        ]
        values = [row if wanted else part for row, part, wanted in zip(rows, parts, is_raw, strict=True)]
        return replace(batch, values=torch.cat([*values, batch.values[sum(map(len, parts)) :]])), admission

    def _will_pass(self, batch: JaggedBatch) -> bool:
        """Whether the lookup will accept a well-formed batch."""
        with suppress(*INPUT_ERRORS):
            # Its offsets are known to rise, so with no plain or unpooled table there is nothing to check.
            if batch.batch_size and not all(spec.raw_ids and not spec.unpooled for spec in self.specs):
                check_bags(self._tables.layout, self._bags(batch), unchecked=self._raw_ids().tables)
            return True
        return False

    def _by_feature(self, batch: JaggedBatch) -> list[Tensor]:
        """Each feature's ids; nothing if the batch is malformed."""
        with suppress(*INPUT_ERRORS):
            bags_from_batch(batch, self.features)
            offsets, count = batch.offsets.cpu(), len(batch.values)
            ends = offsets[-1] <= count if batch.padded else offsets[-1] == count
            rising = offsets[0] == 0 and ends and (offsets.diff() >= 0).all()
            if batch.device == self._device and (rising or not batch.batch_size):
                bounds = (
                    offsets[torch.arange(len(self.features) + 1, device="cpu") * batch.batch_size]
                    - offsets[0]
                )
                return [batch.values[start:end] for start, end in pairwise(bounds.tolist())]
        return []

    def _read_rows(self, index: int, rows: Tensor) -> tuple[Tensor, bool]:
        """Every rank fills in what its shard has of all ranks' rows."""
        ranks, weight, shard = (
            self._ranks,
            self._weights()[index],
            self.plan._placements[index].shard(self._rank),
        )
        if ranks is None or shard.replicated:
            return super()._read_rows(index, rows)
        counts = ranks.gather_numbers([len(rows)], rows.device)
        asked = torch.cat([part for (part,) in _from_all(ranks, rows, counts)]) - shard.first_row
        own = (asked >= 0) & (asked % shard.row_step == 0) & (asked < shard.rows * shard.row_step)
        values = rows.new_zeros((len(asked), self.specs[index].embedding_dim), dtype=weight.dtype)
        values[own, shard.region[1]] = self._own_rows(weight, asked[own] // shard.row_step)
        mine = ranks.sum_(values).split([count for (count,) in counts])[ranks.rank]
        return mine.to(self.output_dtype or weight.dtype), True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(self._with_own_room(state_dict, prefix), prefix, *args)


def _from_all(ranks: Ranks, own: Tensor, sizes: list[Any]) -> list[tuple[Tensor, ...]]:
    """Every rank's tensor, cut into its `sizes`."""
    totals = list(map(sum, sizes))
    joined = ranks.exchange(own.repeat(ranks.size), [len(own)] * ranks.size, totals)
    return [part.split(list(cuts)) for part, cuts in zip(joined.split(totals), sizes, strict=True)]
