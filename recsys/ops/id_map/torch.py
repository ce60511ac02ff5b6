"""Directories and their moves in vectorised PyTorch. Every id gets the slot that the kernels give it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recsys.kernels.common.arguments import NO_ROOM_REPORT
from recsys.kernels.id_map import arguments as e
from recsys.kernels.id_map.arguments import Answer, Books, Entries, Found, Gate, Home, Ids, Moves, Section
from recsys.ops.hashing import mix


def _hash(ids: Tensor) -> Tensor:
    return mix(mix(ids >> 32) ^ ids)


class Chains:
    """One table's part of `entries`, as views."""

    def __init__(self, entries: Entries, section: Section) -> None:
        first, last = section.first_node, section.first_node + section.slots
        self.heads = entries.heads[e.BUCKETS_PER_SLOT * first : e.BUCKETS_PER_SLOT * last]
        self.ids = entries.nodes[first:last, 0]
        self.links, self.stamps = entries.nodes.view(torch.int32)[first:last, 2:].unbind(1)
        self.counts = None if entries.counts is None else entries.counts[first:last]

    def _buckets(self, ids: Tensor) -> Tensor:
        return (_hash(ids) >> 1) * len(self.heads) >> 31

    def find(self, ids: Tensor) -> Tensor:
        slots = self.heads[self._buckets(ids)].long()
        seeking = (slots >= 0).nonzero()[:, 0]
        while len(seeking := seeking[self.ids[slots[seeking]] != ids[seeking]]):
            slots[seeking] = following = self.links[slots[seeking]].long()
            seeking = seeking[following >= 0]
        return slots

    def stamp(self, slots: Tensor, clock: int, *, is_use: bool) -> None:
        """A slot that is only held stays on trial."""
        stamps, now = self.stamps[slots], clock & e.STAMP_MASK
        came_back = ((now - stamps) & e.STAMP_MASK >= e.RECENT) & is_use
        self.stamps[slots] = now | (stamps & e.ON_TRIAL).masked_fill(came_back, 0)

    def link(self, slots: Tensor) -> None:
        buckets, order = self._buckets(self.ids[slots]).sort()
        slots, same = slots[order], buckets[1:] == buckets[:-1]
        following = self.heads[buckets].long()
        following[:-1] = slots[1:].where(same, following[:-1])
        self.links[slots] = following.int()
        first = torch.cat([same.new_ones(min(len(slots), 1)), ~same])
        self.heads[buckets[first]] = slots[first].int()

    def unlink(self, slots: Tensor) -> None:
        """Takes their chains apart, and links the other members again."""
        buckets = self._buckets(self.ids[slots]).unique()
        members = [self.heads[buckets].long()]
        while len(last := members[-1]):
            following = self.links[last].long()
            members.append(following[following >= 0])
        self.heads[buckets] = -1
        chained = torch.cat(members)
        self.link(chained[~torch.isin(chained, slots)])


def _sections(entries: Entries) -> list[Section]:
    return [Section(*fields) for fields in entries.sections.tolist()]


def _search(
    entries: Entries, ids: Ids, dtype: torch.dtype, known: Tensor | None = None
) -> tuple[Found, dict[int, Tensor]]:
    """Also returns, by table, the positions of the ids that could have a slot and have none."""
    sections, firsts = _sections(entries), ids.firsts
    firsts = torch.arange(len(sections) + 1, device=ids.values.device) if firsts is None else firsts
    bounds = ids.offsets[firsts * ids.stride]
    if (bounds.diff() < 0).any() or bounds[0] < 0 or bounds[-1] > len(ids.values):
        bounds = torch.zeros_like(bounds)  # The lookup reports bad offsets.
    rows, missing = ids.values.to(dtype, copy=True), {}
    for table, (section, (start, end)) in enumerate(zip(sections, pairwise(bounds.tolist()), strict=True)):
        if section.slots:
            own = ids.values[start:end].long()
            padding = (own == section.padding) & bool(section.has_padding)
            wanted = ~padding if known is None else ~padding & (known[start:end] == 0)
            if section.limit:
                wanted &= (own >= 0) & (own < section.limit)
            slots = Chains(entries, section).find(own).where(wanted, -1)
            absent = torch.where(padding, section.first_row, min(section.first_row, 1)) - 1
            rows[start:end] = torch.where(slots >= 0, slots + section.first_row, absent)
            missing[table] = (wanted & (slots < 0)).nonzero()[:, 0] + start
    return Found(rows, bounds.int()), missing


def find(entries: Entries, ids: Ids, dtype: torch.dtype) -> Found:
    """The rows of `ids`, as `dtype`. Changes nothing."""
    return _search(entries, ids, dtype)[0]


class _Offer(NamedTuple):
    """What one table can do for its new ids."""

    positions: Tensor
    ranks: Tensor  # of each position's id among `ids`
    ids: Tensor  # distinct, in the order of their first positions
    slots: Tensor  # for the first of those, or for all
    window: int


def _offer(chains: Chains, books: Books, ids: Tensor, positions: Tensor, used: int) -> _Offer:
    """`used` is at least the number of slots that bear the present stamp."""
    if not len(positions):
        return _Offer(positions, positions, positions, positions, 0)
    distinct, inverse = ids[positions].long().unique(return_inverse=True)
    order = (
        torch.zeros_like(distinct)
        .scatter_reduce_(0, inverse, positions, "amin", include_self=False)
        .argsort()
    )
    free = min(len(chains.ids) - books.filled, len(distinct))
    slots, lacking, size = torch.arange(free, device=ids.device) + books.filled, len(distinct) - free, 0
    if lacking and books.filled:
        size = min(e.WINDOW_FACTOR * lacking + e.LEAST_WINDOW + used, books.filled)
        window = (torch.arange(size, device=ids.device) + books.hand) % books.filled
        stamps = chains.stamps[window].long()
        ages = (books.clock + 1 - stamps) & e.STAMP_MASK
        coarse = (ages.float().view(torch.int32) >> 21) - 128 * 4
        coarse += stamps // e.ON_TRIAL * e.TRIAL_CLASSES
        classes = torch.where(ages < e.RECENT, ages, coarse.clamp(max=e.AGE_CLASSES - 1))
        if evicted := min(lacking, int(classes.count_nonzero())):
            cut = classes.kthvalue(size - evicted + 1).values
            slots = torch.cat([slots, torch.cat([window[classes > cut], window[classes == cut]])[:evicted]])
    return _Offer(positions, order.argsort()[inverse], distinct[order], slots, size)


def place(
    entries: Entries,
    ids: Ids,
    dtype: torch.dtype,
    held: Sequence[Found],
    answer: Answer,
    known: Tensor | None = None,
    gate: Gate | None = None,
) -> tuple[Found, Moves]:
    """`find`, after giving slots to the ids that have none.

    Args:
        held: Earlier calls whose slots must stay, like those of this one.
        known: Ids for which this is not 0 are passed over.
    """
    sections, books = _sections(entries), [Books(*fields) for fields in entries.books.tolist()]
    found, missing = _search(entries, ids, dtype, known)
    calls, offers = [(call.rows, call.bounds.tolist()) for call in (*held, found)], {}
    for table, positions in missing.items():
        section, chains = sections[table], Chains(entries, sections[table])
        used = [rows[bounds[table] : bounds[table + 1]].long() - section.first_row for rows, bounds in calls]
        for call in used:
            chains.stamp(call[call >= 0], books[table].clock + 1, is_use=call is used[-1])
        if gate is not None and section.admit_after > 1:
            counters = gate.counters[positions]
            positions = positions[(counters > 0) & (gate.counts[counters - 1] >= section.admit_after)]
        offers[table] = _offer(chains, books[table], ids.values, positions, sum(map(len, used)))
    entries.books[:, Books._fields.index("clock")] += 1

    short = next((table for table, offer in offers.items() if len(offer.slots) < len(offer.ids)), None)
    flag, mailbox, sender, is_cache = answer
    refused, moves = flag is not None and short is not None, [entries.nodes.new_empty((0, 4))]
    if mailbox is not None and flag is None and short is None:
        mailbox[0] = sender
    elif mailbox is not None and flag is not None and short is not None and not flag:
        slots, excess = sections[short].slots, len(offers[short].ids) - len(offers[short].slots)
        flag.fill_(1)
        mailbox.copy_(mailbox.new_tensor([NO_ROOM_REPORT, sender, short, slots + excess, slots, is_cache]))
    for table, offer in offers.items():
        section, chains, own = (
            sections[table],
            Chains(entries, sections[table]),
            slice(*calls[-1][1][table : table + 2]),
        )
        placed = offer.positions[offer.ranks < len(offer.slots)]
        if len(placed) and not refused:
            moves.append(_accept(entries, table, chains, offer))
            found.rows[placed] = (
                offer.slots[offer.ranks[offer.ranks < len(offer.slots)]] + section.first_row
            ).to(dtype)
        if chains.counts is not None:
            _count(chains.counts, found.rows[own] - section.first_row, 1)
        if gate is not None and section.admit_after > 1:
            if refused:  # Such a call has not occurred.
                _count(gate.counts, gate.counters[own] - 1, -1)
            else:
                gate.counts[gate.counters[placed] - 1] = 0
    joined = torch.cat(moves)
    return found, Moves(joined, joined.new_tensor([len(joined)], dtype=torch.int32))


def _count(counts: Tensor, slots: Tensor, amount: int) -> None:
    slots = slots[slots >= 0]
    counts.index_add_(0, slots, counts.new_full(slots.shape, amount))


def _accept(entries: Entries, table: int, chains: Chains, offer: _Offer) -> Tensor:
    filled, hand, clock, admissions, evictions = entries.books[table].tolist()
    slots, evicted = offer.slots, offer.slots < filled
    new, old, count = offer.ids[: len(slots)], chains.ids[slots].where(evicted, -1), int(evicted.sum())
    if count:
        chains.unlink(slots[evicted])
        hand = (hand + offer.window) % filled
    mark = int(entries.sections[table, Section._fields.index("first_mark")])
    chains.ids[slots], chains.stamps[slots] = new, clock & e.STAMP_MASK | mark
    chains.link(slots)
    if chains.counts is not None:
        chains.counts[slots] = 0
    books = Books(filled + len(slots) - count, hand, clock, admissions + len(slots), evictions + count)
    entries.books[table] = entries.books.new_tensor(books)
    return torch.stack([torch.full_like(slots, table), slots, new, old], 1)


def span_of(homes: Mapping[int, Home], entries: Entries) -> Mapping[int, Home]:
    """What `renew` and `swap` take for one kind of tensor. `homes` go by table of `entries`."""
    return homes


def renew(moves: Moves, span: Mapping[int, Home], value: float, cache: Entries | None) -> None:
    """Give each moved row its first values, or else `value`: in the cache if it is there."""
    for table, home in span.items():
        _, slots, ids, _ = moves.entries[moves.entries[:, 0] == table].unbind(1)
        rows, rest = (slots - home.first_row) // home.row_step, (slots - home.first_row) % home.row_step
        own = (rest == 0) & (rows >= 0) & (rows < len(home.rows))
        rows, ids = rows[own], ids[own]
        if home.first_values is None:
            values = rows.new_full((len(rows), *home.rows.shape[1:]), value, dtype=home.rows.dtype)
        else:
            columns = torch.arange(home.rows.shape[1], device=ids.device) + home.first_column
            values = home.first_values[
                mix(_hash(ids)[:, None] + columns // e.COLUMN_GROUP) % e.FIRST_VALUES, columns
            ]
        home.rows.data[rows.to(home.rows.device)] = values.to(home.rows.device)
        if cache is not None and home.cached is not None:
            slots = Chains(cache, _sections(cache)[home.section]).find(rows)
            home.cached.data[slots[slots >= 0]] = values[slots >= 0]


def swap(moves: Moves, spans: Iterable[Mapping[int, Home]], *, many: bool) -> None:
    """Write each evicted row to the host, and fetch the new one. `many` says if many are expected."""
    for table, home in (pair for span in spans for pair in span.items()):
        assert home.cached is not None
        _, slots, new, old = moves.entries[moves.entries[:, 0] == table].unbind(1)
        # Through `data`, because a row that only moves has not changed.
        rows, cached = home.rows.data, home.cached.data
        rows[old[old >= 0].cpu()] = cached[slots[old >= 0]].cpu()
        cached[slots] = rows[new.cpu()].to(cached.device)
