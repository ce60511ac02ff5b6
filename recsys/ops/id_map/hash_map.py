"""Which id has which slot, in several tables. Raw-id tables and caches both keep one of these."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from recsys.kernels.common.arguments import Bags
from recsys.kernels.id_map.arguments import (
    BUCKETS_PER_SLOT,
    MOST_PLACED,
    Counters,
    Found,
    Ids,
    MapTensors,
    Moves,
    Overflow,
    Section,
)
from recsys.ops.backends import id_map_for
from recsys.ops.faults import fault_channel
from recsys.ops.id_map.torch import Chains
from recsys.ops.layout import Layout

_LINKED_AT_ONCE = 1 << 22


class HashMap:
    """`first_features` and `sections` go by table of the `layout`. See `kernels/id_map/arguments.py`."""

    def __init__(
        self,
        layout: Layout,
        first_features: Sequence[int],
        sections: Iterable[Section],
        device: torch.device,
        *,
        counted: bool = False,
    ) -> None:
        sections = list(sections)
        firsts = list(accumulate((section.slots for section in sections), initial=0))
        self.sections = [
            section._replace(first_node=first) for section, first in zip(sections, firsts, strict=False)
        ]
        self.layout, self._slots, self._counted = layout, firsts[-1], counted
        self.first_features = first_features
        self.entries: MapTensors = self._empty(device)
        self.move_to(device)

    # Tensors made under inference mode could not be changed in training.
    @torch.inference_mode(False)
    def _empty(self, device: torch.device) -> MapTensors:
        return MapTensors(
            torch.tensor(self.sections, device=device),
            torch.zeros((len(self.sections), len(Counters._fields)), dtype=torch.int64, device=device),
            torch.full((BUCKETS_PER_SLOT * self._slots,), -1, dtype=torch.int32, device=device),
            torch.zeros((self._slots, 2), dtype=torch.int64, device=device),
            torch.zeros(self._slots, dtype=torch.int32, device=device) if self._counted else None,
        )

    @torch.inference_mode(False)
    def move_to(self, device: torch.device) -> None:
        moved: Any = (None if part is None else part.to(device) for part in self.entries)
        self.entries = self._empty(device) if self.entries.counters.is_meta else MapTensors(*moved)
        self.device = self.entries.counters.device
        self._firsts = torch.tensor(self.first_features, device=device)

    def ids_of(self, bags: Bags) -> Ids:
        assert bags.offsets is not None
        return Ids(bags.ids.contiguous(), bags.offsets.contiguous(), self._firsts, bags.batch_size)

    def find(self, ids: Ids, dtype: torch.dtype) -> Found:
        self._check(ids)
        return id_map_for(self.device).find(self.entries, ids, dtype)

    def place(self, ids: Ids, *arguments: Any, **options: Any) -> tuple[Found, Moves]:
        """`place` in `torch.py` has the arguments."""
        self._check(ids)
        return id_map_for(self.device).place(self.entries, ids, *arguments, **options)

    def refusing(self, *, is_cache: bool) -> Overflow:
        return Overflow(*fault_channel(self.layout, self.device)[:3], int(is_cache))

    def _check(self, ids: Ids) -> None:
        name = self.layout.tables[0].name
        if ids.values.device != self.device:
            raise ValueError(f"table {name!r} is on {self.device}, but the ids are on {ids.values.device}")
        if ids.values.shape[0] > MOST_PLACED:
            raise ValueError(f"table {name!r}: one call takes at most {MOST_PLACED} ids; split the batch")

    def counters(self, table: int) -> Counters:
        """Waits for the device."""
        return Counters(*self.entries.counters[table].tolist())

    def ids(self, table: int) -> Tensor:
        """Those of the filled slots, in order. Waits for the device."""
        return Chains(self.entries, self.sections[table]).ids[: self.counters(table).filled]

    def state(self, table: int) -> dict[str, Tensor]:
        """Copies of all that `load` needs, for every slot. The chains follow from the ids."""
        chains = Chains(self.entries, self.sections[table])
        parts = {"ids": chains.ids, "stamps": chains.last_used, "books": self.entries.counters[table]}
        parts |= {} if chains.counts is None else {"counts": chains.counts}
        return {name: part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}

    def load(self, table: int, state: Mapping[str, Tensor]) -> None:
        """In place, for CUDA graphs. An empty `state` empties the table. Slots past its room are dropped."""
        chains = Chains(self.entries, self.sections[table])
        counters = Counters(*state["books"].tolist()) if state else Counters(0, 0, 0, 0, 0)
        filled = min(counters.filled, len(chains.ids))
        for name, part in (("ids", chains.ids), ("stamps", chains.last_used), ("counts", chains.counts)):
            if part is not None:
                part.zero_()
                if name in state:
                    part[:filled] = state[name][:filled]
        self.entries.counters[table] = torch.tensor(
            counters._replace(filled=filled, cursor=counters.cursor % max(filled, 1))
        )
        chains.heads.fill_(-1)
        for first in range(0, filled, _LINKED_AT_ONCE):
            chains.link(torch.arange(first, min(first + _LINKED_AT_ONCE, filled), device=self.device))


def only(table: int, values: Tensor, tables: Sequence[object]) -> Ids:
    """`values` as the ids of one of the `tables`."""
    return Ids(values, (torch.arange(len(tables) + 1, device=values.device) > table) * values.shape[0])
