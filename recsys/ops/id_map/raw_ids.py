"""Tables in which any int64 can have a row: who has which, who waits for one, and what a new row holds."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recsys.kernels.common.arguments import Bags
from recsys.kernels.id_map.arguments import (
    FIRST_VALUES,
    Admission,
    Counters,
    Found,
    Ids,
    Moves,
    Overflow,
    RowStore,
    Section,
)
from recsys.ops.backends import id_map_for
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.hash_map import HashMap, only
from recsys.ops.id_map.rows import Claims, MovePlans, TensorGroup
from recsys.ops.layout import Layout
from recsys.tables import TableSpec

# By their stored names: "stamps" are the last-used steps, and "books" the `Counters`.
_TYPES = {"ids": torch.int64, "stamps": torch.int32, "books": torch.int64, "counts": torch.int32}


class _Screened(NamedTuple):
    """The hash maps with sections of their own, in which a `limit` of -1 passes over a table's ids."""

    hash_map: HashMap
    waiting: HashMap | None
    table_info: Tensor
    progress: Tensor

    def screen(self, bags: Bags) -> None:
        from recsys.kernels.id_map.screen import screen

        waiting = None if self.waiting is None else self.waiting.entries
        screen(bags, self.table_info, self.progress, self.hash_map.entries, waiting)


class RawIds:
    """For those of the `specs` that have `raw_ids`. `layout` is that of all their rows.

    Attributes:
        first_values: By table, `[FIRST_VALUES, dim]`: what a new row's values are picked from.
    """

    def __init__(
        self, specs: Sequence[TableSpec], layout: Layout, device: torch.device, *, trains: bool = True
    ) -> None:
        self.specs = specs
        self.tables = {spec.name: index for index, spec in enumerate(specs) if spec.raw_ids}
        sections = [
            Section(
                spec.num_embeddings if spec.raw_ids else 0,
                first_row=spec.reserved_rows,
                has_padding=int(spec.padding_idx is not None),
                padding=spec.padding_idx or 0,
                admit_after=spec.admit_after,
            )
            for spec in specs
        ]
        firsts = tuple(accumulate((len(spec.features) for spec in specs), initial=0))
        self.hash_map, self.claims = HashMap(layout, firsts, sections, device), Claims()
        # Its rows are one more than the places of their counts.
        rooms = [spec.waiting_room if trains else 0 for spec in specs]
        lists = (
            Section(room, first_row=first)
            for room, first in zip(rooms, accumulate(rooms, initial=1), strict=False)
        )
        self._waiting = HashMap(layout, firsts, lists, device, counted=True) if any(rooms) else None
        self.first_values = {
            index: torch.zeros(FIRST_VALUES, specs[index].embedding_dim, device=device)
            for index in (self.tables.values() if trains else ())
        }
        self._plans: dict[Layout, MovePlans] = {}
        self._screened: dict[tuple[int, ...], _Screened] = {}  # by the frozen tables
        self._where: object = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_plans": {}, "_screened": {}, "_where": None}

    def follow(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Move to where the tables are, and take their type."""
        if (device, dtype) == self._where:
            return
        if device != self.hash_map.device:
            for hash_map in filter(None, (self.hash_map, self._waiting)):
                hash_map.move_to(device)
        with torch.inference_mode(False):
            for index, values in self.first_values.items():
                real = torch.zeros_like(values, device=device) if values.is_meta else values
                self.first_values[index] = real.to(device, dtype)
        self._where, self._plans, self._screened = (device, dtype), {}, {}

    def _dtype(self, ids: Tensor) -> torch.dtype:
        """The other tables' ids stay as they are, for the lookup to check."""
        return torch.int32 if len(self.tables) == len(self.specs) else ids.dtype

    def find(self, ids: Ids) -> Found:
        return self.hash_map.find(ids, self._dtype(ids.values))

    def rows_in(self, name: str, ids: Tensor) -> Tensor:
        return self.hash_map.find(only(self.tables[name], ids, self.specs), torch.int64).rows

    def admit(
        self, ids: Ids, held: Sequence[Found], frozen: tuple[int, ...] = (), unchecked: Bags | None = None
    ) -> tuple[Found, Moves]:
        """Count the ids, and give rows to those that have earned one. Then `renew` every tensor with rows.

        Args:
            frozen: Tables that stay as they are. All their ids are given the cold row.
            unchecked: The call's bags, for a kernel to check. If they are bad, all tables stay as they are.
        """
        hash_map, waiting, admission = self.hash_map, self._waiting, None
        if frozen or unchecked is not None:
            screened = self._screened.get(frozen) or self._screened.setdefault(
                frozen, self._screen_for(frozen)
            )
            hash_map, waiting = screened.hash_map, screened.waiting
            if unchecked is not None and unchecked.ids.device == hash_map.device:
                screened.screen(unchecked)
        if waiting is not None:
            known = self.hash_map.find(ids, torch.int32).rows
            count_rows, _ = waiting.place(ids, torch.int64, (), Overflow(), known=known)
            admission = Admission(count_rows.rows, waiting.entries.counts)  # type: ignore[arg-type]
        placed = hash_map.place(
            ids, self._dtype(ids.values), held, hash_map.refusing(is_cache=False), admission=admission
        )
        for table in frozen:
            for each in filter(None, (hash_map, waiting)):
                each.entries.counters[table, Counters._fields.index("clock")].sub_(1)
        return placed

    def _screen_for(self, frozen: tuple[int, ...]) -> _Screened:
        def closed(hash_map: HashMap) -> HashMap:
            view, sections = copy(hash_map), hash_map.entries.sections.clone()
            sections[list(frozen), Section._fields.index("limit")] = -1
            view.entries = hash_map.entries._replace(sections=sections)
            return view

        layout = self.hash_map.layout
        checks = layout.out_of_range == "error"
        table_info = [
            (first, table.rows * (checks and not spec.raw_ids), spec.raw_ids and at not in frozen)
            for at, (spec, table, first) in enumerate(
                zip(self.specs, layout.tables, layout.first_features, strict=False)
            )
        ]
        info = torch.tensor([*table_info, (layout.num_features, 0, 0)], device=self.hash_map.device)
        waiting = self._waiting and closed(self._waiting)
        return _Screened(closed(self.hash_map), waiting, info, info.new_zeros(()))

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the map back as it is now."""
        hash_maps = filter(None, (self.hash_map, self._waiting))
        pairs = [(part, part.clone()) for each in hash_maps for part in each.entries if part is not None]

        def restore() -> None:
            for part, saved in pairs:
                part.copy_(saved)

        return restore

    def move_plans(self, layout: Layout, groups: Sequence[TensorGroup], cache: Cache | None) -> MovePlans:
        """`groups` are of the raw-id tables, or their shards, in `layout`."""
        plans = self._plans.get(layout) or self._plans.setdefault(layout, MovePlans())
        if plans.groups is not groups:
            plans.renew(
                groups, [self._stores(layout, group, cache) for group in groups], self.hash_map.entries
            )
        return plans

    def renew(self, moves: Moves, plans: MovePlans, cache: Cache | None) -> None:
        if cache is not None:
            cache.wait()
            cache.note_update()
        for plan, group in zip(plans, plans.groups, strict=True):
            id_map_for(self.hash_map.device).renew(
                moves, plan, group.fresh or 0.0, cache and cache.hash_map.entries
            )

    def _stores(self, layout: Layout, group: TensorGroup, cache: Cache | None) -> dict[int, RowStore]:
        stores = {}
        for index, rows in group.tensors.items():
            shard, table = layout.tables[index], self.tables[layout.tables[index].name]
            stores[table] = RowStore(
                rows,
                cache.resident(rows) if cache and shard.cache_rows else None,
                index,
                shard.first_row - self.specs[table].reserved_rows,
                shard.row_step,
                shard.first_column,
                self.first_values[table] if group.fresh is None else None,
            )
        return stores

    def restart(self, index: int, first_values: Tensor) -> None:
        """Forget the ids of a table."""
        self.claims.void()
        self.first_values[index].copy_(first_values)
        for hash_map in filter(None, (self.hash_map, self._waiting)):
            if hash_map.device.type != "meta":
                hash_map.load(index, {})

    def state(self, name: str) -> dict[str, Tensor]:
        """By the names that they have in a `state_dict`."""
        index = self.tables[name]
        parts = self.hash_map.state(index)
        if index in self.first_values:
            parts["first_values"] = self.first_values[index]
        else:
            del parts["stamps"]
        if self._waiting is not None and self._waiting.sections[index].slots:
            parts |= {f"waiting_{part}": values for part, values in self._waiting.state(index).items()}
        return {f"_{part}_{name}": values for part, values in parts.items()}

    def keys(self, name: str) -> tuple[list[str], list[str]]:
        """Those that `load` needs, and those that it can do without."""
        trained = ["stamps", "first_values"] if self.first_values else []
        needed, optional = ["ids", "books", *trained], [f"waiting_{part}" for part in _TYPES]
        return [f"_{part}_{name}" for part in needed], [f"_{part}_{name}" for part in optional]

    def check(self, name: str, state: Mapping[str, Tensor]) -> None:
        """Raise unless `load` can take this state, which may come from a table with more or less room."""
        spec, (ids, waiting) = (
            self.specs[self.tables[name]],
            (_parts(name, state, kind) for kind in ("", "waiting_")),
        )
        for parts in filter(None, (ids, waiting)):
            shapes = {
                part: (len(Counters._fields),) if part == "books" else parts.get("ids", values).shape[:1]
                for part, values in parts.items()
            }
            formed = all(
                values.dtype == _TYPES[part] and values.shape == shapes[part]
                for part, values in parts.items()
            )
            if not (
                formed and {"ids", "books"} <= parts.keys() and 0 <= parts["books"][0] <= len(parts["ids"])
            ):
                raise ValueError(f"table {name!r}: the state of its raw ids is damaged")
        if (filled := int(ids["books"][0])) > spec.num_embeddings:
            raise ValueError(
                f"table {name!r} has room for {spec.num_embeddings:,} ids, but the state holds {filled:,}"
            )
        first = state.get(f"_first_values_{name}")
        if first is not None and first.shape != (FIRST_VALUES, spec.embedding_dim):
            raise ValueError(
                f"table {name!r} has {spec.embedding_dim} columns, but the state has {first.shape[-1]}"
            )

    def load(self, name: str, state: Mapping[str, Tensor]) -> None:
        index = self.tables[name]
        self.claims.void()
        self.hash_map.load(index, _parts(name, state, ""))
        if self._waiting is not None:
            self._waiting.load(index, _parts(name, state, "waiting_"))
        if index in self.first_values:
            self.first_values[index].copy_(state[f"_first_values_{name}"])


def _parts(name: str, state: Mapping[str, Tensor], kind: str) -> dict[str, Tensor]:
    return {part: state[key] for part in _TYPES if (key := f"_{kind}{part}_{name}") in state}


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """A raw-id table's weights or state, for another room. Rows fill in order, each starting anew."""
    if len(tensor) == rows:
        return tensor
    return (
        tensor[:rows]
        if len(tensor) > rows
        else torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
    )
