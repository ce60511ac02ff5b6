"""Routing sharded tables' ids and vectors in PyTorch. `kernels/sharding/messages.py` gives the format."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.kernels.common.arguments import Bags, FaultChannel, Trace, compute_dtype
from recsys.kernels.sharding import messages as m
from recsys.kernels.sharding.messages import BlockMaps, Message, RequestMap, RowMaps, Source
from recsys.ops.embedding.torch_pooling import max_bags, sum_bags
from recsys.ops.layout import Layout
from recsys.tables import MODES

Results = tuple[Tensor, Tensor | None, Tensor | None]  # the output or its gradient, counts and winners


def _offsets(bags: Bags) -> Tensor:
    assert bags.offsets is not None
    return bags.offsets


def _bounds(bags: Bags, features: int) -> list[int]:
    """Where each feature's ids start, and the last one's end."""
    return _offsets(bags)[torch.arange(features + 1, device="cpu") * bags.batch_size].tolist()


def _put(message: Message, at: int, ids: Tensor, positions: Tensor) -> None:
    message.words[at : at + len(ids)] = ids
    if message.origins is not None:
        message.origins[at : at + len(ids)] = positions


def check(sources: Tensor, bags: Bags, headers: Tensor, strict: bool) -> None:
    """Note BAD in the `headers` if an offset is bad, or if `strict` and an id is. `bags` have all offsets."""
    offsets, num_ids = _offsets(bags), len(bags.ids)
    end = int(offsets[-1])
    bad = offsets[0] != 0 or (offsets[:-1] > offsets[1:]).any() or end > num_ids
    bad = bad or (end < num_ids and not bags.padded)
    if strict and not bad:
        rows = sources[:, 0].repeat_interleave(sources.new_tensor(_bounds(bags, len(sources))).diff())
        bad = ((bags.ids[:end] < 0) | (bags.ids[:end] >= rows)).any()
    headers[0, m.BAD] |= bool(bad)


def write_headers(message: Message, faults: FaultChannel | None, unfit: bool, *fields: int) -> None:
    """Write the headers: the counts in `message.headers`, BAD, FULL, and the `fields` from EXAMPLES on.

    `faults` is for a CUDA graph, and so for the kernels alone. A rank whose updates are held back says FULL.
    """
    words, frame, headers, _ = message
    counts = headers[:, : m.COUNTS]
    full = unfit or bool((counts > frame[:, : m.COUNTS]).any())
    shared = headers.new_tensor([int(headers[0, m.BAD]), full, *fields]).expand(len(headers), -1)
    written = torch.cat([counts, shared], 1).clamp(max=2**31 - 1)
    words[frame[:, m.PART, None] + torch.arange(m.HEADER, device=words.device)] = written.to(words.dtype)


def read_headers(message: Message, sent: Tensor, faults: FaultChannel | None) -> None:
    """Copy out the headers that have arrived. If one is BAD or FULL, the message counts as empty.

    `faults` gets the refusal, and each sender's vectors then take all their room.
    """
    words, frame, headers, _ = message
    headers[:, : m.HEADER] = words[frame[:, m.PART, None] + torch.arange(m.HEADER, device=words.device)]
    headers[0, m.REFUSED] = headers[:, [m.BAD, m.FULL]].any()
    headers[:, m.FIRST_SERVED] = headers[:, m.UNITS].cumsum(0) - headers[:, m.UNITS]


def pack(maps: BlockMaps, sources: Tensor, bags: Bags, message: Message) -> None:
    """Write each feature into the section of each rank that serves it, if it fits, and count its ids."""
    if message.headers[0, m.BAD]:
        return
    frame, size, bounds = message.frame.tolist(), bags.batch_size, _bounds(bags, len(sources))
    counts, table_rows = [0] * len(frame), sources[:, 0].tolist()
    for slot, (feature, rank, first_slot, last_slot) in enumerate(maps.slots.tolist()):
        (start, end), before, section = bounds[feature : feature + 2], counts[rank], frame[rank]
        counts[rank] += end - start
        if size == section[m.EXAMPLES] and counts[rank] <= section[maps.kind]:
            at, ids = section[m.SECTIONS + maps.kind], bags.ids[start:end].long()
            offsets = _offsets(bags)[feature * size : (feature + 1) * size + 1]
            message.words[at + (slot - first_slot) * size :][: size + 1] = offsets - start + before
            ids = ids.where((ids >= 0) & (ids < table_rows[feature]), -1)
            at += (last_slot + 1 - first_slot) * size + 1 + before
            _put(message, at, ids, torch.arange(start, end, device=ids.device))
    message.headers[:, maps.kind] = message.headers.new_tensor(counts)


def merge(
    kind: int, num_slots: int, senders: range, message: Message, bags: Bags, origins: Tensor | None
) -> None:
    """Fill `bags` feature by feature, over all senders' examples. `origins` gets each id's word."""
    if message.headers[0, m.REFUSED]:
        return
    lengths, runs = [], []
    for part in message.frame[senders.start : senders.stop].tolist():
        size, at = part[m.EXAMPLES], part[m.SECTIONS + kind]
        offsets = message.words[at : at + num_slots * size + 1]
        lengths.append(offsets.diff().view(num_slots, size))
        runs.append(offsets[torch.arange(num_slots + 1, device="cpu") * size].long() + at + len(offsets))
    _offsets(bags).copy_(F.pad(torch.cat(lengths, 1).flatten().cumsum(0), (1, 0)))
    bounds = torch.stack(runs, 1)
    counts = bounds.diff(dim=0).flatten()
    words = (bounds[1:].flatten() - counts.cumsum(0)).repeat_interleave(counts)
    words += torch.arange(len(words), device=words.device)
    bags.ids[: len(words)] = message.words[words]
    if origins is not None:
        origins[: len(words)] = words


def move(maps: BlockMaps, blocks: Tensor, output: Tensor, back: bool) -> None:
    """Copy the ranks' blocks, which lie end to end, into their columns of `output`, or `back`."""
    size, groups = output.shape[0], maps.groups
    by_group = output.unflatten(1, (-1, maps.align))
    for block_groups in groups.split(groups[:, 0].unique_consecutive(return_counts=True)[1].tolist()):
        before, width = block_groups[0, :2].tolist()
        block = blocks.flatten()[size * before : size * (before + width)].view(
            size, len(block_groups), maps.align
        )
        if back:
            block.copy_(by_group.index_select(1, block_groups[:, 3] // maps.align))
        else:
            by_group.index_copy_(1, block_groups[:, 3].long() // maps.align, block.to(output.dtype))


def _members(maps: RowMaps, bags: Bags) -> Iterator[tuple[int, Source, slice]]:
    """Each feature that is sharded by row, and where its ids are."""
    sources, bounds = maps.sources.tolist(), _bounds(bags, len(maps.sources))
    for feature in maps.members.tolist():
        yield feature, Source(*sources[feature]), slice(*bounds[feature : feature + 2])


def _shard_and_row(source: Source, ids: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    return (ids % ranks, ids // ranks) if source.interleaved else (ids // source.block, ids % source.block)


def keys_of(maps: RowMaps, bags: Bags) -> tuple[Tensor, Tensor]:
    """Each id's key and bag. All of a feature's ids on one rank have one key, unless they share rows.

    They do if that takes fewer requests. With at most one id a bag in the whole batch, nobody counts.
    """
    ranks, offsets = len(maps.rank_keys) - 1, _offsets(bags)
    keys = maps.rank_keys[-1].repeat(len(bags.ids))
    id_bags = torch.searchsorted(
        offsets[1:-1].long(), torch.arange(len(keys), device=keys.device), right=True
    )
    for _, source, id_range in _members(maps, bags):
        ids = bags.ids[id_range].long()
        rank, row = _shard_and_row(source, ids, ranks)
        key, used = (
            rank * maps.span + source.first_key,
            (ids >= 0) & (ids < source.rows) & (ids != source.padding),
        )
        shared = bool(source.shareable) and bags.per_sample_weights is None
        if shared and offsets[-1] >= len(offsets) and MODES[source.mode] != "max":
            rows, sums = (len(each[used].unique()) for each in (ids, id_bags[id_range] * ranks + rank))
            shared = m.shared_requests(int(used.sum()), rows) <= sums
        keys[id_range] = (key + (row + 1) * shared).where(used, ranks * maps.span)
    return keys, id_bags.int()


def write_requests(
    maps: RowMaps, bags: Bags, keys: Tensor, request_map: RequestMap, message: Message, fixed: bool
) -> None:
    """Write the requests for the sorted `keys` that fit, count all, and fill `request_map.places`."""
    if message.headers[0, m.BAD]:
        return
    bounds, rows = torch.searchsorted(keys, maps.rank_keys).tolist(), bags.ids.long().clone()
    for _, source, id_range in _members(maps, bags):
        rows[id_range] = _shard_and_row(source, rows[id_range], len(bounds) - 1)[1]
    keys, order = keys[: bounds[-1]], request_map.order[: bounds[-1]].long()
    bag, index = request_map.bags[order], torch.arange(len(keys), device=keys.device)

    def source_field(field: str) -> Tensor:
        return maps.sources[:, Source._fields.index(field)][bag // bags.batch_size]

    shared = keys % maps.span != source_field("first_key")
    cut = torch.where(shared, index % m.MOST_SHARERS == 0, bag != bag.roll(1))
    cut |= ~shared & (source_field("mode") == MODES.index("max"))
    leads = cut | (keys != keys.roll(1)) | (index == 0)
    units, tables, sent = source_field("dim") // maps.unit, source_field("table"), leads | ~shared
    places = (units * leads).cumsum(0) - units
    request_map.places.fill_(m.UNUSED)[order] = places.where(shared | leads, m.FOLLOWS).to(
        request_map.places.dtype
    )
    for rank, (part, span) in enumerate(zip(message.frame.tolist(), pairwise(bounds), strict=True)):
        id_range = slice(*span)
        first, positions = leads[id_range], order[id_range][sent[id_range]]
        counts = [len(positions), int(first.sum()), int(units[id_range][first].sum())]
        message.headers[rank, m.ROWS : m.COUNTS] = message.headers.new_tensor(counts)
        at, room = part[m.SECTIONS + m.ROWS], part[m.REQUESTS]
        if counts[0] <= part[m.ROWS] and 0 < counts[1] <= room:
            requests = [sent[id_range].cumsum(0) - 1, places[id_range] - places[span[0]], tables[id_range]]
            message.words[at : at + 3 * room].view(3, room)[:, : counts[1]] = torch.stack(requests)[:, first]
            _put(message, at + 3 * room, rows[positions], positions)


def _arrived(message: Message) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For each sender: the words of its ids, and for each request its number of ids, place and table."""
    for part, header in zip(message.frame.tolist(), message.headers.tolist(), strict=True):
        at, room, count = part[m.SECTIONS + m.ROWS], part[m.REQUESTS], header[m.ROWS]
        starts, places, tables = (
            message.words[at : at + 3 * room].view(3, room)[:, : header[m.REQUESTS]].long()
        )
        words = torch.arange(count, device=starts.device) + at + 3 * room
        yield words, F.pad(starts, (0, 1), value=count).diff(), places + header[m.FIRST_SERVED], tables


def trace_requests(layout: Layout, message: Message, trace: Trace, origins: Tensor | None) -> None:
    """Fill `trace`, which has equal room for each sender's ids. `origins` gets each id's word."""
    if message.headers[0, m.REFUSED]:
        return
    room, first_keys = len(trace.keys) // len(message.frame), trace.bags.new_tensor(layout.first_keys)
    trace.keys.fill_(layout.num_keys)
    trace.bags.zero_()
    for sender, (words, lengths, places, tables) in enumerate(_arrived(message)):
        id_range = slice(sender * room, sender * room + len(words))
        trace.keys[id_range] = first_keys[tables].repeat_interleave(lengths) + message.words[words]
        trace.bags[id_range] = (places * len(layout.tables) + tables).repeat_interleave(lengths)
        if origins is not None:
            origins[id_range] = words


def units_of(places: Tensor, dim: int, vectors: Tensor) -> Tensor:
    """The rows of `vectors`, `[units, unit]`, that make up the vectors at `places`."""
    return (places[:, None] + torch.arange(dim // vectors.shape[1], device=places.device)).flatten()


def serve(
    layout: Layout,
    message: Message,
    weights: Sequence[Tensor],
    room: tuple[int, int],
    scales: Tensor | None,
    vectors: Tensor,
) -> None:
    """Put each request's sum in its place. `room` is for a rank's ids and requests; `scales` go by word."""
    words, lengths, places, tables = map(torch.cat, zip(*_arrived(message), strict=True))
    tables, by_table = tables.sort(stable=True)
    ends, lengths = lengths.cumsum(0)[by_table], lengths[by_table]
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    words = words[
        (ends - offsets[1:]).repeat_interleave(lengths) + torch.arange(len(words), device=ends.device)
    ]
    bounds = torch.searchsorted(tables, torch.arange(len(weights) + 1, device=tables.device)).tolist()
    for weight, (first, last) in zip(weights, pairwise(bounds), strict=True):
        table_words, starts = words[offsets[first] : offsets[last]], offsets[first:last] - offsets[first]
        sums = sum_bags(
            weight, message.words[table_words].long(), starts, None if scales is None else scales[table_words]
        )
        units = units_of(places[by_table[first:last]], weight.shape[1], vectors)
        vectors.index_copy_(0, units, sums.view(-1, vectors.shape[1]).to(vectors.dtype))


def combine(
    maps: RowMaps, bags: Bags, request_map: RequestMap, headers: Tensor, vectors: Tensor, results: Results
) -> None:
    """Pool the served vectors. Counts get what each bag is divided by, and winners the maxima's ids."""
    (output, counts, winners), size = results, bags.batch_size
    for feature, source, id_range in _members(maps, bags):
        places, columns = request_map.places[id_range], slice(source.column, source.column + source.dim)
        offsets = _offsets(bags)[feature * size : (feature + 1) * size + 1] - id_range.start
        positions = (places > m.FOLLOWS).nonzero()[:, 0]
        values = vectors[units_of(places[positions], source.dim, vectors)].view(-1, source.dim)
        rows, starts = torch.arange(len(values), device=values.device), torch.searchsorted(positions, offsets)
        if MODES[source.mode] == "max":
            assert winners is not None
            pooled, won = max_bags(values, rows, starts, None)
            winners[:, columns] = F.pad(positions + id_range.start, (0, 1), value=-1)[won]
        else:
            pooled = sum_bags(values, rows, starts[:-1], None)
        if counts is not None:
            used = F.pad((places != m.UNUSED).cumsum(0), (1, 0))[offsets].diff()
            divisors = (used * (MODES[source.mode] == "mean")).clamp_(min=1)
            counts[feature * size : (feature + 1) * size] = divisors
            pooled /= divisors[:, None]
        output[:, columns] = pooled


def spread_gradient(
    maps: RowMaps, request_map: RequestMap, headers: Tensor, requests: int, vectors: Tensor, results: Results
) -> None:
    """The backward of `combine`: fill `vectors` from the output's gradient, for up to so many `requests`."""
    gradient, counts, winners = results
    sums, size = torch.zeros_like(vectors, dtype=compute_dtype(vectors.dtype)), len(gradient)
    served, sources = (request_map.places > m.FOLLOWS).nonzero()[:, 0], maps.sources.tolist()
    features = request_map.bags[served] // size
    for feature in maps.members.tolist():
        source, positions = Source(*sources[feature]), served[features == feature]
        bag, columns = request_map.bags[positions], slice(source.column, source.column + source.dim)
        terms = gradient[bag - feature * size, columns].to(sums.dtype)
        if winners is not None and MODES[source.mode] == "max":
            terms = terms.where(winners[bag - feature * size, columns] == positions[:, None], 0)
        if counts is not None:
            terms /= counts[bag, None]
        sums.index_add_(
            0, units_of(request_map.places[positions], source.dim, sums), terms.view(-1, maps.unit)
        )
    vectors.copy_(sums)
