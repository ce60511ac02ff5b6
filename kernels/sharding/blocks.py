"""Routing for whole tables, column shards and replicas: their features travel uncut, as runs of ids."""

import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import Bags
from ..common.geometry import aligned
from ..common.launch import launch
from ..common.rounding import round_nearest
from ..common.tiles import power_of_two
from .headers import (
    BAD,
    EXAMPLES,
    REFUSED,
    SECTIONS,
    STRETCH,
    TABLE_ROWS,
    WIDTH,
    cell,
    sharers_for,
    source_field,
)
from .messages import BlockMaps, Message

EXAMPLES_PER_PROGRAM = tl.constexpr(4)


@triton.jit(do_not_specialize=["kind", "batch_size", "sharers"])
def pack_kernel(words, frame, headers, origins, sources, slots, ids, offsets, kind, batch_size, sharers):
    slot, first_turn = tl.program_id(0) // sharers, tl.program_id(0) % sharers * STRETCH
    feature, rank = tl.load(slots + 4 * slot), tl.load(slots + 4 * slot + 1)
    first_slot, last_slot = tl.load(slots + 4 * slot + 2), tl.load(slots + 4 * slot + 3)
    feature_offsets, lane = offsets + feature * batch_size, tl.arange(0, STRETCH).to(tl.int64)
    start = tl.load(feature_offsets).to(tl.int32)
    count = tl.load(feature_offsets + batch_size).to(tl.int32) - start
    if (tl.load(headers + BAD) == 0) & (first_turn <= tl.maximum(count, batch_size)):
        before = tl.zeros_like(start)
        for first in range(first_slot, slot, 128):
            earlier = first + tl.arange(0, 128)
            bounds = offsets + tl.load(slots + 4 * earlier, earlier < slot, 0) * batch_size
            counts = tl.load(bounds + batch_size, earlier < slot, 0) - tl.load(bounds, earlier < slot, 0)
            before += tl.sum(counts).to(tl.int32)
        if (slot == last_slot) & (first_turn == 0):
            tl.store(headers + rank * WIDTH + kind, before + count)
        if (batch_size == cell(frame, rank, EXAMPLES)) & (before + count <= cell(frame, rank, kind)):
            section = cell(frame, rank, SECTIONS + kind)
            for first in range(first_turn, batch_size + 1, sharers * STRETCH):
                index = first + lane
                offset = tl.load(feature_offsets + index, index <= batch_size, 0) - start + before
                tl.store(
                    words + section + (slot - first_slot) * batch_size + index, offset, index <= batch_size
                )
            target = section + (last_slot + 1 - first_slot) * batch_size + 1 + before
            rows = source_field(sources, feature, TABLE_ROWS)
            for first in range(first_turn, count, sharers * STRETCH):
                index = first + lane
                row = tl.load(ids + start + index, index < count, 0)
                # Cut to 32 bits, an id outside the table could land in it.
                tl.store(words + target + index, tl.where((row >= 0) & (row < rows), row, -1), index < count)
                if origins is not None:
                    tl.store(origins + target + index, start + index, index < count)


def pack(maps: BlockMaps, sources: Tensor, bags: Bags, message: Message) -> None:
    sharers = sharers_for(bags.ids.shape[0], sources.shape[0], bags.batch_size)
    tensors = (*message, sources, maps.slots, bags.ids, bags.offsets)
    launch(pack_kernel, 4, maps.slots.shape[0] * sharers, tensors, maps.kind, bags.batch_size, sharers)


@triton.jit(do_not_specialize=["kind", "num_slots", "first_sender", "senders", "sharers"])
def merge_kernel(
    words, frame, headers, ids, offsets, origins, kind, num_slots, first_sender, senders, sharers,
    SENDERS: tl.constexpr,
):  # fmt: skip
    run, first_turn = tl.program_id(0) // sharers, tl.program_id(0) % sharers * STRETCH
    slot, sender = run // senders, run % senders
    frame += first_sender * WIDTH
    sound, lane = tl.load(headers + REFUSED) == 0, tl.arange(0, STRETCH).to(tl.int64)
    size, section = cell(frame, sender, EXAMPLES).to(tl.int32), cell(frame, sender, SECTIONS + kind)
    feature_offsets = words + section + slot * size
    start = tl.load(feature_offsets, sound, 0).to(tl.int32)
    count = tl.load(feature_offsets + size, sound, 0).to(tl.int32) - start
    if first_turn <= tl.maximum(count, size):
        other = tl.arange(0, SENDERS)
        sizes = tl.load(frame + other * WIDTH + EXAMPLES, other < senders, 0)
        sections = tl.load(frame + other * WIDTH + SECTIONS + kind, other < senders, 0)
        # Ahead of this run lie all senders' earlier slots, and earlier senders' share of this one.
        bags_ahead = tl.where(other < sender, slot + 1, slot) * sizes
        before = tl.sum(tl.load(words + sections + bags_ahead, sound & (other < senders), 0))
        first_bag = tl.sum(bags_ahead)
        for first in range(first_turn, size + 1, sharers * STRETCH):
            index = first + lane
            offset = tl.load(feature_offsets + index, sound & (index <= size), 0) - start + before
            tl.store(offsets + first_bag + index, offset, index <= size)
        source = section + num_slots * size + 1 + start
        for first in range(first_turn, count, sharers * STRETCH):
            index = first + lane
            tl.store(ids + before + index, tl.load(words + source + index, index < count), index < count)
            if origins is not None:
                tl.store(origins + before + index, source + index, index < count)


def merge(
    kind: int, num_slots: int, senders: range, message: Message, bags: Bags, origins: Tensor | None
) -> None:
    runs = num_slots * len(senders)
    sharers = sharers_for(bags.ids.shape[0], runs, bags.batch_size // len(senders))
    launch(
        merge_kernel, 4, runs * sharers, (*message[:3], bags.ids, bags.offsets, origins),
        kind, num_slots, senders.start, len(senders), sharers, SENDERS=power_of_two(len(senders)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_groups", "batch_size", "output_dim"])
def move_kernel(
    groups, blocks, output, num_groups, batch_size, output_dim,
    BACK: tl.constexpr, ALIGN: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(num_groups, GROUPS)
    group = (tl.program_id(0) % across * GROUPS + tl.arange(0, GROUPS))[:, None]
    known, within = group < num_groups, tl.arange(0, ALIGN)[None, :]
    first = tl.load(groups + 4 * group, known, 0).to(tl.int64) * batch_size
    first += tl.load(groups + 4 * group + 2, known, 0)
    width, column = tl.load(groups + 4 * group + 1, known, 0), tl.load(groups + 4 * group + 3, known, 0)
    moves = ()  # type: tuple
    for step in tl.static_range(EXAMPLES_PER_PROGRAM):
        example = (tl.program_id(0) // across * EXAMPLES_PER_PROGRAM + step).to(tl.int64)
        in_blocks = blocks + aligned(first + example * width, ALIGN) + within
        in_output = output + aligned(example * output_dim + column, ALIGN) + within
        live = known & (example < batch_size)
        if BACK:
            moves += ((in_blocks, tl.load(in_output, live), live),)
        else:
            moves += ((in_output, tl.load(in_blocks, live), live),)
    for step in tl.static_range(EXAMPLES_PER_PROGRAM):
        target, value, live = moves[step]
        if value.dtype != target.dtype.element_ty:
            value = round_nearest(value, target.dtype.element_ty)
        tl.store(target, value, live)


def move(maps: BlockMaps, blocks: Tensor, output: Tensor, back: bool) -> None:
    num_groups, (batch_size, output_dim) = maps.groups.shape[0], output.shape
    groups = min(power_of_two(num_groups), 128)
    warps = min(max(groups * maps.align // 256, 1), 4)
    launch(
        move_kernel, warps, -(-num_groups // groups) * -(-batch_size // EXAMPLES_PER_PROGRAM.value),
        (maps.groups, blocks, output), num_groups, batch_size, output_dim,
        BACK=back, ALIGN=maps.align, GROUPS=groups,
    )  # fmt: skip
