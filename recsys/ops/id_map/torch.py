"""Hash maps and their moves in vectorised PyTorch. Every id gets the slot that the kernels give it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recsys.kernels.common.arguments import NO_ROOM_REPORT
from recsys.kernels.id_map import arguments as e
from recsys.kernels.id_map.arguments import (
    Admission,
    Counters,
    Found,
    Ids,
    MapTensors,
    Moves,
    Overflow,
    RowStore,
    Section,
)
from recsys.ops.hashing import mix


def _hash(ids: Tensor) -> Tensor:
    return mix(mix(ids >> 32) ^ ids)


class Chains:
    """One table's part of `entries`, as views."""

    def __init__(self, entries: MapTensors, section: Section) -> None:
        first, last = section.first_node, section.first_node + section.slots
        self.heads = entries.heads[e.BUCKETS_PER_SLOT * first : e.BUCKETS_PER_SLOT * last]
        self.first_flag = section.first_flag
        self.ids = entries.nodes[first:last, 0]
        self.links, self.last_used = entries.nodes.view(torch.int32)[first:last, 2:].unbind(1)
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

    def touch(self, slots: Tensor, clock: int, *, is_use: bool) -> None:
        """A slot that is only held stays on probation."""
        last_used, now = self.last_used[slots], clock & e.STEP_MASK
        came_back = ((now - last_used) & e.STEP_MASK >= e.RECENT) & is_use
        self.last_used[slots] = now | (last_used & e.PROBATION).masked_fill(came_back, 0)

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


def _sections(entries: MapTensors) -> list[Section]:
    return [Section(*fields) for fields in entries.sections.tolist()]


def _search(
    entries: MapTensors, ids: Ids, dtype: torch.dtype, known: Tensor | None = None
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
            table_ids = ids.values[start:end].long()
            padding = (table_ids == section.padding) & bool(section.has_padding)
            wanted = ~padding if known is None else ~padding & (known[start:end] == 0)
            if section.limit:
                wanted &= (table_ids >= 0) & (table_ids < section.limit)
            slots = Chains(entries, section).find(table_ids).where(wanted, -1)
            absent = torch.where(padding, section.first_row, min(section.first_row, 1)) - 1
            rows[start:end] = torch.where(slots >= 0, slots + section.first_row, absent)
            missing[table] = (wanted & (slots < 0)).nonzero()[:, 0] + start
    return Found(rows, bounds.int()), missing


def find(entries: MapTensors, ids: Ids, dtype: torch.dtype) -> Found:
    """The rows of `ids`, as `dtype`. Changes nothing."""
    return _search(entries, ids, dtype)[0]


class _Assignment(NamedTuple):
    """What one table can do for its new ids."""

    positions: Tensor
    ranks: Tensor  # of each position's id among `ids`
    ids: Tensor  # distinct, in the order of their first positions
    slots: Tensor  # for the first of those, or for all
    window: int


def _assign(chains: Chains, counters: Counters, ids: Tensor, positions: Tensor, used: int) -> _Assignment:
    """`used` is at least the number of slots that were last used in the present step."""
    if not len(positions):
        return _Assignment(positions, positions, positions, positions, 0)
    distinct, inverse = ids[positions].long().unique(return_inverse=True)
    order = (
        torch.zeros_like(distinct)
        .scatter_reduce_(0, inverse, positions, "amin", include_self=False)
        .argsort()
    )
    free = min(len(chains.ids) - counters.filled, len(distinct))
    slots, lacking, size = torch.arange(free, device=ids.device) + counters.filled, len(distinct) - free, 0
    if lacking and counters.filled:
        size = min(e.WINDOW_FACTOR * lacking + e.LEAST_WINDOW + used, counters.filled)
        window = (torch.arange(size, device=ids.device) + counters.cursor) % counters.filled
        last_used = chains.last_used[window].long()
        ages = (counters.clock + 1 - last_used) & e.STEP_MASK
        coarse = (ages.float().view(torch.int32) >> 21) - 128 * 4
        coarse += last_used // e.PROBATION * e.PROBATION_CLASSES
        classes = torch.where(ages < e.RECENT, ages, coarse.clamp(max=e.AGE_CLASSES - 1))
        if evicted := min(lacking, int(classes.count_nonzero())):
            cut = classes.kthvalue(size - evicted + 1).values
            slots = torch.cat([slots, torch.cat([window[classes > cut], window[classes == cut]])[:evicted]])
    return _Assignment(positions, order.argsort()[inverse], distinct[order], slots, size)


def place(
    entries: MapTensors,
    ids: Ids,
    dtype: torch.dtype,
    held: Sequence[Found],
    overflow: Overflow,
    known: Tensor | None = None,
    admission: Admission | None = None,
) -> tuple[Found, Moves]:
    """`find`, after giving slots to the ids that have none.

    Args:
        held: Earlier calls whose slots must stay, like those of this one.
        known: Ids for which this is not 0 are passed over.
    """
    sections, counters = _sections(entries), [Counters(*fields) for fields in entries.counters.tolist()]
    found, missing = _search(entries, ids, dtype, known)
    calls, assignments = [(call.rows, call.bounds.tolist()) for call in (*held, found)], {}
    for table, positions in missing.items():
        section, chains = sections[table], Chains(entries, sections[table])
        used = [rows[bounds[table] : bounds[table + 1]].long() - section.first_row for rows, bounds in calls]
        for call in used:
            chains.touch(call[call >= 0], counters[table].clock + 1, is_use=call is used[-1])
        if admission is not None and section.admit_after > 1:
            count_rows = admission.count_rows[positions]
            positions = positions[
                (count_rows > 0) & (admission.counts[count_rows - 1] >= section.admit_after)
            ]
        assignments[table] = _assign(chains, counters[table], ids.values, positions, sum(map(len, used)))
    entries.counters[:, Counters._fields.index("clock")] += 1

    short = next(
        (table for table, assignment in assignments.items() if len(assignment.slots) < len(assignment.ids)),
        None,
    )
    flag, mailbox, sender, is_cache = overflow
    refused, moves = flag is not None and short is not None, [entries.nodes.new_empty((0, 4))]
    if mailbox is not None and flag is None and short is None:
        mailbox[0] = sender
    elif mailbox is not None and flag is not None and short is not None and not flag:
        slots, excess = sections[short].slots, len(assignments[short].ids) - len(assignments[short].slots)
        flag.fill_(1)
        mailbox.copy_(mailbox.new_tensor([NO_ROOM_REPORT, sender, short, slots + excess, slots, is_cache]))
    for table, assignment in assignments.items():
        section, chains, part = (
            sections[table],
            Chains(entries, sections[table]),
            slice(*calls[-1][1][table : table + 2]),
        )
        placed = assignment.positions[assignment.ranks < len(assignment.slots)]
        if len(placed) and not refused:
            moves.append(_accept(entries, table, chains, assignment))
            found.rows[placed] = (
                assignment.slots[assignment.ranks[assignment.ranks < len(assignment.slots)]]
                + section.first_row
            ).to(dtype)
        if chains.counts is not None:
            _count(chains.counts, found.rows[part] - section.first_row, 1)
        if admission is not None and section.admit_after > 1:
            if refused:  # Such a call has not occurred.
                _count(admission.counts, admission.count_rows[part] - 1, -1)
            else:
                admission.counts[admission.count_rows[placed] - 1] = 0
    joined = torch.cat(moves)
    return found, Moves(joined, joined.new_tensor([len(joined)], dtype=torch.int32))


def _count(counts: Tensor, slots: Tensor, amount: int) -> None:
    slots = slots[slots >= 0]
    counts.index_add_(0, slots, counts.new_full(slots.shape, amount))


def _accept(entries: MapTensors, table: int, chains: Chains, assignment: _Assignment) -> Tensor:
    filled, cursor, clock, admissions, evictions = entries.counters[table].tolist()
    slots, evicted = assignment.slots, assignment.slots < filled
    new, old, count = assignment.ids[: len(slots)], chains.ids[slots].where(evicted, -1), int(evicted.sum())
    if count:
        chains.unlink(slots[evicted])
        cursor = (cursor + assignment.window) % filled
    chains.ids[slots], chains.last_used[slots] = new, clock & e.STEP_MASK | chains.first_flag
    chains.link(slots)
    if chains.counts is not None:
        chains.counts[slots] = 0
    counters = Counters(
        filled + len(slots) - count, cursor, clock, admissions + len(slots), evictions + count
    )
    entries.counters[table] = entries.counters.new_tensor(counters)
    return torch.stack([torch.full_like(slots, table), slots, new, old], 1)


def plan_moves(stores: Mapping[int, RowStore], entries: MapTensors) -> Mapping[int, RowStore]:
    """What `renew` and `swap` take for one kind of tensor. `stores` go by table of `entries`."""
    return stores


def renew(moves: Moves, plan: Mapping[int, RowStore], value: float, cache: MapTensors | None) -> None:
    """Give each moved row its first values, or else `value`: in the cache if it is there."""
    for table, store in plan.items():
        _, slots, ids, _ = moves.records[moves.records[:, 0] == table].unbind(1)
        rows, rest = (slots - store.first_row) // store.row_step, (slots - store.first_row) % store.row_step
        in_shard = (rest == 0) & (rows >= 0) & (rows < len(store.rows))
        rows, ids = rows[in_shard], ids[in_shard]
        if store.first_values is None:
            values = rows.new_full((len(rows), *store.rows.shape[1:]), value, dtype=store.rows.dtype)
        else:
            columns = torch.arange(store.rows.shape[1], device=ids.device) + store.first_column
            values = store.first_values[
                mix(_hash(ids)[:, None] + columns // e.COLUMN_GROUP) % e.FIRST_VALUES, columns
            ]
        store.rows.data[rows.to(store.rows.device)] = values.to(store.rows.device)
        if cache is not None and store.cached is not None:
            slots = Chains(cache, _sections(cache)[store.section]).find(rows)
            store.cached.data[slots[slots >= 0]] = values[slots >= 0]


def order_moves(moves: Moves, plans: Iterable[Mapping[int, RowStore]]) -> Tensor | None:
    """An order in which `swap` moves many rows faster, if the backend has one. It touches no row."""
    return None


def swap(moves: Moves, plans: Iterable[Mapping[int, RowStore]], order: Tensor | None) -> None:
    """Write each evicted row to the host, and fetch the new one."""
    for table, store in (pair for plan in plans for pair in plan.items()):
        assert store.cached is not None
        _, slots, new, old = moves.records[moves.records[:, 0] == table].unbind(1)
        # Through `data`, because a row that only moves has not changed.
        rows, cached = store.rows.data, store.cached.data
        rows[old[old >= 0].cpu()] = cached[slots[old >= 0]].cpu()
        cached[slots] = rows[new.cpu()].to(cached.device)
