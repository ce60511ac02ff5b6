"""Checking a rank's ids and sorting them by where they go, in a fixed number of ops and with no host sync."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recsys.distributed.routes import Routes
from recsys.kernels.arguments import Bags


class SortedIds(NamedTuple):
    """By slot, and within a slot as they were. Ids that go nowhere come last."""

    ids: Tensor  # counted from the first row of their shard
    order: Tensor  # the position that each came from
    lengths: Tensor  # [slots, batch]
    per_stop: Tensor  # how many ids
    divisors: Tensor | None  # [batch, columns]: for means over row shards
    faulty: Tensor  # 0-dim: whether an id or offset is bad, which makes the rest meaningless


def _all_offsets(bags: Bags, num_bags: int) -> Tensor:
    num_ids = bags.ids.shape[0]
    if bags.offsets is None or num_bags == 0:
        return torch.arange(num_bags + 1, device=bags.ids.device) * (num_ids // max(num_bags, 1))
    offsets = bags.offsets.long()
    return offsets if len(offsets) > num_bags else F.pad(offsets, (0, 1), value=num_ids)


def sort_ids(routes: Routes, bags: Bags, *, ignore_bad_ids: bool, send_padding: bool) -> SortedIds:
    ids, batch_size, maps = bags.ids.long(), bags.batch_size, routes.on(bags.ids.device)
    num_ids, num_bags = ids.shape[0], routes.num_features * batch_size
    offsets = _all_offsets(bags, num_bags)
    positions = torch.arange(num_ids, device=ids.device)
    bag = (torch.searchsorted(offsets, positions, right=True) - 1).clamp_(0, max(num_bags - 1, 0))
    feature = bag // max(batch_size, 1)

    in_bag, in_table = positions < offsets[-1], (ids >= 0) & (ids < maps.rows[feature])
    past_the_end = offsets[-1] > num_ids if bags.padded else offsets[-1] != num_ids
    faulty = (offsets[0] != 0) | (offsets[:-1] > offsets[1:]).any() | past_the_end
    if not ignore_bad_ids:
        faulty |= (in_bag & ~in_table).any()
    valid = in_bag & in_table
    pooled = valid & (ids != maps.padding[feature])
    sent = valid if send_padding else pooled

    block = maps.block[feature]
    shard = (ids // block).where(sent, 0)
    slot = maps.slots[feature, shard].where(sent, routes.num_slots)
    sorted_slots, order = slot.sort(stable=True)
    # Ids that go nowhere add 0, spread over a spare slot so that they do not queue up on one counter.
    lengths = ids.new_zeros((routes.num_slots + 1) * batch_size + 1, dtype=routes.id_dtype)
    lengths.index_add_(0, bag + (slot - feature) * batch_size, sent.to(routes.id_dtype))
    divisors = None
    if routes.has_means:
        counts = ids.new_zeros(num_bags + 1).index_add_(0, bag, pooled.long())[:num_bags]
        divisors = counts.view(routes.num_features, batch_size).clamp_(min=1)[maps.mean_features].T
    return SortedIds(
        (ids - shard * block).to(routes.id_dtype)[order],
        order,
        lengths[: routes.num_slots * batch_size].view(routes.num_slots, batch_size),
        torch.searchsorted(sorted_slots, maps.first_slots).diff(),
        divisors,
        faulty,
    )
