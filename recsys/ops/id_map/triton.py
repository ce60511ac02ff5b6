"""Directories and their moves on our Triton kernels. `torch.py` documents the functions."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from recsys.kernels.common.launch import on_device
from recsys.kernels.id_map import moves as moving
from recsys.kernels.id_map import place as placing
from recsys.kernels.id_map.arguments import Entries, Found, Home, Moves
from recsys.kernels.id_map.moves import Span
from recsys.ops.embedding.triton import sort
from recsys.ops.streams import Beside

# A GPU reaches about this many pages of host memory at full speed. Rows that are scattered over more move
# up to twice as fast page by page.
TRANSLATED_PAGES = 512
# That order takes memory for the evicted rows: for at most one in this many ids.
IDS_PER_PARKED_ROW = 6
# From so many ids on, row-wise state moves beside such rows. They wait for translations, and it for the bus.
WORTH_A_STREAM = 2**20


def find(entries: Entries, *arguments: Any) -> Found:
    with on_device(entries.books.device):
        return placing.find(entries, *arguments)


def place(entries: Entries, *arguments: Any, **options: Any) -> tuple[Found, Moves]:
    with on_device(entries.books.device):
        return placing.place(entries, *arguments, **options)


def span_of(homes: Mapping[int, Home], entries: Entries) -> Span:
    return Span(homes, entries.sections.shape[0], entries.sections.device)


def renew(moves: Moves, span: Span, value: float, cache: Entries | None) -> None:
    with on_device(span.device):
        moving.renew(moves, span, value, cache)


def swap(moves: Moves, spans: Iterable[Span], *, many: bool) -> None:
    device, most = moves.entries.device, moves.entries.shape[0]
    scattered = [span for span in spans if many and span.pages > TRANSLATED_PAGES]
    with on_device(device), Beside(device) as beside:
        with beside.branch(moves) if scattered and most > WORTH_A_STREAM else nullcontext():
            for span in (span for span in spans if span not in scattered):
                moving.swap(moves, span)
        for span in scattered:
            parked, pages = moving.park(moves, span, most // IDS_PER_PARKED_ROW + 1)
            moving.copy(moves, span, parked, sort(pages, span.pages)[1])
