"""Checking a rank's ids, and the headers that tell all ranks whether everyone's message is sound."""

import triton
import triton.language as tl
from torch import Tensor

from ..common.arguments import REFUSAL_REPORT, Bags, FaultChannel
from ..common.faults import report
from ..common.launch import launch
from ..common.tiles import power_of_two
from . import messages
from .messages import Message, Source

(ROWS, REQUESTS, UNITS, BAD, FULL, EXAMPLES, TRAINED, WEIGHTED, IDS) = (
    tl.constexpr(word) for word in range(messages.ROWS, messages.HEADER)
)
COUNTS, HEADER, WIDTH = map(tl.constexpr, (messages.COUNTS, messages.HEADER, messages.WIDTH))
FIRST_UNIT, PART, SECTIONS = map(tl.constexpr, (messages.FIRST_UNIT, messages.PART, messages.SECTIONS))
FIRST_SERVED, REFUSED, REQUESTED = map(
    tl.constexpr, (messages.FIRST_SERVED, messages.REFUSED, messages.REQUESTED)
)
REFUSAL, SOURCE_FIELDS = tl.constexpr(REFUSAL_REPORT), tl.constexpr(len(Source._fields))
(TABLE_ROWS, PADDING, DIM, COLUMN, MODE, BLOCK_ROWS, INTERLEAVED, SHAREABLE, TABLE, FIRST_KEY) = (
    tl.constexpr(index) for index in range(SOURCE_FIELDS.value)
)
STRETCH = tl.constexpr(1024)  # of ids or offsets, that a program takes at a time


@triton.jit
def cell(matrix, rank, word):
    return tl.load(matrix + rank * WIDTH + word)


@triton.jit
def source_field(sources, feature, FIELD: tl.constexpr):
    return tl.load(sources + feature * SOURCE_FIELDS + FIELD)


def sharers_for(num_ids: int, features: int, batch_size: int) -> int:
    """Programs for each feature. Only the device knows which have many ids, so all get some to spare."""
    return max(2 * num_ids // features, batch_size) // STRETCH.value + 1


@triton.jit(do_not_specialize=["batch_size", "num_ids", "sharers"])
def check_kernel(
    sources, ids, offsets, headers, batch_size, num_ids, sharers, PADDED: tl.constexpr, STRICT: tl.constexpr
):
    feature, first_turn = tl.program_id(0) // sharers, tl.program_id(0) % sharers * STRETCH
    feature_offsets, lane = offsets + feature * batch_size, tl.arange(0, STRETCH).to(tl.int64)
    start, end = tl.load(feature_offsets).to(tl.int64), tl.load(feature_offsets + batch_size).to(tl.int64)
    wrong = (start < 0) | (end > num_ids) | ((feature == 0) & (start != 0))
    if not PADDED:
        wrong |= (feature == tl.num_programs(0) // sharers - 1) & (end != num_ids)
    bad = tl.full([STRETCH], 0, tl.int1) | wrong
    for first in range(first_turn, batch_size, sharers * STRETCH):
        live = first + lane < batch_size
        bad |= tl.load(feature_offsets + first + lane, live, 0) > tl.load(
            feature_offsets + first + lane + 1, live, 0
        )
    if STRICT:
        rows = source_field(sources, feature, TABLE_ROWS)
        count = tl.where(wrong | (start > end), 0, end - start).to(tl.int32)
        for first in range(first_turn, count, sharers * STRETCH):
            row = tl.load(ids + start + first + lane, first + lane < count, 0)
            bad |= (row < 0) | (row >= rows)
    if tl.max(bad.to(tl.int32)) > 0:
        tl.store(headers + BAD, 1)


def check(sources: Tensor, bags: Bags, headers: Tensor, strict: bool) -> None:
    features, num_ids = sources.shape[0], bags.ids.shape[0]
    sharers = sharers_for(num_ids, features, bags.batch_size)
    launch(
        check_kernel, 4, features * sharers, (sources, bags.ids, bags.offsets, headers),
        bags.batch_size, num_ids, sharers, PADDED=bags.padded, STRICT=strict,
    )  # fmt: skip


@triton.jit(do_not_specialize=["ranks", "unfit", "examples", "trained", "weighted", "num_ids"])
def write_headers_kernel(
    words, frame, headers, flag, ranks, unfit, examples, trained, weighted, num_ids, RANKS: tl.constexpr
):
    rank, word = tl.arange(0, RANKS)[:, None], tl.arange(0, WIDTH)[None, :]
    counted = (rank < ranks) & (word < COUNTS)
    header = tl.load(headers + rank * WIDTH + word, counted, 0)
    full = tl.max((header > tl.load(frame + rank * WIDTH + word, counted, 0)).to(tl.int32)) | unfit
    if flag is not None:
        full |= tl.load(flag)
    shared = (tl.load(headers + BAD), full, examples, trained, weighted, num_ids)
    for at in tl.static_range(HEADER - COUNTS):
        header = tl.where(word == COUNTS + at, shared[at], header)
    part = tl.load(frame + rank * WIDTH + PART, rank < ranks, 0)
    tl.store(words + part + word, tl.minimum(header, 2**31 - 1), (rank < ranks) & (word < HEADER))


def write_headers(message: Message, faults: FaultChannel | None, unfit: bool, *fields: int) -> None:
    ranks = message.frame.shape[0]
    launch(
        write_headers_kernel,
        4,
        1,
        (*message[:3], faults and faults.flag),
        ranks,
        int(unfit),
        *fields,
        RANKS=power_of_two(ranks),
    )


@triton.jit(do_not_specialize=["ranks", "sender"])
def read_headers_kernel(words, frame, headers, sent, flag, mailbox, ranks, sender, RANKS: tl.constexpr):
    rank, word = tl.arange(0, RANKS), tl.arange(0, WIDTH)[None, :]
    known = rank < ranks
    header = words + tl.load(frame + rank * WIDTH + PART, known, 0)
    copied = known[:, None] & (word < HEADER)
    tl.store(headers + rank[:, None] * WIDTH + word, tl.load(header[:, None] + word, copied, 0), copied)
    refused = tl.max(tl.load(header + BAD, known, 0) | tl.load(header + FULL, known, 0))
    tl.store(headers + REFUSED, refused)
    requested = tl.sum(tl.load(sent + rank * WIDTH + REQUESTS, known, 0))
    tl.store(headers + REQUESTED, tl.where(refused == 0, requested, 0))
    if flag is None:
        units = tl.load(header + UNITS, known, 0).to(tl.int64)
    else:
        units = tl.load(frame + rank * WIDTH + UNITS, known, 0)
        if refused != 0:
            report(flag, mailbox, REFUSAL, sender, 0, 0, 0, 0)
    tl.store(headers + rank * WIDTH + FIRST_SERVED, tl.cumsum(units, 0) - units, known)


def read_headers(message: Message, sent: Tensor, faults: FaultChannel | None) -> None:
    ranks, (flag, mailbox, sender) = message.frame.shape[0], faults[:3] if faults else (None, None, 0)
    launch(
        read_headers_kernel,
        4,
        1,
        (*message[:3], sent, flag, mailbox),
        ranks,
        sender,
        RANKS=power_of_two(ranks),
    )
