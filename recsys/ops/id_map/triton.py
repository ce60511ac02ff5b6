"""Hash maps and their moves on our Triton kernels. `torch.py` documents the functions."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from recsys.kernels.common.launch import on_device
from recsys.kernels.id_map import moves as moving
from recsys.kernels.id_map import place as placing
from recsys.kernels.id_map.arguments import Found, MapTensors, Moves, RowStore
from recsys.kernels.id_map.moves import MovePlan
from recsys.ops.embedding.triton import sort
from recsys.ops.streams import SideStream

# A GPU reaches about this many pages of host memory at full speed. Rows that are scattered over more move
# up to twice as fast page by page.
TRANSLATED_PAGES = 512
# That order takes memory for the evicted rows: for at most one in this many ids.
IDS_PER_BUFFERED_ROW = 6
# From so many ids on, row-wise state moves beside such rows. They wait for translations, and it for the bus.
WORTH_A_STREAM = 2**20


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


def swap(moves: Moves, plans: Iterable[MovePlan], *, many: bool) -> None:
    device, most = moves.records.device, moves.records.shape[0]
    scattered = [plan for plan in plans if many and plan.pages > TRANSLATED_PAGES]
    with on_device(device), SideStream(device) as side_stream:
        with side_stream.branch(moves) if scattered and most > WORTH_A_STREAM else nullcontext():
            for plan in (plan for plan in plans if plan not in scattered):
                moving.swap(moves, plan)
        for plan in scattered:
            evicted, pages = moving.evict(moves, plan, most // IDS_PER_BUFFERED_ROW + 1)
            moving.copy(moves, plan, evicted, sort(pages, plan.pages)[1])
