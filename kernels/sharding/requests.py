"""Routing for row shards: sorting a rank's ids into requests, and tracing the requests that arrive."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import Bags, Trace
from ..common.geometry import FIRST_KEY as FIRST_SERVED_KEY
from ..common.geometry import MAX, Geometry, field
from ..common.launch import launch
from ..common.rounding import mix
from ..embedding.trace import bags_of
from . import messages
from .headers import (
    BLOCK_ROWS,
    DIM,
    FIRST_KEY,
    FIRST_SERVED,
    FIRST_UNIT,
    INTERLEAVED,
    MODE,
    PADDING,
    REFUSED,
    REQUESTS,
    ROWS,
    SECTIONS,
    SHAREABLE,
    TABLE,
    TABLE_ROWS,
    UNITS,
    WIDTH,
    cell,
    source_field,
)
from .messages import Message, RequestMap, RowMaps

FOLLOWS, UNUSED, MOST_SHARERS = map(tl.constexpr, (messages.FOLLOWS, messages.UNUSED, messages.MOST_SHARERS))
BLOCK = tl.constexpr(512)
LOW = tl.constexpr(2**32 - 1)


@triton.jit
def _shard_and_row(sources, feature, row, ranks, SHORT: tl.constexpr):
    interleaved = source_field(sources, feature, INTERLEAVED) != 0
    divisor = tl.where(interleaved, ranks, tl.maximum(source_field(sources, feature, BLOCK_ROWS), 1))
    if SHORT:  # 64-bit division is slow
        row, divisor = row.to(tl.int32), divisor.to(tl.int32)
    whole, rest = row // divisor, row % divisor
    return tl.where(interleaved, rest, whole), tl.where(interleaved, whole, rest)


@triton.jit
def _program_ids(sources, ids, offsets, ranks, batch_size, num_bags, num_ids, SHORT: tl.constexpr):
    """This program's ids: their positions and bags, whether a shard is asked for them, its rank and row."""
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    row = tl.load(ids + position, position < num_ids, 0)
    bag, used = bags_of(offsets, position, first, num_bags + 1, num_bags, num_ids, BLOCK)
    feature = bag // batch_size
    used &= (row >= 0) & (row < source_field(sources, feature, TABLE_ROWS))
    used &= (row != source_field(sources, feature, PADDING)) & (
        source_field(sources, feature, BLOCK_ROWS) > 0
    )
    rank, row = _shard_and_row(sources, feature, row, ranks, SHORT)
    return position, bag, used, rank, row


@triton.jit
def _is_new(seen, start, count, value, used, HALF: tl.constexpr):
    """Sets each `value`'s bit in one half of `count` words. Of equal values, just one finds it clear."""
    hashed = mix(value.to(tl.uint32))
    word, bit = seen + start + hashed % count.to(tl.uint32), (mix(hashed) & 31).to(tl.int64) + 32 * HALF
    # Atomics would queue up on the words of hot rows.
    used &= (tl.load(word, used, 0, cache_modifier=".cg") >> bit) & 1 == 0
    before = tl.atomic_or(word, tl.full(bit.shape, 1, tl.int64) << bit, used, sem="relaxed")
    return (used & ((before >> bit) & 1 == 0)).to(tl.int32)


@triton.jit(do_not_specialize=["ranks", "batch_size", "num_bags", "num_ids"])
def count_savings_kernel(
    sources, ids, offsets, savings, ranks, batch_size, num_bags, num_ids, SHORT: tl.constexpr
):
    """Adds up, for each feature, the requests that sharing rows would save, times MOST_SHARERS.

    After those sums comes a word for each id, where distinct rows and partial sums are counted by their
    hashes. That misses up to 2% of both, the same in every run.
    """
    _position, bag, used, rank, row = _program_ids(
        sources, ids, offsets, ranks, batch_size, num_bags, num_ids, SHORT
    )
    feature, seen = bag // batch_size, savings + num_bags // batch_size
    start, end = tl.load(offsets + feature * batch_size), tl.load(offsets + (feature + 1) * batch_size)
    used &= (start >= 0) & (start < end) & (end <= num_ids) & (source_field(sources, feature, SHAREABLE) != 0)
    count = tl.where(used, end - start, 1)
    rows = _is_new(seen, start, count, row * ranks + rank, used, 0)
    sums = _is_new(seen, start, count, bag * ranks + rank, used, 1)
    sums = tl.where(source_field(sources, feature, MODE) == MAX, 1, sums)
    saved = tl.where(used, MOST_SHARERS * sums - (MOST_SHARERS - 1) * rows - 1, 0)
    for each in range(tl.min(feature), tl.max(tl.where(used, feature, -1)) + 1):
        tl.atomic_add(savings + each, tl.sum(tl.where(feature == each, saved, 0)).to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["ranks", "span", "batch_size", "num_bags", "num_ids", "weighted"])
def key_kernel(
    sources, ids, offsets, savings, keys, bags, ranks, span: tl.int64, batch_size, num_bags, num_ids, weighted
):
    """All of a feature's ids on one rank get one key, unless equal ids are to share a request."""
    position, bag, used, rank, row = _program_ids(
        sources, ids, offsets, ranks, batch_size, num_bags, num_ids, keys.dtype.element_ty == tl.int32
    )
    feature = bag // batch_size
    shared = (source_field(sources, feature, SHAREABLE) != 0) & (weighted == 0)
    if savings is not None:
        # Spare room after the ids must not change the choice.
        shared &= (tl.load(savings + feature) >= 0) | (tl.load(offsets + num_bags) <= num_bags)
    key = rank * span + source_field(sources, feature, FIRST_KEY) + tl.where(shared, row + 1, 0)
    tl.store(keys + position, tl.where(used, key, ranks * span), position < num_ids)
    tl.store(bags + position, bag, position < num_ids)


@triton.jit
def _sorted_id(sources, keys, order, bags, index, ranks, span, batch_size, num_ids):
    live = index < num_ids
    key, position = tl.load(keys + index, live, 0), tl.load(order + index, live, 0)
    rank, bag = key // span.to(key.dtype), tl.load(bags + position)
    shared = key != rank * span + source_field(sources, bag // batch_size, FIRST_KEY)
    return key, position, rank, bag, bag // batch_size, live & (rank < ranks), shared


@triton.jit(do_not_specialize=["ranks", "span", "batch_size", "num_ids"])
def mark_kernel(
    sources, keys, order, bags, marks, ranks, span: tl.int64, batch_size, num_ids, UNIT: tl.constexpr
):
    """After a zero: for each sorted id, whether it is sent, above whether it starts a request.

    Then the units that it asks for, unless all dims are equal and UNIT is 0.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, _position, _rank, bag, feature, used, shared = _sorted_id(
        sources, keys, order, bags, index, ranks, span, batch_size, num_ids
    )
    follows = used & (index > 0)
    other_bag = bag != tl.load(bags + tl.load(order + index - 1, follows, 0))
    # Only the bag's own rank can break a tie between maxima, so it asks for each id alone.
    cut = tl.where(
        shared, index % MOST_SHARERS == 0, other_bag | (source_field(sources, feature, MODE) == MAX)
    )
    leads = used & (cut | (key != tl.load(keys + index - 1, follows, -1)))
    sent = leads | (used & ~shared)
    tl.store(marks + index, 0, index == 0)
    tl.store(marks + 1 + index, (sent.to(tl.int64) << 32) | leads.to(tl.int64), index < num_ids)
    if UNIT > 0:
        units = tl.where(leads, source_field(sources, feature, DIM) // UNIT, 0)
        tl.store(marks + 1 + num_ids + index, units, index < num_ids)


@triton.jit(do_not_specialize=["ranks", "span", "batch_size", "num_ids"])
def write_requests_kernel(
    words, frame, headers, origins, places, bags, order, firsts, sources, ids, keys, sums, bounds,
    ranks, span: tl.int64, batch_size, num_ids, UNIT: tl.constexpr, FIXED: tl.constexpr,
):  # fmt: skip
    """`sums` are the running sums of the marks, and `bounds` the first sorted id of each rank."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, position, rank, _bag, feature, used, shared = _sorted_id(
        sources, keys, order, bags, index, ranks, span, batch_size, num_ids
    )
    rank = tl.where(used, rank, 0)
    bound = tl.load(bounds + rank)
    total, ahead = tl.load(sums + index + 1, used, 0), tl.load(sums + bound)
    mark = total - tl.load(sums + index, used, 0)
    sent, leads = (mark >> 32) != 0, (mark & 1) != 0
    # These count from the start of the rank's part, up to and with this id.
    part_ids, part_requests = (total - ahead) >> 32, (total - ahead) & LOW
    part_units, first_unit, place = part_requests, ahead & LOW, part_requests - 1
    if UNIT > 0:
        part_units = tl.load(sums + num_ids + index + 1, used, 0) - tl.load(sums + num_ids + bound)
        first_unit = tl.load(sums + num_ids + bound) - tl.load(sums + num_ids)
        place = part_units - source_field(sources, feature, DIM) // UNIT
    if FIXED:
        first_unit = cell(frame, rank, FIRST_UNIT)
    marked = tl.where(used, tl.where(shared | leads, first_unit + place, FOLLOWS), UNUSED)
    tl.store(places + position, marked, index < num_ids)
    tl.store(firsts + (total & LOW) - 1, index, leads)
    tl.store(firsts + (total & LOW), index + 1, index + 1 == tl.load(bounds + ranks))
    last = used & (index + 1 == tl.load(bounds + rank + 1))
    tl.store(headers + rank * WIDTH + ROWS, part_ids, last)
    tl.store(headers + rank * WIDTH + REQUESTS, part_requests, last)
    tl.store(headers + rank * WIDTH + UNITS, part_units, last)

    section, room = cell(frame, rank, SECTIONS + ROWS), cell(frame, rank, REQUESTS)
    request, leads = words + section + part_requests - 1, leads & (part_requests <= room)
    tl.store(request, part_ids - 1, leads)
    tl.store(request + room, place, leads)
    tl.store(request + 2 * room, source_field(sources, feature, TABLE), leads)
    target, sent = section + 3 * room + part_ids - 1, sent & (part_ids <= cell(frame, rank, ROWS))
    _, row = _shard_and_row(sources, feature, tl.load(ids + position, sent, 0), ranks, key.dtype == tl.int32)
    tl.store(words + target, row, sent)
    if origins is not None:
        tl.store(origins + target, position, sent)


def keys_of(maps: RowMaps, bags: Bags) -> tuple[Tensor, Tensor]:
    num_ids, num_bags = bags.ids.shape[0], maps.sources.shape[0] * bags.batch_size
    keys, id_bags = maps.rank_keys.new_empty(num_ids), bags.ids.new_empty(num_ids, dtype=torch.int32)
    inputs, sizes = (maps.sources, bags.ids, bags.offsets), (bags.batch_size, num_bags, num_ids)
    programs, ranks, savings = -(-num_ids // BLOCK.value), maps.rank_keys.shape[0] - 1, None
    weighted = bags.per_sample_weights is not None
    if num_ids > num_bags and not weighted:
        savings = maps.sources.new_zeros(maps.sources.shape[0] + num_ids)
        launch(
            count_savings_kernel,
            4,
            programs,
            (*inputs, savings),
            ranks,
            *sizes,
            SHORT=keys.dtype == torch.int32,
        )
    launch(
        key_kernel, 4, programs, (*inputs, savings, keys, id_bags), ranks, maps.span, *sizes, int(weighted)
    )
    return keys, id_bags


def write_requests(
    maps: RowMaps, bags: Bags, keys: Tensor, request_map: RequestMap, message: Message, fixed: bool
) -> None:
    num_ids, unit = keys.shape[0], 0 if maps.unit == max(maps.dims) else maps.unit
    programs = -(-num_ids // BLOCK.value)
    numbers = (maps.rank_keys.shape[0] - 1, maps.span, bags.batch_size, num_ids)
    marks = message.headers.new_empty(1 + num_ids * (2 if unit else 1))
    launch(
        mark_kernel,
        4,
        programs,
        (maps.sources, keys, request_map.order, request_map.bags, marks),
        *numbers,
        UNIT=unit,
    )
    found = (maps.sources, bags.ids, keys, marks.cumsum_(0), torch.searchsorted(keys, maps.rank_keys))
    launch(
        write_requests_kernel, 4, programs, (*message, *request_map, *found), *numbers, UNIT=unit, FIXED=fixed
    )


@triton.jit
def section_of(frame, headers, sender):
    """Where a sender's requests start, the room for them, and how many requests and ids have come."""
    sound = tl.load(headers + REFUSED) == 0
    requests, ids = cell(headers, sender, REQUESTS).to(tl.int32), cell(headers, sender, ROWS).to(tl.int32)
    section, room = cell(frame, sender, SECTIONS + ROWS), cell(frame, sender, REQUESTS)
    return section, room, tl.where(sound, requests, 0), tl.where(sound, ids, 0)


@triton.jit(do_not_specialize=["num_keys", "room_for_ids"])
def trace_requests_kernel(
    words,
    frame,
    headers,
    features,
    keys,
    bags,
    origins,
    num_keys: tl.int64,
    room_for_ids,
    TABLES: tl.constexpr,
):
    blocks = tl.cdiv(room_for_ids, BLOCK)
    sender, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    section, room, num_requests, num_ids = section_of(frame, headers, sender)
    index, requests = first + tl.arange(0, BLOCK), words + section
    key, bag = tl.zeros([BLOCK], tl.int64) + num_keys, tl.zeros([BLOCK], tl.int64)
    if first < num_ids:
        request, used = bags_of(requests, index, first, num_requests, num_requests, num_ids, BLOCK)
        table, row = tl.load(requests + 2 * room + request), tl.load(requests + 3 * room + index, used, 0)
        key = tl.where(used, field(features, table, FIRST_SERVED_KEY) + row, key)
        bag = (cell(headers, sender, FIRST_SERVED) + tl.load(requests + room + request)) * TABLES + table
    target, live = sender * room_for_ids + index, index < room_for_ids
    tl.store(keys + target, key, live)
    tl.store(bags + target, bag, live)
    if origins is not None:
        tl.store(origins + target, section + 3 * room + index, live)


def trace_requests(geometry: Geometry, message: Message, trace: Trace, origins: Tensor | None) -> None:
    ranks = message.frame.shape[0]
    room = trace.keys.shape[0] // ranks
    launch(
        trace_requests_kernel, 4, ranks * -(-room // BLOCK.value),
        (*message[:3], geometry.matrix, trace.keys, trace.bags, origins),
        geometry.num_keys, room, TABLES=len(geometry.features),
    )  # fmt: skip
