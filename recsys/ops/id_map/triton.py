"""Hash maps and their moves on our Triton kernels. `torch.py` documents the functions."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from recsys.kernels.common.launch import on_device
from recsys.kernels.id_map import moves as moving
from recsys.kernels.id_map import place as placing
from recsys.kernels.id_map.arguments import Found, MapTensors, Moves, RowStore
from recsys.kernels.id_map.moves import MovePlan
from recsys.ops.embedding.triton import sort
from recsys.ops.streams import SideStream

# A GPU reaches about this many pages of host memory at full speed. Rows that are scattered over more move
# up to twice as fast page by page.
TRANSLATED_PAGES = 2**30 // moving.PAGE
# That order takes memory for the evicted rows: for at most one in this many ids.
IDS_PER_BUFFERED_ROW = 6


def find(entries: MapTensors, *arguments: Any) -> Found:
    with on_device(entries.counters.device):
        return placing.find(entries, *arguments)


def place(entries: MapTensors, *arguments: Any, **options: Any) -> tuple[Found, Moves]:
    with on_device(entries.counters.device):
        return placing.place(entries, *arguments, **options)


def plan_moves(stores: Mapping[int, RowStore], entries: MapTensors) -> MovePlan:
    return MovePlan(stores, entries.sections.shape[0], entries.sections.device)


def renew(moves: Moves, plan: MovePlan, value: float, cache: MapTensors | None) -> None:
    with on_device(plan.device):
        moving.renew(moves, plan, value, cache)


def order_moves(moves: Moves, plans: Iterable[MovePlan]) -> Tensor | None:
    largest = max(plans, key=lambda plan: plan.pages)
    if largest.pages <= TRANSLATED_PAGES:
        return None
    with on_device(largest.device):
        pages = moving.pages_of(moves, largest, moves.records.shape[0] // IDS_PER_BUFFERED_ROW + 1)
    return sort(pages, largest.pages)[1]


def swap(moves: Moves, plans: Iterable[MovePlan], order: Tensor | None) -> None:
    with on_device(device := moves.records.device), SideStream(device, urgent=1) as side_stream:
        # Row-wise state hardly loads the bus, so it moves beside the rows.
        for plan in sorted(plans, key=lambda plan: plan.pages):
            if order is None:
                moving.swap(moves, plan)
                continue
            with side_stream.branch(moves, order) if plan.pages <= TRANSLATED_PAGES else nullcontext():
                moving.copy(moves, plan, moving.evict(moves, plan, len(order) // 2), order)
