"""The vectors of row shards: serving requests, pooling the results, and the gradient of that pooling."""

from collections.abc import Sequence
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..common import tiles
from ..common.arguments import Bags
from ..common.geometry import (
    MAX,
    MEAN,
    WEIGHT,
    Geometry,
    aligned,
    dim_of,
    distances,
    keep_if_captured,
    locate,
    place,
)
from ..common.launch import launch
from ..common.rounding import round_nearest
from ..common.rows import spread, thread_columns, thread_row
from .headers import COLUMN, DIM, FIRST_SERVED, MODE, REFUSED, REQUESTED, cell, source_field
from .messages import Message, RequestMap, RowMaps
from .requests import FOLLOWS, UNUSED, section_of

_tile = cache(tiles.for_pooling)


@triton.jit(do_not_specialize=["blocks"])
def serve_kernel(
    words, frame, headers, scales, weights, features, places, vectors, blocks,
    UNIT: tl.constexpr, COMMON_DIM: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = tl.float64 if weights.dtype.element_ty == tl.float64 else tl.float32
    sender, request = tl.program_id(0) // blocks, tl.program_id(0) % blocks * TILE.rows + thread_row(TILE)
    section, room, num_requests, num_ids = section_of(frame, headers, sender)
    live, entry = request < num_requests, words + section + request
    start = tl.load(entry, live, 0).to(tl.int32)
    length = tl.where(live, tl.load(entry + 1, request + 1 < num_requests, num_ids).to(tl.int32) - start, 0)
    target = spread(cell(headers, sender, FIRST_SERVED) + tl.load(entry + room, live, 0), TILE) * UNIT
    table = tl.load(entry + 2 * room, live, 0).to(tl.int32)
    dim = dim_of(features, spread(table, TILE), COMMON_DIM, ALIGN)
    base, first_id = aligned(spread(place(places, table, WEIGHT), TILE), ALIGN), section + 3 * room + start
    widest = COMMON_DIM if COMMON_DIM > 0 else tl.max(dim)
    for first_column in range(0, widest, TILE.lanes * TILE.vector * TILE.parts):
        columns = first_column + thread_columns(TILE)
        total = tl.zeros(columns.shape, COMPUTE)
        for step in range(0, tl.max(length), TILE.unroll):
            for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
                used, at = step + ahead < length, first_id + step + ahead
                row = spread(tl.load(words + at, used, 0), TILE).to(tl.int64)
                value = tl.load(
                    weights + base + row * dim + columns, spread(used, TILE) & (columns < dim), 0.0
                )
                value = value.to(COMPUTE)
                if scales is not None:
                    value *= spread(tl.load(scales + at, used, 0.0), TILE)
                total += value
        total = round_nearest(total, vectors.dtype.element_ty)
        tl.store(vectors + target + columns, total, spread(live, TILE) & (columns < dim))


def serve(
    geometry: Geometry,
    message: Message,
    weights: Sequence[Tensor],
    room: tuple[int, int],
    scales: Tensor | None,
    vectors: Tensor,
) -> None:
    base, starts = distances(weights)
    places, (ids, requests) = locate(geometry, geometry.tables, starts), room
    vector = min(places.align, 16 // base.element_size())
    tile = _tile(geometry.dims, vector, "one" if ids < 2 * requests else "fixed")
    blocks = -(-requests // tile.rows)
    keep_if_captured(geometry, places)
    launch(
        serve_kernel, tile.warps, message.frame.shape[0] * blocks,
        (*message[:3], scales, base, geometry.matrix, places.matrix, vectors), blocks,
        UNIT=vectors.shape[1], COMMON_DIM=places.common_dim, ALIGN=places.align, TILE=tile,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch_size"])
def combine_kernel(
    sources, members, headers, places, offsets, vectors, output, counts, winners, batch_size,
    OUTPUT_DIM: tl.constexpr, UNIT: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = tl.float64 if vectors.dtype.element_ty == tl.float64 else tl.float32
    blocks = tl.cdiv(batch_size, TILE.rows)
    feature = tl.load(members + tl.program_id(0) // blocks)
    example = tl.program_id(0) % blocks * TILE.rows + thread_row(TILE)
    live, bag = example < batch_size, feature * batch_size + example
    sound = live & (tl.load(headers + REFUSED) == 0)
    start = tl.load(offsets + bag, sound, 0).to(tl.int32)
    length = tl.load(offsets + bag + 1, sound, 0).to(tl.int32) - start
    dim, mode = (
        aligned(source_field(sources, feature, DIM).to(tl.int32), ALIGN),
        source_field(sources, feature, MODE),
    )
    target = spread(example, TILE).to(tl.int64) * OUTPUT_DIM + aligned(
        source_field(sources, feature, COLUMN), ALIGN
    )
    for first_column in range(0, dim, TILE.lanes * TILE.vector * TILE.parts):
        columns = first_column + thread_columns(TILE)
        pooled, winner = tl.zeros(columns.shape, COMPUTE), tl.full(columns.shape, -1, tl.int32)
        count = tl.zeros_like(start)
        for step in range(0, tl.max(length), TILE.unroll):
            for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
                position = start + step + ahead
                unit = tl.load(places + position, step + ahead < length, UNUSED)
                used = spread(unit > FOLLOWS, TILE)
                cells = vectors + spread(unit, TILE).to(tl.int64) * UNIT + columns
                value = tl.load(cells, used & (columns < dim), 0.0).to(COMPUTE)
                if winners is not None:
                    beats = (value > pooled) | ((value != value) & (pooled == pooled))
                    wins = used & (beats | spread(count == 0, TILE))
                    winner = tl.where(wins, spread(position, TILE), winner)
                    pooled = tl.where(mode == MAX, tl.where(wins, value, pooled), pooled + value)
                else:
                    pooled += value
                count += (unit != UNUSED).to(tl.int32)
        if counts is not None:
            count = tl.where(mode == MEAN, tl.maximum(count, 1), 1)
            pooled /= spread(count.to(COMPUTE), TILE)
            tl.store(counts + bag, count, live)
        mask = spread(live, TILE) & (columns < dim)
        tl.store(output + target + columns, round_nearest(pooled, output.dtype.element_ty), mask)
        if winners is not None:
            tl.store(winners + target + columns, winner, mask)


def combine(
    maps: RowMaps,
    bags: Bags,
    request_map: RequestMap,
    headers: Tensor,
    vectors: Tensor,
    results: tuple[Tensor, Tensor | None, Tensor | None],
) -> None:
    sizes = tiles.guess_sizes(bags.ids.shape[0], maps.sources.shape[0], bags.batch_size)
    tile = _tile(maps.dims, min(maps.align, 4), sizes)
    launch(
        combine_kernel, tile.warps, len(maps.dims) * -(-bags.batch_size // tile.rows),
        (maps.sources, maps.members, headers, request_map.places, bags.offsets, vectors, *results),
        bags.batch_size, OUTPUT_DIM=results[0].shape[1], UNIT=maps.unit, ALIGN=maps.align, TILE=tile,
    )  # fmt: skip


@triton.jit
def _share(terms, index, used, first_bag, cells, mask, is_max, TILE: tl.constexpr, COMPUTE: tl.constexpr):
    """What the bags of the sorted ids at `index` add to the gradients of their requests."""
    order, bags, gradient, counts, winners, OUTPUT_DIM = terms
    position = tl.load(order + index, used, 0)
    bag = tl.load(bags + position, used, 0)
    cells, mask = cells + spread(bag - first_bag, TILE).to(tl.int64) * OUTPUT_DIM, mask & spread(used, TILE)
    term = tl.load(gradient + cells, mask, 0.0).to(COMPUTE)
    if winners is not None:
        won = tl.load(winners + cells, mask & is_max, 0) == spread(position, TILE)
        term = tl.where(won | ~is_max, term, 0.0)
    if counts is not None:
        term /= spread(tl.load(counts + bag, used, 1).to(COMPUTE), TILE)
    return term


@triton.jit(do_not_specialize=["batch_size"])
def spread_kernel(
    sources, headers, places, bags, order, firsts, vectors, gradient, counts, winners, batch_size,
    OUTPUT_DIM: tl.constexpr, UNIT: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COMPUTE: tl.constexpr = tl.float64 if vectors.dtype.element_ty == tl.float64 else tl.float32
    request = tl.program_id(0) * TILE.rows + thread_row(TILE)
    live = request < tl.load(headers + REQUESTED)
    start = tl.load(firsts + request, live, 0)
    length = tl.load(firsts + request + 1, live, 0) - start
    position = tl.load(order + start, live, 0)
    # The ids of a partial sum are all in the bag of the first.
    second = tl.load(places + tl.load(order + start + 1, length > 1, 0), length > 1, 0)
    length = tl.where(second == FOLLOWS, 1, length)
    feature = tl.load(bags + position, live, 0) // batch_size
    dim = aligned(spread(source_field(sources, feature, DIM).to(tl.int32), TILE), ALIGN)
    column = aligned(spread(source_field(sources, feature, COLUMN), TILE), ALIGN)
    is_max = spread(source_field(sources, feature, MODE) == MAX, TILE)
    target = spread(tl.load(places + position, live, 0), TILE).to(tl.int64) * UNIT
    terms, first_bag = (order, bags, gradient, counts, winners, OUTPUT_DIM), feature * batch_size
    for first_column in range(0, tl.max(dim), TILE.lanes * TILE.vector * TILE.parts):
        columns = first_column + thread_columns(TILE)
        cells, mask = column + columns, spread(live, TILE) & (columns < dim)
        total = _share(terms, start, live, first_bag, cells, mask, is_max, TILE, COMPUTE)
        for step in range(1, tl.max(length), TILE.unroll):
            for ahead in tl.static_range(tl.constexpr(TILE.unroll)):
                index, used = start + step + ahead, step + ahead < length
                total += _share(terms, index, used, first_bag, cells, mask, is_max, TILE, COMPUTE)
        tl.store(vectors + target + columns, round_nearest(total, vectors.dtype.element_ty), mask)


def spread_gradient(
    maps: RowMaps,
    request_map: RequestMap,
    headers: Tensor,
    requests: int,
    vectors: Tensor,
    results: tuple[Tensor, Tensor | None, Tensor | None],
) -> None:
    tile, (batch_size, output_dim) = _tile(maps.dims, min(maps.align, 4), "fixed"), results[0].shape
    launch(
        spread_kernel, tile.warps, -(-requests // tile.rows),
        (maps.sources, headers, *request_map, vectors, *results), batch_size,
        OUTPUT_DIM=output_dim, UNIT=maps.unit, ALIGN=maps.align, TILE=tile,
    )  # fmt: skip
