"""Raw ids over ranks.

Every rank keeps the same hash map, by giving it the ids of all. From there on they are rows of a plain table,
so any plan will do, and none changes which id has a row.
"""

import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from recsys.distributed.ranks import INPUT_ERRORS, Ranks
from recsys.jagged import JaggedBatch
from recsys.layers.id_mapper import MappedCall
from recsys.layers.inputs import bags_from_batch
from recsys.ops.embedding.torch_pooling import check_bags
from recsys.ops.faults import raise_reported
from recsys.ops.id_map.rows import Ids


def map_raw_ids(layer: Any, batch: JaggedBatch, call: MappedCall, ranks: Ranks) -> JaggedBatch:
    """`batch` with rows in place of its raw ids.

    If a rank's batch is malformed, no id is mapped, and the lookup then raises on all ranks.
    """
    assert call.raw is not None
    hash_map, device = call.raw.hash_map, call.raw.hash_map.device
    is_raw = [spec.raw_ids for spec in layer.specs for _ in spec.features]
    parts = _by_feature(batch, layer.features, device)
    sent = [part if wanted else part[:0] for part, wanted in zip(parts, is_raw, strict=False)]
    sizes = list(map(len, sent)) or [0] * len(is_raw)
    trained = [torch.is_grad_enabled() and weight.requires_grad for weight in call.weights]
    mode = zlib.crc32(repr((call.frozen, trained)).encode())
    is_valid = bool(parts) and (call.frozen is None or _is_valid(layer, batch))
    gathered = ranks.gather_numbers([bool(parts), is_valid, mode, *sizes, *call.open_calls()], device)
    well_formed, valid, modes, *columns = zip(*gathered, strict=True)
    if len(set(modes)) > 1:
        raise RuntimeError(
            "raw-id tables must be in training mode on all ranks or on none; that goes for no_grad() and "
            "frozen tables too"
        )
    if not all(well_formed):
        return replace(batch, values=torch.zeros_like(batch.values)) if parts else batch

    counts, open_calls = columns[: len(is_raw)], list(map(any, columns[len(is_raw) :]))  # by feature, by call
    by_rank = list(zip(*counts, strict=True))
    pieces = ranks.all_gather(torch.cat(sent).long(), list(map(sum, by_rank))).split(sum(by_rank, ()))
    # In the order of the joined batch: by feature, then by rank.
    ids = torch.cat([piece for feature in range(len(is_raw)) for piece in pieces[feature :: len(is_raw)]])
    starts = [0, *accumulate(map(sum, counts))]
    joined = Ids(ids, ids.new_tensor([starts[first] for first in hash_map.first_features]))
    all_rows = call.rows(joined, open_calls, is_valid=all(valid))
    raise_reported(device, wait=True)
    rows = all_rows.to(batch.values.dtype).split(sum(counts, ()))[ranks.rank :: ranks.size]
    values = [row if wanted else part for row, part, wanted in zip(rows, parts, is_raw, strict=True)]
    return replace(batch, values=torch.cat([*values, batch.values[sum(map(len, parts)) :]]))


def _is_valid(layer: Any, batch: JaggedBatch) -> bool:
    """Whether the lookup will accept a well-formed batch."""
    with suppress(*INPUT_ERRORS):
        # Its offsets are known to rise, so with no plain or unpooled table there is nothing to check.
        if batch.batch_size and not all(spec.raw_ids and not spec.unpooled for spec in layer.specs):
            check_bags(layer._tables.layout, layer._bags(batch), unchecked=layer._mapper.raw.tables)
        return True
    return False


def _by_feature(batch: JaggedBatch, features: tuple[str, ...], device: torch.device) -> list[Tensor]:
    """Each feature's ids; nothing if the batch is malformed."""
    with suppress(*INPUT_ERRORS):
        bags_from_batch(batch, features)
        offsets, count = batch.offsets.cpu(), len(batch.values)
        ends = offsets[-1] <= count if batch.padded else offsets[-1] == count
        rising = offsets[0] == 0 and ends and (offsets.diff() >= 0).all()
        if batch.device == device and (rising or not batch.batch_size):
            bounds = offsets[torch.arange(len(features) + 1, device="cpu") * batch.batch_size] - offsets[0]
            return [batch.values[start:end] for start, end in pairwise(bounds.tolist())]
    return []
