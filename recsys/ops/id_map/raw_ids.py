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
    Answer,
    Books,
    Found,
    Gate,
    Home,
    Ids,
    Moves,
    Section,
)
from recsys.ops.backends import directory_for
from recsys.ops.id_map.cache import Cache
from recsys.ops.id_map.hash_map import Directory, only
from recsys.ops.id_map.rows import Claims, Plane, Spans
from recsys.ops.layout import Layout
from recsys.tables import TableSpec

_TYPES = {"ids": torch.int64, "stamps": torch.int32, "books": torch.int64, "counts": torch.int32}


class _Gated(NamedTuple):
    """The directories with sections of their own, in which a `limit` of -1 passes over a table's ids."""

    directory: Directory
    waiting: Directory | None
    facts: Tensor
    tally: Tensor

    def screen(self, bags: Bags) -> None:
        from recsys.kernels.id_map.screen import screen

        waiting = None if self.waiting is None else self.waiting.entries
        screen(bags, self.facts, self.tally, self.directory.entries, waiting)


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
        self.directory, self.claims = Directory(layout, firsts, sections, device), Claims()
        # Its rows are one more than the places of their counts.
        rooms = [spec.waiting_room if trains else 0 for spec in specs]
        lists = (
            Section(room, first_row=first)
            for room, first in zip(rooms, accumulate(rooms, initial=1), strict=False)
        )
        self._waiting = Directory(layout, firsts, lists, device, counted=True) if any(rooms) else None
        self.first_values = {
            index: torch.zeros(FIRST_VALUES, specs[index].embedding_dim, device=device)
            for index in (self.tables.values() if trains else ())
        }
        self._spans: dict[Layout, Spans] = {}
        self._gated: dict[tuple[int, ...], _Gated] = {}  # by the frozen tables
        self._where: object = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_spans": {}, "_gated": {}, "_where": None}

    def follow(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Move to where the tables are, and take their type."""
        if (device, dtype) == self._where:
            return
        if device != self.directory.device:
            for directory in filter(None, (self.directory, self._waiting)):
                directory.move_to(device)
        with torch.inference_mode(False):
            for index, values in self.first_values.items():
                real = torch.zeros_like(values, device=device) if values.is_meta else values
                self.first_values[index] = real.to(device, dtype)
        self._where, self._spans, self._gated = (device, dtype), {}, {}

    def _dtype(self, ids: Tensor) -> torch.dtype:
        """The other tables' ids stay as they are, for the lookup to check."""
        return torch.int32 if len(self.tables) == len(self.specs) else ids.dtype

    def find(self, ids: Ids) -> Found:
        return self.directory.find(ids, self._dtype(ids.values))

    def rows_in(self, name: str, ids: Tensor) -> Tensor:
        return self.directory.find(only(self.tables[name], ids, self.specs), torch.int64).rows

    def admit(
        self, ids: Ids, held: Sequence[Found], frozen: tuple[int, ...] = (), unchecked: Bags | None = None
    ) -> tuple[Found, Moves]:
        """Count the ids, and give rows to those that have earned one. Then `renew` every tensor with rows.

        Args:
            frozen: Tables that stay as they are. All their ids are given the cold row.
            unchecked: The call's bags, for a kernel to check. If they are bad, all tables stay as they are.
        """
        directory, waiting, gate = self.directory, self._waiting, None
        if frozen or unchecked is not None:
            gated = self._gated.get(frozen) or self._gated.setdefault(frozen, self._gate(frozen))
            directory, waiting = gated.directory, gated.waiting
            if unchecked is not None and unchecked.ids.device == directory.device:
                gated.screen(unchecked)
        if waiting is not None:
            known = self.directory.find(ids, torch.int32).rows
            counters, _ = waiting.place(ids, torch.int64, (), Answer(), known=known)
            gate = Gate(counters.rows, waiting.entries.counts)  # type: ignore[arg-type]
        placed = directory.place(
            ids, self._dtype(ids.values), held, directory.refusing(is_cache=False), gate=gate
        )
        for table in frozen:
            for own in filter(None, (directory, waiting)):
                own.entries.books[table, Books._fields.index("clock")].sub_(1)
        return placed

    def _gate(self, frozen: tuple[int, ...]) -> _Gated:
        def closed(directory: Directory) -> Directory:
            view, sections = copy(directory), directory.entries.sections.clone()
            sections[list(frozen), Section._fields.index("limit")] = -1
            view.entries = directory.entries._replace(sections=sections)
            return view

        layout = self.directory.layout
        checks = layout.out_of_range == "error"
        facts = [
            (first, table.rows * (checks and not spec.raw_ids), spec.raw_ids and at not in frozen)
            for at, (spec, table, first) in enumerate(
                zip(self.specs, layout.tables, layout.first_features, strict=False)
            )
        ]
        facts_tensor = torch.tensor([*facts, (layout.num_features, 0, 0)], device=self.directory.device)
        waiting = self._waiting and closed(self._waiting)
        return _Gated(closed(self.directory), waiting, facts_tensor, facts_tensor.new_zeros(()))

    def snapshot(self) -> Callable[[], None]:
        """A function that puts the map back as it is now."""
        directories = filter(None, (self.directory, self._waiting))
        pairs = [(part, part.clone()) for own in directories for part in own.entries if part is not None]

        def restore() -> None:
            for part, saved in pairs:
                part.copy_(saved)

        return restore

    def spans(self, layout: Layout, planes: Sequence[Plane], cache: Cache | None) -> Spans:
        """`planes` are of the raw-id tables, or their shards, in `layout`."""
        spans = self._spans.get(layout) or self._spans.setdefault(layout, Spans())
        if spans.planes is not planes:
            spans.renew(
                planes, [self._homes(layout, plane, cache) for plane in planes], self.directory.entries
            )
        return spans

    def renew(self, moves: Moves, spans: Spans, cache: Cache | None) -> None:
        if cache is not None:
            cache.wait()
            cache.note_update()
        for span, plane in zip(spans, spans.planes, strict=True):
            directory_for(self.directory.device).renew(
                moves, span, plane.fresh or 0.0, cache and cache.directory.entries
            )

    def _homes(self, layout: Layout, plane: Plane, cache: Cache | None) -> dict[int, Home]:
        homes = {}
        for index, rows in plane.tensors.items():
            shard, table = layout.tables[index], self.tables[layout.tables[index].name]
            homes[table] = Home(
                rows,
                cache.twin(rows) if cache and shard.cache_rows else None,
                index,
                shard.first_row - self.specs[table].reserved_rows,
                shard.row_step,
                shard.first_column,
                self.first_values[table] if plane.fresh is None else None,
            )
        return homes

    def restart(self, index: int, first_values: Tensor) -> None:
        """Forget the ids of a table."""
        self.claims.void()
        self.first_values[index].copy_(first_values)
        for directory in filter(None, (self.directory, self._waiting)):
            if directory.device.type != "meta":
                directory.load(index, {})

    def state(self, name: str) -> dict[str, Tensor]:
        """By the names that they have in a `state_dict`."""
        index = self.tables[name]
        parts = self.directory.state(index)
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
                part: (len(Books._fields),) if part == "books" else parts.get("ids", values).shape[:1]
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
        self.directory.load(index, _parts(name, state, ""))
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
